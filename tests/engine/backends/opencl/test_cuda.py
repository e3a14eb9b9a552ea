"""The CUDA driver, over an emulator that runs a graph's nodes in the least likely order that its edges allow."""

import gc
from contextlib import nullcontext

import numpy as np
import pytest

from tensorwire_engine.backends.opencl import device
from tensorwire_engine.backends.opencl.cuda import driver, graphs
from tensorwire_engine.backends.opencl.opencl_driver import OpenClDriver
from tensorwire_engine.core.errors import DeviceLost, OutOfMemory, TensorInvalid
from tensorwire_engine.engines import Engines
from tensorwire_engine.runtime.job import Job
from tensorwire_engine.runtime.session import Session
from tests.engine.backends.opencl.emulated_cuda import emulate
from tests.engine.compiler import test_fusion_random
from tests.engine.harness import poisoned_engine
from tests.engine.programs import workbench
from tests.engine.runtime.test_bound_calls import Model, contents, run, state_of, submission

pytestmark = pytest.mark.opencl

OUT_OF_MEMORY, ILLEGAL_ADDRESS = 2, 700


def emulated():
    with pytest.MonkeyPatch.context() as patch:
        emulators = emulate(patch)
        return poisoned_engine.__wrapped__("opencl"), emulators[0]


@pytest.fixture(scope="module")
def shared():
    return emulated()


@pytest.fixture
def engine(shared):
    return shared[0]


@pytest.fixture
def cuda(shared):
    return shared[1]


@pytest.mark.parametrize("most_launches", [3, 1024])
def test_training_steps_equal_opencls_bit_for_bit(engine, cuda, monkeypatch, most_launches):
    monkeypatch.setattr(graphs, "_MOST_LAUNCHES", most_launches)
    models = Model(engine, layers=8), Model(Engines(cuda_graphs=False).get("opencl"), layers=8)
    sessions = [[model.session() for model in models] for _ in range(2)]
    for bound in "bind", True, True, False:
        for pair in sessions:  # which share the graphs
            ours, theirs = (contents(model.step(own, bound=bound)) for model, own in zip(models, pair, strict=True))
            assert ours == theirs
    assert state_of(models[0], sessions[1][0]) == state_of(models[1], sessions[1][1])
    assert cuda.calls["cuGraphExecKernelNodeSetParams_v2"]


def test_a_repeated_step_launches_a_few_graphs_and_updates_few_nodes(engine, cuda):
    model = Model(engine, layers=12)
    session = model.session()
    for bound in "bind", True:
        model.step(session, bound=bound)
    cuda.calls.clear()
    model.step(session)
    assert cuda.calls["cuGraphLaunch"] <= 4
    assert cuda.calls["cuGraphExecKernelNodeSetParams_v2"] < 12
    assert not cuda.calls["cuLaunchKernel"] and not cuda.calls["cuGraphCreate"]


def test_weight_gradients_run_beside_the_backward_pass(engine):
    model = Model(engine, layers=12)
    model.op("step", 4, bound=False)
    primitive = model._ids["step", 4]
    depths = [1] * len(primitive.launches)
    for earlier, later in primitive.outline.footprints.dependencies(range(len(depths))):
        depths[later] = max(depths[later], depths[earlier] + 1)
    assert max(depths) <= len(depths) - 8


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("seed", range(61, 101))
@pytest.mark.opencl_sample(0, 1, 2, 3)
def test_random_programs(engine, seed, trains, monkeypatch):
    monkeypatch.setattr(workbench, "poisoned_engine", {"opencl": engine, "numpy": poisoned_engine("numpy")}.get)
    test_fusion_random.check("opencl", seed, trains, monkeypatch)


def test_no_graph_is_built_once_the_update_has_begun(engine, cuda, monkeypatch):
    model, commit, counts = Model(engine, layers=60), Job._commit, []
    monkeypatch.setattr(Job, "_commit", lambda *given: counts.append(cuda.calls.copy()) or commit(*given))
    model.step(model.session(), bound="bind")
    later = cuda.calls - counts[0]
    assert later["cuGraphLaunch"] and not later["cuGraphCreate"]


@pytest.mark.parametrize("is_bad", [False, True])
def test_steps_on_an_expendable_state_wait_once_and_a_failure_spoils_it(engine, monkeypatch, is_bad):
    model = Model(engine)
    session, reference = model.session(), model.session()
    for own, steps in (session, 1), (reference, 4):
        for _ in range(steps):
            model.step(own, bound="bind")
    three = submission(session, {"ops": [model.op("step", 4, bound=True)] * 3}, model.batch(4, is_bad=is_bad))
    three.is_state_expendable, waits = True, []
    monkeypatch.setattr(Job, "_check_indices", lambda *given, own=Job._check_indices: waits.append(own(*given)))
    while blocker := session.try_accept(three):
        blocker.result()
    assert bool(three.answer.result().error) == is_bad
    assert len(waits) == (not is_bad)  # the one wait raises if a label is bad
    with pytest.raises(TensorInvalid) if is_bad else nullcontext():
        assert state_of(model, session) == state_of(model, reference)


def test_an_upload_is_stored_although_its_launch_fails(engine, cuda, monkeypatch):
    model = Model(engine)
    session = model.session()
    monkeypatch.setitem(cuda.failures, "cuGraphLaunch", OUT_OF_MEMORY)
    with pytest.raises(OutOfMemory):
        model.step(session, bound=False)
    assert contents(run(session, {"fetch": ["x"]})) == [model.batch(4)["x"].tobytes()]


def test_a_profile_times_the_steps_in_order(engine):
    model = Model(engine)
    (timing,) = model.step(model.session(), bound="bind", profile=True).profile
    assert timing.steps[-1].kind == "adamw" and timing.steps[-1].seconds > 0
    starts = [step.start for step in timing.steps]
    assert len(starts) > 4 and starts == sorted(starts)
    assert 0 < sum(step.seconds for step in timing.steps) <= timing.seconds


def test_a_closed_session_frees_its_memory(engine, cuda):
    gc.collect()
    cuda.calls.clear()
    session = Session(engine)
    run(session, {}, {"x": np.ones(1000, np.float32)})
    session.close()
    assert cuda.calls["cuMemAllocAsync"] == cuda.calls["cuMemFreeAsync"] == 1


def test_an_engine_that_becomes_garbage_releases_all_that_it_holds():
    engine, cuda = emulated()
    model = Model(engine)
    model.step(model.session(), bound=False)
    engine.stop()
    del engine, model
    for _ in range(4):  # what a resource needs becomes garbage only after it
        gc.collect()
    assert len(cuda.objects) == 1  # the context


def test_a_full_device_fails_one_request_and_a_fault_loses_it():
    engine, cuda = emulated()
    session, inputs = Session(engine), {"x": np.ones(3, np.float32)}
    cuda.failures["cuMemAllocAsync"] = OUT_OF_MEMORY
    with pytest.raises(OutOfMemory, match="another program"):
        run(session, {}, inputs)
    cuda.failures.clear()
    run(session, {}, inputs)
    cuda.failures["cuStreamSynchronize"] = ILLEGAL_ADDRESS
    with pytest.raises(DeviceLost, match="cuStreamSynchronize"):
        run(session, {}, {"y": np.ones(999, np.float32)})


def test_opencl_serves_if_cuda_cannot_be_loaded(monkeypatch, caplog):
    def missing():
        raise OSError("libcuda.so.1: cannot open shared object file")

    monkeypatch.setattr(device, "cuda_driver", driver.cuda_driver)
    monkeypatch.setattr(driver, "nvidia_generation", lambda _: 90)
    monkeypatch.setattr(driver, "load_functions", missing)
    assert isinstance(Engines().get("opencl").device.driver, OpenClDriver)
    assert "libcuda.so.1" in caplog.text
