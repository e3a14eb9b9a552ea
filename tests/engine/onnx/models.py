"""Small models from ONNX's text syntax, and ONNX Runtime's answers for them."""

import numpy as np
import onnx
import onnxruntime

from tensorwire_engine import onnx as importer
from tensorwire_engine.programs.model import Program


def parsed(text, opset=18, **weights):
    opsets = f'"" : {opset}, "acme" : 1, "com.microsoft" : 1'
    model = onnx.parser.parse_model(f"<ir_version: 9, opset_import: [{opsets}]> model {text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def saved(path, text, opset=18, **weights):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(parsed(text, opset, **weights).SerializeToString())
    return path


def normal(*dims):
    return np.random.default_rng(dims).standard_normal(dims, np.float32)


def reference(path, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    runtime = onnxruntime.InferenceSession(path, options)
    return dict(zip([output.name for output in runtime.get_outputs()], runtime.run(None, inputs), strict=True))


def assert_close(got, expected, tolerance=1e-5):
    """Relative to the largest finite element."""
    got = np.asarray(got)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(got, expected)
    else:
        np.testing.assert_allclose(got, expected, 0, tolerance * np.abs(expected[np.isfinite(expected)]).max(initial=0))


def assert_like_reference(model, path, inputs, tolerance=1e-5):
    outputs, expected = model(inputs), reference(path, inputs)
    assert list(outputs) == list(expected)
    for name in outputs:
        assert_close(outputs[name], expected[name], tolerance)


def kinds(path, inputs):
    """Of the program's ops that compute: an eltwise by its algorithm."""
    program: Program = importer.load(path).lower({name: array.shape for name, array in inputs.items()}, inputs).program
    descriptors = [getattr(op.primitive, "descriptor", op.primitive) for op in program.ops]
    names = [own.algorithm if own.kind == "eltwise" else own.kind for own in descriptors]
    return [name for name in names if name not in ("reshape", "transpose", "reorder", "fill", "slice")]
