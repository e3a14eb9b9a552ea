"""The OpenAPI document and the manual are true."""

import json
import re
from pathlib import Path

import pytest

from tensorwire_engine.primitives import KINDS

from ..helpers import Client, ok

MANUAL = Path(__file__).parents[3] / "docs/http-api.md"


@pytest.fixture(scope="module")
def document(server):
    with Client(server.url) as client:
        return ok(client.get("/openapi.json"))


def example(document, path, kind):
    return document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["examples"][kind]["value"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.opencl_sample(*range(2, len(KINDS), 3))
def test_each_kind_has_a_schema_and_examples_that_run(client, engine_name, document, kind):
    schemas = document["components"]["schemas"]
    schema = schemas[schemas["Descriptor"]["discriminator"]["mapping"][kind].rpartition("/")[2]]
    assert schema["properties"].keys() == KINDS[kind].model_fields.keys()
    request = example(document, "/v1/compute", kind)
    outputs = ok(client.compute(engine_name, **request))["outputs"]
    assert outputs or kind == "check"
    assert [output["name"] for output in outputs] == request["fetch"]
    ok(client.post(f"/v1/primitives?engine={engine_name}", json=example(document, "/v1/primitives", kind)))


def test_every_reference_resolves(document):
    referred = set(re.findall(r'"\$ref": "([^"]*)"', json.dumps(document)))
    assert referred == {f"#/components/schemas/{name}" for name in document["components"]["schemas"]}


def test_the_manual_has_every_route(document):
    manual = "".join(MANUAL.with_name(page).read_text() for page in (MANUAL.name, "serving.md", "generation.md"))
    for path in (path.replace("/versions/{version}", "") for path in document["paths"]):
        assert re.search(re.sub(r"\{\w+\}", r"\\{\\w+\\}", path) + "[`?]", manual), path


def test_the_manuals_first_request_gets_the_answer_shown(client):
    request, answer = map(json.loads, re.findall(r"```json\n(.*?)```", MANUAL.read_text(), re.DOTALL)[:2])
    assert ok(client.compute(**request)) == answer
