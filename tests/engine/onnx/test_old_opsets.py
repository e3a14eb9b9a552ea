"""Opsets before 11 keep their own meaning."""

import numpy as np
import onnx
import pytest

import tensorwire as tw
from tensorwire_engine.onnx.expansion import OLDEST_OPSET
from tensorwire_engine.onnx.operators import operator_for

from .models import normal, saved


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("scales", [(0.6, 0.6), (1.7, 0.4), (2, 3)])
def test_resize_of_opset_10(check, mode, scales):
    weights = {"scales": np.float32([1, 1, *scales])}
    check(f'y = Resize <mode = "{mode}"> (x, scales)', opset=10, weights=weights, x=normal(1, 2, 5, 8))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_upsample(check, mode):
    x = normal(1, 2, 3, 4)
    check(f'y = Upsample <mode = "{mode}", scales = [1.0, 1.0, 2.0, 2.5]> (x)', opset=7, x=x)
    check(f'y = Upsample <mode = "{mode}"> (x, scales)', opset=9, weights={"scales": np.float32([1, 1, 3, 1.5])}, x=x)


@pytest.mark.parametrize("opset", [7, 9])
def test_attributes_that_later_became_inputs(check, opset):
    check(
        "sliced = Slice <starts = [1], ends = [3], axes = [1]> (x)",
        "clipped = Clip <min = 0.0> (x)",
        "padded = Pad <pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 1.5> (x)",
        "top, _places = TopK <k = 2> (x)",
        "kept = Dropout <ratio = 0.3> (x)",
        "deep = DepthToSpace <blocksize = 2> (x)",
        "most = MaxPool <kernel_shape = [2, 2]> (x)",
        "mean = AveragePool <kernel_shape = [2, 2], pads = [1, 1, 1, 1]> (x)",
        "normed = BatchNormalization(x, c, c, c, c)",
        opset=opset,
        x=normal(2, 4, 3, 5),
        c=normal(4) ** 2,
    )


def test_scatter_of_opset_9(check):
    check("y = Scatter <axis = 1> (x, i, u)", opset=9, x=normal(2, 3), i=np.int64([[2], [0]]), u=normal(2, 1))


@pytest.mark.parametrize("opset", [5, 6])
def test_broadcasting_began_at_an_axis(session, tmp_path, opset):
    """ONNX Runtime no longer runs these."""
    text = """(float[2, 3, 3] x, float[3] c) => (float[2, 3, 3] y, float[2, 3, 3] z) {
        y = Add <broadcast = 1, axis = 1> (x, c)  z = PRelu(x, c) }"""
    x, c = normal(2, 3, 3), normal(3)
    outputs = session.load_onnx(saved(tmp_path / "m.onnx", text, opset))(x, c)
    np.testing.assert_allclose(outputs["y"], x + c[:, None])
    np.testing.assert_allclose(outputs["z"], np.where(x < 0, x * c[:, None], x))


def test_five_outputs_meant_training_mode_even_if_unused(session, tmp_path):
    text = "(float[2, 3] x, float[3] c) => (float[] y) { y, m, v, sm, sv = BatchNormalization(x, c, c, c, c) }"
    with pytest.raises(tw.Unimplemented, match="BatchNormalization with 5 outputs"):
        session.load_onnx(saved(tmp_path / "m.onnx", text, 9))


def test_each_version_of_an_operator_supplies_the_attributes_that_its_function_needs():
    missing = []
    for schema in onnx.defs.get_all_schemas_with_history():
        opset = max(schema.since_version, OLDEST_OPSET)
        operator = None if schema.domain or schema.deprecated else operator_for(schema.name, schema.since_version)
        if operator and onnx.defs.get_schema(schema.name, opset).since_version == schema.since_version:
            supplied = {name for name, own in schema.attributes.items() if own.required or own.default_value.type}
            parameters = operator.parameters.values()
            needed = {own.name for own in parameters if own.kind is own.KEYWORD_ONLY and own.default is own.empty}
            missing += [(schema.name, opset, name) for name in needed - supplied - {"version", "outputs"}]
    assert not missing
