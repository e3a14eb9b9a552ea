"""The node tests of the `onnx` package, judged as its own runner judges them."""

import warnings

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import tensorwire as tw
from tensorwire_engine.onnx.operators.random import is_random


def cases():
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def _arrays(value):
    """A list stands for several values, or for a sequence."""
    if isinstance(value, list | tuple):
        return list(map(_arrays, value))
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def _assert_similar(expected, got, case):
    if isinstance(expected, list):
        assert isinstance(got, list) and len(got) == len(expected)
        for pair in zip(expected, got, strict=True):
            _assert_similar(*pair, case)
    elif any(map(is_random, case.model.graph.node)):  # no runtime draws the same numbers
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    else:
        Runner.assert_similar_outputs([expected], [got], case.rtol, case.atol)


def _data_sets(case):
    """Two cases expect their author's rounding error, 1.9e-7 for 0, within 1e-7. They get the answer in float64."""
    if not case.name.startswith("test_dft_inverse"):
        return case.data_sets
    ((inputs, _),) = case.data_sets
    exact = np.fft.ifft(inputs[0].astype(np.float64).view(np.complex128), axis=1)
    return [(inputs, [exact.view(np.float64).astype(np.float32)])]


def run(session, chosen, folder):
    """The names of those that pass, of those that are refused, and what is wrong with the others."""
    passed, refused, wrong = [], [], {}
    for case in chosen:
        onnx.save(case.model, folder / "model.onnx")
        try:
            model = session.load_onnx(folder / "model.onnx")
            for inputs, expected in _data_sets(case):
                _assert_similar(_arrays(expected), _arrays(list(model(*_arrays(inputs)).values())), case)
            passed.append(case.name)
        except tw.Unimplemented:
            refused.append(case.name)
        except (AssertionError, tw.TensorwireError) as error:
            wrong[case.name] = str(error)[:400]
    return passed, refused, wrong
