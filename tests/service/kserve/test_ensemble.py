"""Ensembles of served models, written as Triton documents them."""

import numpy as np
import pytest

from tests.engine.onnx.models import saved
from tests.service.helpers import eventually

from .conftest import serving
from .helpers import answer_of, refused, scaling, triton_inputs


def step(model, output, version=-1, **inputs):
    maps = "".join(f'input_map {{ key: "{name}" value: "{tensor}" }}' for name, tensor in inputs.items())
    return f'{{ model_name: "{model}" model_version: {version} {maps} output_map {{ key: "y" value: "{output}" }} }}'


def ensemble(folder, *steps, outputs=("y",), datatype="FP32", dims=-1):
    (folder / "1").mkdir(parents=True, exist_ok=True)
    listed = ", ".join(f'{{ name: "{name}" data_type: TYPE_FP32 dims: [-1] }}' for name in outputs)
    (folder / "config.pbtxt").write_text(f"""platform: "ensemble" max_batch_size: 4
        input [ {{ name: "x" data_type: TYPE_{datatype} dims: [{dims}] }} ]  output [ {listed} ]
        ensemble_scheduling {{ step [ {", ".join(steps)} ] }}""")


BROKEN = {
    "there is no model 'nil'": ([step("nil", "y", x="x")], {}),
    "not '7'": ([step("times", "y", 7, x="x")], {}),
    "also needs 'b'": ([step("minus", "y", a="x")], {}),
    "makes the tensor 'q'": ([step("times", "y", x="q")], {}),
    "makes the tensor 'y'": ([step("times", "z", x="x")], {}),
    "more than one source": ([step("times", "y", x="x")] * 2, {}),
    "form a cycle": ([step("times", "y", x="z"), step("times", "z", x="y")], {}),
    "'x' is INT64": ([step("times", "y", x="x")], {"datatype": "INT64"}),
    "'x' is FP32 ['?', 2, 2]": ([step("times", "y", x="x")], {"dims": "2, 2"}),
    "a step of itself": ([step("broken9", "y", x="x")], {}),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ensembles")
    scaling(folder / "times/1/model.onnx", 2)
    scaling(folder / "times/2/model.onnx", 5)
    (folder / "times/config.pbtxt").write_text("version_policy { all {} }")
    saved(folder / "minus.onnx", "(float[n, 2] a, float[n, 2] b) => (float[n, 2] y) { y = Sub(a, b) }")
    branches = step("minus", "y", a="five", b="two"), step("times", "two", 1, x="x"), step("times", "five", x="x")
    ensemble(folder / "diamond", *branches, outputs=("y", "two"))
    ensemble(folder / "a_nest", step("diamond", "z", x="x"), step("diamond", "y", x="z"))
    for place, (steps, options) in enumerate(BROKEN.values()):
        ensemble(folder / f"broken{place}", *steps, **options)
    with serving(folder) as served:
        yield served


def test_steps_run_in_the_order_of_their_tensors(served):
    x = np.float32([[1, 2], [3, 4]])
    result = served.triton.infer("diamond", triton_inputs(x=x))
    assert np.array_equal(result.as_numpy("y"), 3 * x) and np.array_equal(result.as_numpy("two"), 2 * x)
    assert np.array_equal(served.triton.infer("a_nest", triton_inputs(x=x)).as_numpy("y"), 9 * x)
    assert served.counts("a_nest") == (2, 1)
    config = served.triton.get_model_config("diamond")
    assert (config["platform"], len(config["ensemble_scheduling"]["step"])) == ("ensemble", 3)


def test_an_error_names_its_step_and_unneeded_steps_do_not_run(served):
    request = {"inputs": [{"name": "x", "shape": [1, 3], "datatype": "FP32", "data": [1, 2, 3]}]}
    refused(served.http.post("/v2/models/diamond/infer", json=request), 400, "the step 'minus': the input 'a'")
    answer = served.http.post("/v2/models/diamond/infer", json=request | {"outputs": [{"name": "two"}]}).json()
    assert answer["outputs"][0]["data"] == [2, 4, 6]


@pytest.mark.parametrize(("place", "words"), list(enumerate(BROKEN)))
def test_an_ensemble_that_cannot_run_says_why(served, place, words):
    refused(served.http.get(f"/v2/models/broken{place}/ready"), 400, words)


def test_an_ensemble_follows_its_steps(serve, tmp_path):
    scaling(tmp_path / "times.onnx", 2)
    ensemble(tmp_path / "e", step("times", "z", x="x"), step("times", "y", x="z"))
    served = serve(model_poll_seconds=0)
    scaling(tmp_path / "times.onnx", 3)
    served.triton.load_model("times")
    assert answer_of(served, "e") == ("1", 9)

    served.triton.unload_model("times")
    refused(served.http.get("/v2/models/e/ready"), 400, "'times' was unloaded")
    eventually(lambda: served.used_bytes() == 0)
    served.triton.load_model("e")
    assert answer_of(served, "e") == ("1", 9)

    ensemble(tmp_path / "e", step("nil", "y", x="x"))
    refused(served.http.post("/v2/repository/models/e/load"), 400, "no model 'nil'")
    assert answer_of(served, "e") == ("1", 9)
    served.triton.unload_model("e", unload_dependents=True)
    assert not served.triton.is_model_ready("times")
    eventually(lambda: served.used_bytes() == 0)
