"""Served models that are more than one program, against ONNX Runtime."""

import numpy as np
import pytest

from tests.engine.onnx import test_decoders as decoders
from tests.engine.onnx import test_stages as stages
from tests.engine.onnx.models import assert_close, normal, reference, saved

from .helpers import refused


@pytest.fixture
def answers(serve, tmp_path):
    def answers(inputs, wanted=()):
        types = {"f": "FP32", "i": "INT64"}
        listed = [
            {"name": name, "shape": x.shape, "datatype": types[x.dtype.kind], "data": x.ravel().tolist()}
            for name, x in inputs.items()
        ]
        served[:] = served or [serve()]
        request = {"inputs": listed} | ({"outputs": [{"name": name} for name in wanted]} if wanted else {})
        response = served[0].http.post("/v2/models/m/infer", json=request)
        assert response.status_code == 200, response.text
        expected = reference(tmp_path / "m.onnx", inputs)
        assert [own["name"] for own in response.json()["outputs"]] == list(wanted or expected)
        for own in response.json()["outputs"]:
            assert_close(
                np.array(own["data"], expected[own["name"]].dtype).reshape(own["shape"]), expected[own["name"]]
            )
        return expected, served[0].server._service.engines_in_use()[0].cache.statistics()["misses"]

    (tmp_path / "m.toml").write_text('engine = "cpu"')
    served = []
    return answers


@pytest.mark.parametrize("name", ["if", "one program with other weights", "while", "compress, and then weights"])
def test_dims_and_branches_follow_each_request(answers, tmp_path, name):
    stages.path_of(tmp_path, name)
    answers({"x": stages.TIES})
    answers({"x": -stages.TIES}, ["y"])


def test_a_decoders_steps_build_nothing_new(answers, tmp_path):
    decoders.path_of(tmp_path, decoders.PADDABLE["spelled out"])
    builds = []
    for past in range(3, 6):
        caches = dict.fromkeys(["keys", "values"], normal(1, 2, past, 16))
        inputs = {"ids": np.int64([[past]]), "mask": np.ones((1, past + 1), np.int64)} | caches
        builds.append(answers(inputs, ["y", "new_keys"])[1])
    assert len(set(builds)) == 1


def test_a_model_that_takes_a_sequence_is_refused(serve, tmp_path):
    saved(tmp_path / "m.onnx", "(seq(float[2]) xs) => (int64 n) { n = SequenceLength(xs) }")
    refused(serve().http.get("/v2/models/m"), 400, "'xs' is a sequence")
