"""All of the `onnx` package's node tests, on both engines. It prints the counts that docs/onnx.md gives.

pytest -s tests/engine/onnx/check_nodes.py
"""

import onnx
import pytest

from . import nodes


@pytest.mark.timeout(3600)
def test_each_node_test_passes_or_is_refused(any_session, tmp_path):
    passed, refused, wrong = nodes.run(any_session, nodes.cases(), tmp_path)
    print(f"onnx {onnx.__version__} on {any_session.engine}: {len(passed)} pass, {len(refused)} are refused")
    assert passed and not wrong, "\n".join(f"{name}: {why}" for name, why in wrong.items())
