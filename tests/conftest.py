import functools
import gc
import os
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tensorwire_engine.engines import HOW_TO_GET_OPENCL, Engines

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

NO_OPENCL = "no OpenCL device"
STARTUP = Path(__file__).with_name("startup")


@functools.cache
def has_opencl():
    return any(engine["kind"] == "opencl" for engine in Engines().describe())


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """Marks the cases that `sample` and `opencl_sample` leave out as `exhaustive`."""
    cases = Counter()
    for item in items:
        is_opencl = bool(item.get_closest_marker("opencl"))
        position = cases[item.function, is_opencl]
        cases[item.function, is_opencl] += 1
        if is_opencl and (chosen := item.get_closest_marker("opencl_sample")):
            is_kept = position in chosen.args
        else:
            is_kept = not (sample := item.get_closest_marker("sample")) or position % sample.kwargs["every"] == 0
        if not is_kept:
            item.add_marker(pytest.mark.exhaustive)


def pytest_configure():
    gc.set_threshold(50_000)  # PyTorch and the other references make a million objects as they are imported
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Keeps the garbage collector from walking what earlier modules imported and cached again and again."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or extension modules report leaks at exit


def pytest_runtest_setup(item):
    if item.get_closest_marker("opencl") and not has_opencl():
        if os.environ.get("CI"):
            pytest.fail(f"{NO_OPENCL}, and CI may not skip the tests that need one. {HOW_TO_GET_OPENCL}")
        pytest.skip(NO_OPENCL)


def pytest_terminal_summary(terminalreporter):
    skipped = [report for report in terminalreporter.stats.get("skipped", []) if NO_OPENCL in str(report.longrepr)]
    if skipped:
        terminalreporter.section(f"{len(skipped)} OPENCL TESTS WERE SKIPPED", "!", red=True, bold=True)
        for path in sorted({report.nodeid.partition("::")[0] for report in skipped}):
            terminalreporter.line(path)
        terminalreporter.line(HOW_TO_GET_OPENCL)


@pytest.fixture(scope="session", params=["cpu", pytest.param("opencl", marks=pytest.mark.opencl)])
def engine_name(request):
    """Runs a test on both engines. `opencl` is the GPU where there is one."""
    return request.param


@pytest.fixture(scope="session", autouse=True)
def private_state_home(tmp_path_factory):
    """Keeps the sessions that `tensorwire serve` saves out of the user's own state directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield
