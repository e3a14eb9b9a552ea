"""Those that are written out as their functions' bodies, and OpenCL, take minutes: see check_nodes.py."""

import re
from pathlib import Path

import pytest

from tensorwire_engine.onnx.operators import OPERATORS

from . import nodes

PAGE = Path(__file__).parents[3] / "docs/onnx.md"
PUBLIC = {name for name in OPERATORS if not name.startswith("tensorwire.")}


@pytest.mark.slow
@pytest.mark.parametrize("every", [6, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_each_node_test_passes_or_is_refused(session, tmp_path, every):
    """Runs one case in so many, and then each case with an operator that has not passed yet."""
    cases = [case for case in nodes.cases() if "_expanded" not in case.name]
    passed, refused, wrong = nodes.run(session, cases[::every], tmp_path)
    assert not wrong
    assert len(passed) > 1.5 * len(refused)
    tested = {name for case in cases if case.name in passed for name in operators(case)}
    for case in cases:
        if case.name not in refused and not operators(case) <= tested:
            has_passed, _, wrong = nodes.run(session, [case], tmp_path)
            assert not wrong
            if has_passed:
                tested |= operators(case)
    assert {name for name in PUBLIC - tested if not re.search(r"Sequence|Random|Multinomial|Simplified|\.", name)} <= {
        "Optional"
    }
    assert listed("Through ONNX's own definitions") <= tested


def operators(case):
    return {node.op_type for node in case.model.graph.node}


def listed(heading):
    return set(re.findall(r"\w+", re.search(rf"^\| {heading} \|(.*)", PAGE.read_text(), re.MULTILINE)[1]))


def test_the_page_lists_the_operators():
    groups = ["Arithmetic", "Logic", "Activations", "Layers", "Reductions", "Indexing", "Shapes", "Quantization"]
    groups += ["Selection", "Control flow", "Sequences", "Random numbers", "Signals"]
    fused, quantized = (listed(f"`com.microsoft`, {group}") for group in ("fused", "quantized"))
    names = set().union(*map(listed, groups), (f"com.microsoft.{name}" for name in fused | quantized))
    assert names == {*PUBLIC, "Constant", "Scan"}
