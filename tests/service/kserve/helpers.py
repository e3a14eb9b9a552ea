import numpy as np
from tritonclient.http import InferInput
from tritonclient.utils import np_to_triton_dtype

from tests.engine.onnx.models import normal, saved

TABLE = normal(10, 3)
LOOKUP = """(int64[batch, length] ids) => (float[batch, length, 3] rows, int64[batch] total) {
    rows = Gather(table, ids)  total = ReduceSum <keepdims = 0> (ids, axis)
}"""


def lookup(path, config=""):
    """Writes a model that gives the rows of `TABLE` and the sum of the ids, with settings beside it."""
    saved(path, LOOKUP, table=TABLE, axis=np.int64([1]))
    settings = path.parents[1] / "config.toml" if path.name == "model.onnx" else path.with_suffix(".toml")
    settings.write_text(f'engine = "cpu"\n{config}')


def triton_inputs(binary=True, **arrays):
    inputs = [InferInput(name, array.shape, np_to_triton_dtype(array.dtype)) for name, array in arrays.items()]
    return [entry.set_data_from_numpy(arrays[entry.name()], binary) for entry in inputs]


def asking(ids, **fields):
    return {"inputs": [{"name": "ids", "shape": list(np.shape(ids)), "datatype": "INT64", "data": ids} | fields]}


def refused(response, status, words):
    assert (response.status_code, response.headers["Content-Type"]) == (status, "application/json"), response.text
    assert words in response.json()["error"], response.text


def scaling(path, factor):
    return saved(path, "(float[n, m] x) => (float[n, m] y) { y = Mul(x, factor) }", factor=np.float32([factor]))


def answer_of(served, model):
    """The version of a `scaling` model that answers, and its factor. For an error, its status and its words."""
    request = {"inputs": [{"name": "x", "shape": [1, 1], "datatype": "FP32", "data": [1]}]}
    response = served.http.post(f"/v2/models/{model}/infer", json=request)
    if response.is_error:
        return response.status_code, response.json()["error"]
    return response.json()["model_version"], response.json()["outputs"][0]["data"][0]
