"""PoCL's disk cache is bounded, and a damaged or unwritable one only costs a compile."""

import os
import subprocess
import sys
from contextlib import closing
from subprocess import PIPE

import pyopencl as cl
import pytest

from tensorwire_engine.backends.opencl import discovery
from tensorwire_engine.backends.opencl.binaries import KernelCache, Source
from tensorwire_engine.backends.opencl.pocl_cache import tidy

TRIPLE = "import tensorwire as tw; print((tw.connect(engine='opencl').upload([1.0, 2.0]) * 3).numpy())"


def program(folder, name, age=0):
    path = folder / "AB" / name / "map" / "map.so"
    path.parent.mkdir(parents=True)
    path.write_bytes(bytes(100_000))
    tidy(folder)
    for own in (path.parents[1], *path.parents[1].rglob("*")):
        os.utime(own, (1e9 - age, 1e9 - age))
    return path


def test_only_damaged_and_old_programs_are_deleted(tmp_path):
    new, old, flipped, emptied = (program(tmp_path, f"P{age}", age) for age in range(4))
    flipped.write_bytes(b"\1" + bytes(99_999))
    emptied.write_bytes(b"")
    tidy(tmp_path)
    assert [path.exists() for path in (new, old, flipped, emptied)] == [True, True, False, False]
    tidy(tmp_path, max_bytes=150_000)
    assert new.exists() and not old.exists()


@pytest.mark.slow
@pytest.mark.opencl
def test_a_damaged_or_unwritable_cache_still_gives_the_answer(tmp_path):
    def triple(cache):
        environment = {name: value for name, value in os.environ.items() if name != "POCL_CACHE_DIR"}
        command = [sys.executable, "-c", TRIPLE]
        return subprocess.check_output(command, env=environment | {"XDG_CACHE_HOME": str(cache)}, text=True).strip()

    assert triple(tmp_path) == "[3. 6.]"
    for path in filter(os.path.isfile, tmp_path.rglob("*")):
        os.truncate(path, 100)
    assert triple(tmp_path) == "[3. 6.]"
    (tmp_path / "file").touch()
    assert triple(tmp_path / "file") == "[3. 6.]"


@pytest.mark.opencl
def test_a_cache_that_another_process_uses_is_not_tidied(tmp_path):
    listing = "from tensorwire_engine.backends.opencl import discovery; discovery.find_devices(False); print(); input()"
    environment = {name: value for name, value in os.environ.items() if name != "POCL_CACHE_DIR"}
    environment["XDG_CACHE_HOME"] = str(tmp_path)
    with subprocess.Popen([sys.executable, "-uc", listing], stdin=PIPE, stdout=PIPE, env=environment) as first:
        first.stdout.readline()
        replaced = program(tmp_path / "tensorwire" / "pocl", "P")
        replaced.write_bytes(b"as another build wrote it")
        subprocess.run([sys.executable, "-c", listing], input=b"\n", env=environment, check=True)
        assert replaced.exists()
        first.communicate(b"\n")
    assert not replaced.exists()


@pytest.mark.opencl
def test_a_build_that_loses_a_race_for_the_cache_is_repeated(monkeypatch):
    build, failures = cl.Program.build, [cl.RuntimeError("clBuildProgram failed: BUILD_PROGRAM_FAILURE")]

    def fail_once(program, options):
        if failures:
            raise failures.pop()
        return build(program, options)

    monkeypatch.setattr(cl.Program, "build", fail_once)
    with closing(KernelCache(cl.Context(discovery._all_devices()[:1]), lambda program, _: program)) as kernels:
        kernel = kernels.kernel(Source("one", "kernel void one(global int *dst) { *dst = 1; }", 0, 0)).result()
    assert kernel.kernel_names == "one"
    assert not failures
