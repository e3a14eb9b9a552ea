"""Part of `make check-drivers`: the conformance cases and the self-test, on two more drivers and another processor."""

import pytest

from tests.conformance import test_conformance as conformance
from tests.service.helpers import Client

from . import drivers

ENGINES = {"intel": "opencl", "rusticl": "opencl", "aarch64": "cpu"}


def targets_and_cases():
    """Emulation is slow, so aarch64 gets only the first case of each kind."""
    firsts = {case["file"]: case for case in reversed(conformance.CASES)}.values()
    for target in ENGINES:
        for case in firsts if target == "aarch64" else conformance.CASES:
            yield pytest.param(target, case, id=f"{target}-{case['id']}")


@pytest.fixture(scope="module")
def client(request, tmp_path_factory):
    python = getattr(drivers, request.param)()
    with drivers.server(python, tmp_path_factory.mktemp("cache")) as url, Client(url, "secret") as client:
        client.engine, client.timeout = ENGINES[request.param], 600
        yield client


@pytest.mark.parametrize("client", ENGINES, indirect=True, scope="module")
def test_the_self_test(client):
    drivers.assert_self_test_passes(str(client.base_url), client.engine)


@pytest.mark.parametrize(("client", "case"), list(targets_and_cases()), indirect=["client"], scope="module")
def test_case(client, case):
    conformance.test_case(client, client.engine, case)
