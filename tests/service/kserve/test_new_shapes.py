"""A served model takes an endless stream of new shapes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.engine.onnx.models import saved
from tests.sdk.requests.test_new_shapes import RAMP, RAMP_WEIGHTS

STEPS = 70


def test_more_shapes_than_the_host_keeps_launches_for(serve, tmp_path):
    nodes = " ".join(f"h{step + 1} = Softmax(h{step})" for step in range(STEPS))
    saved(tmp_path / "m.onnx", f"(float[batch, n] h0) => (float[batch, n] h{STEPS}) {{ {nodes} }}")
    (tmp_path / "m.toml").write_text('engine = "cpu"')
    served = serve(max_built_launches=100)

    def infer(size):
        inputs = [{"name": "h0", "shape": [1, size], "datatype": "FP32", "data": [0] * size}]
        response = served.http.post("/v2/models/m/infer", json={"inputs": inputs})
        assert response.status_code == 200, response.text
        np.testing.assert_allclose(response.json()["outputs"][0]["data"], np.full(size, 1 / size), rtol=1e-6)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(infer, [2, 3, 4, 5, 6, 2, 3, 4]))
    (engine,) = served.server._service.engines_in_use()
    assert engine.cache.statistics()["evictions"] >= 4


def test_the_constants_of_old_shapes_give_way(serve, tmp_path):
    saved(tmp_path / "m.onnx", RAMP, **RAMP_WEIGHTS)
    (tmp_path / "m.toml").write_text('engine = "cpu"')
    served = serve(memory_limit=40_000)
    for size in range(1000, 1016):
        inputs = [{"name": "x", "shape": [1, size], "datatype": "FP32", "data": [0] * size}]
        response = served.http.post("/v2/models/m/infer", json={"inputs": inputs})
        assert response.status_code == 200, response.text
        assert np.array_equal(np.ravel(response.json()["outputs"][0]["data"]), np.arange(size) % 7)
