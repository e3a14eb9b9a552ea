"""The building of kernels. The rewrite of NVIDIA's PTX is tested on stored PTX, and so without an NVIDIA GPU."""

import difflib
from pathlib import Path

import pyopencl as cl
import pytest

from tensorwire_engine.backends.opencl.ptx import completed, for_cuda, nvidia_generation
from tensorwire_engine.core.errors import Unimplemented
from tests.engine.backends.opencl.workload import retuned_engine
from tests.engine.draws import normal
from tests.engine.model import check

HOPPER = (Path(__file__).with_name("golden") / "fence.ptx").read_bytes()
PORTABLE = b"".join(line for line in HOPPER.splitlines(keepends=True) if b"wgmma" not in line)


def changed_lines(ptx, resident):
    before, after = ([line.strip() for line in text.decode().splitlines()] for text in (ptx, completed(ptx, resident)))
    return [line for line in difflib.ndiff(before, after) if line[0] in "+-"]


def test_hoppers_instructions_are_uncommented_and_the_target_allows_them():
    assert sorted(changed_lines(HOPPER, 2)) == [
        "+ .minnctapersm 2",
        "+ .target sm_90a, texmode_independent",
        "+ wgmma.commit_group.sync.aligned;",
        "+ wgmma.fence.sync.aligned;",
        "+ wgmma.wait_group.sync.aligned 0;",
        "- .target sm_90, texmode_independent",
        "- //sm_90a wgmma.commit_group.sync.aligned;",
        "- //sm_90a wgmma.fence.sync.aligned;",
        "- //sm_90a wgmma.wait_group.sync.aligned 0;",
    ]


@pytest.mark.parametrize("target", [b"sm_80", b"sm_90", b"sm_120"])
def test_a_kernel_without_them_keeps_its_target(target):
    assert changed_lines(PORTABLE.replace(b"sm_90", target), 3) == ["+ .minnctapersm 3"]


def test_a_target_that_is_already_sm_90a_stays():
    assert b"\n.target sm_90a, " in completed(HOPPER.replace(b".target sm_90", b".target sm_90a"), 1)


@pytest.mark.parametrize("directive", [b".reqntid", b".maxntid"])
def test_the_resident_work_groups_follow_the_work_group_size(directive):
    assert directive + b" 128, 1, 1\n.minnctapersm 4\n{" in completed(HOPPER.replace(b".reqntid", directive), 4)


def test_cuda_gets_no_register_that_only_opencl_sets():
    reads = b"mov.b32 %r1, %envreg3; mov.b32 %r2, %envreg6; mov.b32 %r3, %envreg16;"
    ptx = for_cuda(PORTABLE.replace(b"ret;", reads))
    assert b"mov.b32 %r1, 0; mov.b32 %r2, %nctaid.x; mov.b32 %r3, 0;" in ptx and b"\n.target sm_90a, " in ptx


@pytest.mark.opencl
def test_a_kernel_beyond_its_own_limits_gives_way_or_is_refused_by_name(monkeypatch):
    engine, query = retuned_engine("tuned"), cl.Kernel.get_work_group_info
    if nvidia_generation(engine.device.driver_device):
        pytest.skip("NVIDIA's compiler checks this itself")
    limits = iter([128, 256, 128])  # of each kernel that is built

    def limited(kernel, info, device):
        return next(limits) if info == cl.kernel_work_group_info.WORK_GROUP_SIZE else query(kernel, info, device)

    monkeypatch.setattr(cl.Kernel, "get_work_group_info", limited)
    check(engine, {"kind": "eltwise", "algorithm": "relu"}, src=normal([4, 8]))
    assert engine.device.tuning.refused == {"tuned_map"}
    with pytest.raises(Unimplemented, match=r"map needs 256 work-items in a work-group, but .* allows 128"):
        check(engine, {"kind": "eltwise", "algorithm": "abs"}, src=normal([4, 8]))
