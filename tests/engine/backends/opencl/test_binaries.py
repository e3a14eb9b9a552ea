"""The rewrite of NVIDIA's PTX, on stored PTX, so that it is tested without an NVIDIA GPU."""

import difflib
from pathlib import Path

import pytest

from tensorwire_engine.backends.opencl.binaries import _reworked

HOPPER = (Path(__file__).with_name("golden") / "fence.ptx").read_bytes()
PORTABLE = b"".join(line for line in HOPPER.splitlines(keepends=True) if b"wgmma" not in line)


def changed_lines(ptx, resident):
    before, after = ([line.strip() for line in text.decode().splitlines()] for text in (ptx, _reworked(ptx, resident)))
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
    assert b"\n.target sm_90a, " in _reworked(HOPPER.replace(b".target sm_90", b".target sm_90a"), 1)


@pytest.mark.parametrize("directive", [b".reqntid", b".maxntid"])
def test_the_resident_work_groups_follow_the_work_group_size(directive):
    assert directive + b" 128, 1, 1\n.minnctapersm 4\n{" in _reworked(HOPPER.replace(b".reqntid", directive), 4)
