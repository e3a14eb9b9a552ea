"""Real models against ONNX Runtime, on both engines. It downloads about 900 MB.

pytest -s tests/engine/onnx/check_pretrained.py
"""

import numpy as np
import pytest

from benchmarks.onnx_files import SAMPLES, error_of, kokoro_file

from .models import kinds, reference

pytestmark = pytest.mark.timeout(3600)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_model_matches_onnx_runtime(any_session, name):
    path, inputs, tolerance = SAMPLES[name]()
    got, expected = any_session.fetch(*any_session.load_onnx(path)(inputs).values()), reference(path, inputs)
    error = error_of(got, expected.values())
    print(f"{name} on {any_session.engine}, dims {[list(own.shape) for own in got]}: {error:.1e}")
    assert error < tolerance


@pytest.mark.parametrize("name", [name for name in SAMPLES if name.startswith("minilm")])
def test_minilm_is_fused(name):
    found = kinds(*SAMPLES[name]()[:2])
    assert [found.count(kind) for kind in ("attention", "layer_normalization", "gelu_erf")] == [6, 13, 6]


def test_kokoro_as_it_is_published_gives_as_many_finite_samples(any_session):
    inputs = SAMPLES["kokoro"]().inputs
    got = any_session.load_onnx(kokoro_file())(inputs)["waveform"].numpy()
    assert got.shape == reference(kokoro_file(), inputs)["waveform"].shape and np.isfinite(got).all()
