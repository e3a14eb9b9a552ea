"""f64 values keep every digit on each way to and from the server."""

import io

import httpx
import numpy as np

import tensorwire as tw
from tensorwire_service.server import EmbeddedServer
from tensorwire_service.settings import Settings

VALUES = np.array([1.7e9 + 1, 0.1, -1e300, 5e-324])


def test_float64_is_f32_unless_asked(session):
    assert session.upload(VALUES[:2]).dtype == "f32"
    x = session.upload(VALUES, dtype="f64")
    assert x.numpy().dtype == np.float64
    np.testing.assert_array_equal((x - x[0]).numpy(), VALUES - VALUES[0])


def test_a_checkpoint(session, tmp_path):
    session.save(tmp_path / "x.safetensors", {"x": session.upload(VALUES, dtype="f64")})
    assert session.load(tmp_path / "x.safetensors")["x"].numpy().tobytes() == VALUES.tobytes()


def test_a_saved_session(tmp_path):
    settings = Settings(port=0, token="t", state_dir=tmp_path / "state")
    with EmbeddedServer(settings) as server:
        session = tw.connect(server.url, token="t", engine="numpy", keep=True)
        session.upload(VALUES, dtype="f64", name="x")
        session.close()
    with EmbeddedServer(settings) as server, tw.connect(server.url, token="t", session=session.id) as rejoined:
        assert rejoined.tensor("x").numpy().tobytes() == VALUES.tobytes()


def test_json_and_npy(server, session):
    with httpx.Client(base_url=server.url, headers={"Authorization": f"Bearer {server.token}"}) as http:
        negate = {"primitive": {"kind": "eltwise", "algorithm": "neg"}, "args": {"src": "x", "dst": "y"}}
        request = {"inputs": [{"name": "x", "dtype": "f64", "data": VALUES.tolist()}], "ops": [negate], "fetch": ["y"]}
        assert http.post("/v1/compute?engine=cpu", json=request).json()["outputs"][0]["data"] == (-VALUES).tolist()

        np.save(file := io.BytesIO(), VALUES)
        path, npy = f"/v1/sessions/{session.id}/tensors/x", "application/x-npy"
        http.put(f"{path}?dtype=f64", content=file.getvalue(), headers={"Content-Type": npy}).raise_for_status()
        assert np.load(io.BytesIO(http.get(path, headers={"Accept": npy}).content)).tobytes() == VALUES.tobytes()
