import os
import subprocess
import sys
from importlib.resources import files

import pytest

import tensorwire as tw
from tensorwire._cli import main
from tensorwire._cli.driver_checks import diagnose, unwritable_cache
from tensorwire._cli.self_test import FAMILIES
from tensorwire_engine.backends import opencl
from tensorwire_engine.backends.opencl.binaries import KernelCache
from tensorwire_service.server import EmbeddedServer
from tensorwire_service.settings import Settings

NVIDIA, AMD, INTEL = "0x10de", "0x1002", "0x8086"
NVIDIA_FILES = ("nvidiactl", "nvidia3", "nvidia-uvm")


def doctor(*words, **environment):
    command = [sys.executable, "-m", "tensorwire", "doctor", *words]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.mark.opencl
@pytest.mark.exhaustive
def test_the_self_test_passes_and_runs_every_kernel(monkeypatch, capsys):
    sources, compile = [], KernelCache.kernel
    monkeypatch.setattr(KernelCache, "kernel", lambda cache, source: sources.append(source) or compile(cache, source))
    monkeypatch.setattr(sys, "argv", ["tensorwire", "doctor", "--engine", "opencl"])
    with pytest.raises(SystemExit, match=r"^0$"):
        main()
    assert capsys.readouterr().out.count(": ok\n") == len(FAMILIES)
    texts = {file.name: file.read_text() for file in files(opencl).joinpath("kernels").iterdir()}
    kernels = {name.removesuffix(".cl") for name, text in texts.items() if "\nkernel " in text}
    assert kernels - {source.name for source in sources} <= {
        "attention",
        "core_product",
        "persistent_product",
        "tensor_map",
    }


def test_a_required_gpu_that_is_missing_fails_and_saved_sessions_are_left_alone(tmp_path):
    state = tmp_path / "state"
    done = doctor("--require-gpu", OCL_ICD_VENDORS=str(tmp_path), OCL_ICD_FILENAMES="", TENSORWIRE_STATE_DIR=str(state))
    assert (done.returncode, done.stderr) == (1, "error: there is no GPU, and --require-gpu asks for one\n")
    assert done.stdout.count(": ok\n") == len(FAMILIES) and "OpenCL shows no GPU.\n" in done.stdout
    assert not state.exists()


@pytest.fixture
def check(monkeypatch, capsys):
    """Runs the doctor against a server's cpu engine, expecting it to fail, and gives what it printed."""
    monkeypatch.setattr("tensorwire_engine.backends.opencl.find_devices", lambda _: [])
    monkeypatch.setattr(
        sys.modules["tensorwire._cli.doctor"], "FAMILIES", {"products": FAMILIES["matrix products"][:1]}
    )

    def check(**settings):
        with EmbeddedServer(Settings(**settings)) as server:
            monkeypatch.setattr(sys, "argv", ["tensorwire", "doctor", "--url", server.url, f"--token={server.token}"])
            with pytest.raises(SystemExit, match="the check failed on cpu"):
                main()
        return capsys.readouterr().out

    return check


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_a_wrong_answer_fails(check, monkeypatch, factor):
    honest = tw.Tensor.numpy
    monkeypatch.setattr(tw.Tensor, "numpy", lambda own: honest(own) * (factor if own._session.engine == "cpu" else 1))
    assert "products: FAILED: the float32 dst of matmul is wrong by" in check()


def test_an_engine_that_refuses_fails_with_its_reason(check):
    assert "above the limit of 100" in check(max_tensor_bytes=100)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Lays out the files of a machine with one PCI device, and gives what the doctor says of it."""
    for name in ("OCL_ICD_VENDORS", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "RUSTICL_ENABLE"):
        monkeypatch.delenv(name, raising=False)

    def write(path, text=""):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")

    def machine(vendor, driver=None, files=(), library=None, loads=True, pci_class="0x030200"):
        device = "sys/bus/pci/devices/0000:01:00.0"
        write(f"{device}/vendor", vendor)
        write(f"{device}/class", pci_class)
        if driver:
            (tmp_path / device / "driver").symlink_to(f"../../drivers/{driver}")
        for file in files:
            write(f"dev/{file}")
        write("etc/OpenCL/vendors/pocl.icd", "libpocl.so.2")
        if library:
            write("etc/OpenCL/vendors/vendor.icd", tmp_path / library)
            if loads:
                (tmp_path / library).symlink_to(sys.modules["numpy._core._multiarray_umath"].__file__)
        return [" ".join(finding) for finding in diagnose(tmp_path)]

    return machine


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ((INTEL, "e1000e", (), None, True, "0x020000"), ["shows no GPU"]),
        (("0x1af4", None, NVIDIA_FILES), ["nvidia.icd must hold"]),
        ((NVIDIA,), ["has no kernel driver", "No .icd file"]),
        ((NVIDIA, "nouveau", (), "libnvidia-opencl.so.1"), ["held by the kernel's driver nouveau"]),
        ((NVIDIA, "nvidia", (), "libnvidia-opencl.so.1", False), ["--gpus all", "does not load"]),
        ((NVIDIA, "nvidia", NVIDIA_FILES[:2], "libnvidia-opencl.so.1"), ["but not /dev/nvidia-uvm."]),
        ((NVIDIA, "nvidia", NVIDIA_FILES), ["nvidia.icd must hold"]),
        ((NVIDIA, "nvidia", NVIDIA_FILES, "libnvidia-opencl.so.1"), ["are in place"]),
        ((AMD, "amdgpu", ["dri/renderD128"], "libamdocl64.so", True, "0x120000"), ["but not /dev/kfd."]),
        ((AMD, "amdgpu", ["dri/renderD128", "kfd"], "libRusticlOpenCL.so.1"), ["RUSTICL_ENABLE=radeonsi"]),
        ((INTEL, "xe", ["dri/renderD129"]), ["Install intel-opencl-icd"]),
    ],
)
def test_the_findings(machine, layout, expected):
    for said, part in zip(machine(*layout), expected, strict=True):
        assert part in said


def test_a_variable_that_hides_gpus(machine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (said,) = machine(NVIDIA, "nvidia", NVIDIA_FILES, "libnvidia-opencl.so.1")
    assert said.startswith("CUDA_VISIBLE_DEVICES='' hides")


def test_a_device_that_the_user_may_not_open(machine, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "access", lambda path, mode: "renderD" not in path.name)  # root may open anything
    (said,) = machine(INTEL, "i915", ["dri/renderD128"], "libigdrcl.so")
    assert f"--group-add {(tmp_path / 'dev/dri/renderD128').stat().st_gid}" in said


def test_a_cache_that_cannot_be_made(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home/.cache"))
    assert unwritable_cache() is None
    (tmp_path / "home").touch()
    assert "cannot be written" in unwritable_cache().cause
