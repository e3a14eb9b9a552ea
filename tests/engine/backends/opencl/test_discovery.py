"""Machines that the tests cannot run on, as their drivers describe them."""

from types import SimpleNamespace

import pyopencl as cl
import pytest

from tensorwire_engine.backends.opencl.tuning import tuning_for
from tensorwire_engine.core.errors import OutOfMemory
from tensorwire_engine.engines import Engines, unusable_devices

USUAL = {
    "type": cl.device_type.GPU, "available": True, "compiler_available": True, "opencl_c_version": "OpenCL C 1.2 ",
    "max_work_group_size": 1024, "host_unified_memory": False, "global_mem_size": 2**33, "max_compute_units": 8,
    "driver_version": "580.95", "extensions": "",
}  # fmt: skip
HOPPER = {
    "extensions": "cl_nv_device_attribute_query",
    "compute_capability_major_nv": 9,
    "compute_capability_minor_nv": 0,
}


def platform(name, *names, **traits):
    own = SimpleNamespace(name=name, version="OpenCL 3.0")
    own.get_devices = lambda: [SimpleNamespace(**USUAL | traits, name=name, platform=own) for name in names]
    return own


@pytest.fixture
def listed(monkeypatch):
    def listed(*platforms):
        monkeypatch.setattr(cl, "get_platforms", lambda: platforms)
        return [engine["name"] for engine in Engines().describe() if engine["kind"] == "opencl"]

    return listed


def test_discrete_gpus_come_first_and_each_is_listed_once(listed):
    pocl = platform("PoCL", "Zen", type=cl.device_type.CPU, host_unified_memory=True)
    integrated = platform("Intel(R) OpenCL Graphics", "UHD 770", host_unified_memory=True)
    arc, nvidia = platform("Intel(R) OpenCL Graphics", "Arc A770"), platform("NVIDIA CUDA", "RTX 4090", "RTX 4090")
    assert listed(pocl, integrated, nvidia, arc, nvidia) == ["RTX 4090", "RTX 4090", "Arc A770", "UHD 770", "Zen"]


def test_a_device_that_could_run_no_kernel_is_left_out_with_its_reason(listed):
    clover = platform("Clover", "RX 580", opencl_c_version="OpenCL C 1.1 ")
    assert listed(clover, platform("rusticl", "RX 580"), platform("ARM", "Mali", max_work_group_size=128)) == ["RX 580"]
    old, small = unusable_devices()
    assert "RX 580 (Clover)" in old and "only OpenCL C 1.1" in old and "at most 128 work-items" in small


@pytest.mark.parametrize(("name", "cores"), [("NVIDIA CUDA", ("wgmma", "mma")), ("Portable Computing Language", ())])
def test_only_nvidias_compiler_is_given_ptx(name, cores):
    assert tuning_for(*platform(name, "NVIDIA H100", **HOPPER).get_devices()).cores == cores


def test_a_card_that_is_too_full_to_open_says_so(monkeypatch):
    def refuse(_):
        raise cl.RuntimeError(cl._cl._ErrorRecord("Context", cl.status_code.OUT_OF_HOST_MEMORY, ""))

    monkeypatch.setattr(cl, "get_platforms", lambda: [platform("NVIDIA CUDA", "H200")])
    monkeypatch.setattr(cl, "Context", refuse)
    with pytest.raises(OutOfMemory, match="H200 cannot be opened: other programs"):
        Engines().get("gpu")
