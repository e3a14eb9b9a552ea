"""Part of `make check-drivers`: AMD's and Intel's GPU compilers build the self-test's kernels. Nothing runs there."""

import dataclasses
import re

import pytest

import tensorwire as tw
from tensorwire._cli.self_test import FAMILIES, results_of
from tensorwire_engine.backends.opencl import device
from tensorwire_engine.backends.opencl.binaries import KernelCache
from tensorwire_engine.backends.opencl.tiles import DEFAULT_TABLE
from tensorwire_engine.backends.opencl.tuning import Tuning
from tests.deploy.tools import run

from .drivers import unpacked, with_libraries_of

OPTIONS = ["-cl-std=CL1.2", "-DNVIDIA_SM=0", "-cl-fp32-correctly-rounded-divide-sqrt"]
LOCAL_BYTES = 32 * 2**10  # the least that OpenCL allows a GPU to have
GPU = Tuning(compute_units=60)


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    """The files of the kernels that a GPU without tensor cores gets, with a large f32 product in every tile."""
    sources, compile, folder = {}, KernelCache.kernel, tmp_path_factory.mktemp("kernels")
    runs = [(GPU, [case for cases in FAMILIES.values() for case in cases])]
    for tile, timing in DEFAULT_TABLE["portable"].items():
        runs.append((dataclasses.replace(GPU, tiles={"portable": {tile: timing}}), FAMILIES["matrix products"][1:2]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(KernelCache, "kernel", lambda cache, source: compile(cache, sources.setdefault(source, source)))
        for tuning, cases in runs:
            patch.setattr(device, "tuning_for", lambda _, tuning=tuning: tuning)
            with tw.connect(engine="opencl") as session:
                for case in cases:
                    results_of(case, session)
    tiles = {
        re.search(r"#define LEFT_SIDE (\d+).*#define RIGHT_SIDE (\d+)", own.text, re.S).groups()
        for own in sources
        if own.name == "product"
    }
    assert len(tiles) == len(DEFAULT_TABLE["portable"])
    for number, source in enumerate(sources):
        (folder / f"{source.name}-{number}.cl").write_text(source.text)
    return sorted(folder.iterdir())


@pytest.mark.parametrize("gpu", ["gfx1100", "gfx90a"])  # Radeon RX 7900, and Instinct MI200
def test_amds_compiler_spills_nothing(kernels, gpu):
    llvm = unpacked("debian-13") / "usr/lib/llvm-17"
    clang = [*with_libraries_of("debian-13"), llvm / "bin/clang", "--target=amdgcn-amd-amdhsa", f"-mcpu={gpu}", "-O3"]
    libraries, faults = f"--rocm-device-lib-path={llvm}/lib/clang/17/amdgcn/bitcode", []
    for file in kernels:
        assembly = run(*clang, libraries, *OPTIONS, "-S", "-o", "-", file)
        spilled, local = (
            int(re.search(rf"\.{field}: +(\d+)", assembly)[1])
            for field in ("vgpr_spill_count", "group_segment_fixed_size")
        )
        if spilled or local > LOCAL_BYTES:
            faults.append(f"{file} spills {spilled} registers, and takes {local} bytes of local memory")
    assert not faults


def test_intels_compiler_spills_nothing(kernels, tmp_path):
    root, faults = unpacked("debian-12"), []
    ocloc = [
        "env",
        f"LD_LIBRARY_PATH={root}/usr/lib/x86_64-linux-gnu:{root}/usr/lib/x86_64-linux-gnu/intel-opencl",
        root / "usr/bin/ocloc",
    ]
    for file in kernels:
        log = run(*ocloc, "-device", "dg2", "-file", file, "-options", " ".join(OPTIONS), cwd=tmp_path)  # Arc A-series
        faults += [f"{file}: {line}" for line in log.splitlines() if "spill" in line.lower()]
    assert not faults
