"""The disk caches of OpenCL kernels."""

import os
import subprocess
import sys

import numpy as np
import pyopencl as cl
import pytest

from tensorwire_engine.backends.opencl import binaries
from tensorwire_engine.backends.opencl.opencl_driver import OpenClDriver
from tensorwire_engine.core.disk_cache import DiskCache

pytestmark = pytest.mark.opencl

SOURCE = binaries.Source("seven", "__kernel void seven(__global int *out) { *out = 7; }", 0, 0)


def test_binaries_are_kept_for_a_driver_that_keeps_none(tmp_path, monkeypatch):
    monkeypatch.setattr(binaries, "has_src_build_cache", lambda device: False)
    monkeypatch.setattr(binaries, "FOLDER", tmp_path)
    context, writes, write = cl.create_some_context(interactive=False), [], DiskCache.write
    monkeypatch.setattr(DiskCache, "write", lambda *args: writes.append(args) or write(*args))

    load = OpenClDriver(context).load

    def compilations():
        writes.clear()
        kernel_cache, queue, out = binaries.KernelCache(context, load), cl.CommandQueue(context), np.zeros(1, np.int32)
        buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE, 4)
        kernel_cache.kernel(SOURCE).result().compiled(queue, (1,), None, buffer)
        cl.enqueue_copy(queue, out, buffer)
        kernel_cache.close()
        assert out == 7
        return len(writes)

    assert (compilations(), compilations()) == (1, 0)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert (compilations(), compilations()) == (1, 0)
    DiskCache(tmp_path).write(file.name, b"whole, but no binary of this driver")
    assert compilations() == 1


def test_pyopencl_keeps_nothing_on_disk_even_if_it_was_imported_first(tmp_path):
    script = f"""if True:
        import pyopencl as cl, pyopencl.characterize
        from tensorwire_engine.backends.opencl.binaries import KernelCache, Source
        pyopencl.characterize.has_src_build_cache = lambda device: False
        KernelCache(cl.create_some_context(interactive=False), lambda *_: None).kernel({SOURCE}).result()
    """
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)}, check=True)
    assert not {"pytools", "pyopencl"} & {path.name for path in tmp_path.iterdir()}
