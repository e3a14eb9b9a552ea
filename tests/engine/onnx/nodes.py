"""The node tests of the `onnx` package, judged as its own runner judges them."""

import warnings

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import tensorwire as tw


def cases():
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def _arrays(values):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in values]


def run(session, chosen, folder):
    """The names of those that pass, of those that are refused, and what is wrong with the others."""
    passed, refused, wrong = [], [], {}
    for case in chosen:
        onnx.save(case.model, folder / "model.onnx")
        try:
            model = session.load_onnx(folder / "model.onnx")
            for inputs, expected in case.data_sets:
                outputs = session.fetch(*model(*_arrays(inputs)).values())
                Runner.assert_similar_outputs(_arrays(expected), outputs, case.rtol, case.atol)
            passed.append(case.name)
        except tw.Unimplemented:
            refused.append(case.name)
        except (AssertionError, tw.TensorwireError) as error:
            wrong[case.name] = str(error)[:400]
    return passed, refused, wrong
