import numpy as np
import pytest

import tensorwire as tw
from tensorwire_service.server import EmbeddedServer

from .models import assert_like_reference, saved

TYPES = {"float32": "float", "float64": "double"}


@pytest.fixture(scope="package")
def server():
    with EmbeddedServer() as server:
        yield server


@pytest.fixture
def session(server):
    with tw.connect(server.url, token=server.token, engine="cpu") as session:
        yield session


@pytest.fixture
def any_session(server, engine_name):
    with tw.connect(server.url, token=server.token, engine=engine_name) as session:
        yield session


@pytest.fixture
def check(session, tmp_path):
    """Compares a model with ONNX Runtime. Each line of `body` writes one output, unless its name starts with `_`."""

    def check(*body, opset=18, results="float", weights=None, tolerance=1e-5, **inputs):
        names = [name.strip() for line in body for name in line.split("=")[0].split(",")]
        declared = ", ".join(
            f"{TYPES.get(x.dtype.name, x.dtype.name)}{list(x.shape) if x.ndim else ''} {own}"
            for own, x in inputs.items()
        )
        outputs = ", ".join(f"{results}[] {name}" for name in names if not name.startswith("_"))
        constants = {name: np.asarray(value) for name, value in (weights or {}).items()}
        path = saved(tmp_path / "m.onnx", f"({declared}) => ({outputs}) {{ {' '.join(body)} }}", opset, **constants)
        assert_like_reference(session.load_onnx(path), path, inputs, tolerance)

    return check
