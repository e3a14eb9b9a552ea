"""The reference pages are those that the contracts give, and their examples are true."""

import json
import re

import numpy as np
import pytest

from docs.generate import FOLDER, pages
from tensorwire_engine.primitives import KINDS
from tensorwire_service.server import EmbeddedServer

from .engine.bounds import FLOAT_FORMATS, FUNCTION_ULPS, ULP
from .service.helpers import Client, ok


@pytest.fixture(scope="module")
def generated():
    return pages()


@pytest.fixture(scope="module")
def client():
    with EmbeddedServer() as server, Client(server.url, server.token) as client:
        yield client


def test_the_pages_are_up_to_date(generated):
    committed = {path.name: path.read_text("utf-8") for path in FOLDER.glob("*.md")}
    stale = sorted(name for name in committed | generated if committed.get(name) != generated.get(name))
    assert not stale, "run `python docs/generate.py`"


@pytest.mark.parametrize(
    ("kind", "row"),
    [
        ("convolution", "| `weights` | input | input |  | `f32`, `f16`, `bf16`, `f64`; forward also `s8`, `u8` |"),
        ("pooling", "| `workspace` |  | output | input | opaque |"),
        ("batch_normalization", "| `mean` | input | output or input | input | input | `f32`, `f64`, fixed |"),
        ("batch_normalization", "| `diff_scale` |  |  | output |  | `f32`, `f64`, fixed |"),
        ("sgd", "| `weights` | inout | `f32`, `f16`, `bf16`, `f64` |"),
        ("gather", "| `dst` | output |  | any |"),
    ],
)
def test_the_tables_show_more_than_the_example_does(generated, kind, row):
    assert row in generated[f"{kind}.md"].splitlines()


def test_every_link_leads_somewhere():
    for page in [FOLDER.with_suffix(".md"), *FOLDER.glob("*.md")]:
        for path, anchor in re.findall(r"\]\(([\w./-]+\.md|(?=#))#?([\w-]*)\)", page.read_text("utf-8")):
            headings = re.findall(r"^#+ (.*)", (page.parent / (path or page.name)).read_text("utf-8"), re.MULTILINE)
            assert anchor in ["", *(heading.lower().replace(" ", "-") for heading in headings)], page.name


@pytest.mark.opencl_sample(*range(1, len(KINDS), 3))
@pytest.mark.parametrize("kind", KINDS)
def test_the_example_gets_the_answer_shown(client, engine_name, generated, kind):
    assert KINDS[kind]._example.get("outputs") or kind == "check", "the contract's example states no outputs"
    example = generated[f"{kind}.md"].rpartition("## Example")[2]
    request, shown = map(json.loads, re.search(r"-d '(.*)'\n```.*```json\n(.*)```", example, re.DOTALL).groups())
    for got, wanted in zip(ok(client.compute(engine_name, **request))["outputs"], shown["outputs"], strict=True):
        values, expected = got.pop("data"), wanted.pop("data")
        assert got == wanted
        if got["dtype"] in FLOAT_FORMATS:
            values, expected = np.array(values, np.float64), np.array(expected, np.float64)
            np.testing.assert_allclose(values, expected, rtol=FUNCTION_ULPS * ULP, strict=True)
        else:
            assert values == expected
