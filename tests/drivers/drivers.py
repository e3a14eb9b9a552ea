"""Runs servers and compilers from what tests/get-other-drivers.sh unpacks."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
FOLDER = CHECKOUT / ".venv/drivers"
SOURCES = [CHECKOUT / own for own in ("engine", "service", "clients/python")]


def unpacked(name):
    if not (FOLDER / name / ".complete").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no {name}: tests/get-other-drivers.sh unpacks it")
    return FOLDER / name


def with_libraries_of(release):
    """Runs a command with that Debian's /usr/lib over the system's, in a mount namespace of its own."""
    script = 'mount -t overlay overlay -o "lowerdir=$0/usr/lib:/usr/lib" /usr/lib && exec "$@"'
    return ["unshare", "--mount", *["--map-root-user"] * bool(os.geteuid()), "sh", "-c", script, unpacked(release)]


def intel():
    """Without the library path, NumPy loads an older libstdc++ first, and the device is absent."""
    root = unpacked("intel")
    return ["env", f"OCL_ICD_VENDORS={root}/etc/OpenCL/vendors", f"LD_LIBRARY_PATH={root}/lib", sys.executable]


def rusticl():
    vendors = f"OCL_ICD_VENDORS={unpacked('debian-13')}/etc/OpenCL/vendors"
    return [*with_libraries_of("debian-13"), "env", vendors, "RUSTICL_ENABLE=llvmpipe", sys.executable]


def aarch64():
    root = unpacked("aarch64")
    qemu = [unpacked("debian-13") / "usr/bin/qemu-aarch64", "-cpu", "neoverse-n1", "-L", root]
    path = os.pathsep.join(map(str, [root / "packages", *SOURCES]))
    return ["env", "OCL_ICD_VENDORS=/nonexistent", f"PYTHONPATH={path}", *qemu, root / "usr/bin/python3.11"]


@contextlib.contextmanager
def server(python, cache):
    """Yields the URL of a server that `python` runs."""
    command = [*python, "-m", "tensorwire", "serve", "--port", "0", "--no-state-dir", "--token", "secret"]
    environment = os.environ | {"XDG_CACHE_HOME": str(cache), "OCL_ICD_FILENAMES": ""}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield re.search(r"http://\S+", process.stdout.readline())[0]
        finally:
            process.kill()


def assert_self_test_passes(url, engine):
    command = [sys.executable, "-m", "tensorwire", "doctor", "--url", url, "--token", "secret", "--engine", engine]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
