"""A second OpenCL implementation beside PoCL. `make check-drivers` runs far more on it."""

import pytest

from tests.service.helpers import Client

from .drivers import assert_self_test_passes, intel, server


@pytest.mark.slow
def test_every_family_of_kernels_is_right_on_intels_runtime(tmp_path, monkeypatch):
    monkeypatch.setenv("CL_CONFIG_CPU_VECTORIZER_MODE", "1")  # off, which saves a third of the time
    with server(intel(), tmp_path) as url, Client(url, "secret") as client:
        (driver,) = (own["driver"] for own in client.get("/v1/engines").json()["engines"] if own["kind"] == "opencl")
        assert "Intel" in driver
        assert_self_test_passes(url, "opencl")
