"""Schemathesis, over every route of `/openapi.json`: no 500, and each answer is as the document says."""

import pytest
from hypothesis import Phase, given, settings

from .helpers import ok
from .test_fuzz import HANG_SECONDS, IS_LONG, LIMITS

pytestmark = pytest.mark.slow


def test_fuzz_every_route_with_schemathesis(client_of):
    import schemathesis  # slow to import
    from schemathesis.specs.openapi import checks

    client = client_of(**LIMITS)
    schema = schemathesis.openapi.from_dict(ok(client.get("/openapi.json")))
    conformance = [checks.status_code_conformance, checks.content_type_conformance, checks.response_schema_conformance]
    options = {"base_url": str(client.base_url), "timeout": HANG_SECONDS, "proxies": {"no_proxy": "127.0.0.1"}}
    served = set()

    def fuzz(operation, mode):
        @settings(max_examples=300 if IS_LONG else 6, phases=[Phase.generate])
        @given(operation.as_strategy(mode))
        def send(case):
            # A drawn name finds nothing, so each case goes out again with those of things that exist.
            for names in ({}, {name: existing[name] for name in case.path_parameters or () if name in existing}):
                case.path_parameters = (case.path_parameters or {}) | names
                answer = case.call(headers={"Authorization": client.headers["Authorization"]}, **options)
                assert answer.status_code < 500 or answer.status_code == 507, answer.text
                case.validate_response(answer, checks=conformance)
                if answer.status_code < 300:
                    served.add(operation.label)

        send()

    operations = [result.ok() for result in schema.get_all_operations()]
    operations = [operation for operation in operations if "/models/" not in operation.path]  # this server has none
    for operation in operations:
        session = client.session()
        session.put("x", [1])
        ok(session("PUT", "/streams/side"))
        built = ok(session("POST", "/primitives", json={"kind": "softmax", "src": {"dims": [1]}}))
        existing = {"session_id": session.id, "name": "x", "stream": "side", "primitive_id": built["id"]}
        fuzz(operation, schemathesis.GenerationMode.POSITIVE)
        if can_be_broken(operation.definition.raw):
            fuzz(operation, schemathesis.GenerationMode.NEGATIVE)
    assert len(served) > len(operations) / 2, served


def can_be_broken(route):
    """Any text is a valid part of a path, and any bytes a valid binary body."""
    takes_json = "application/json" in route.get("requestBody", {}).get("content", {})
    return takes_json or any(parameter["in"] != "path" for parameter in route.get("parameters", ()))
