"""`make check-kserve`: KServe's own clients. They need an older protobuf, so this file also runs as their script."""

import asyncio
import subprocess
import sys
from pathlib import Path

import numpy as np

PYTHON = Path(__file__).parents[3] / ".venv/kserve/bin/python"


def test_the_rest_and_grpc_clients(serve, tmp_path):
    from .helpers import scaling

    scaling(tmp_path / "m.onnx", 2)
    server = serve(grpc_port=0, token="secret").server
    done = subprocess.run([PYTHON, "-I", __file__, server.url, server.grpc_address], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "[[2.0, -6.0]]\n" * 4), done.stderr


async def ask(url, grpc_address):
    import kserve

    def request(is_binary):
        x = kserve.InferInput("x", [1, 2], "FP32")
        x.set_data_from_numpy(np.float32([[1, -3]]), binary_data=is_binary)
        return kserve.InferRequest("m", [x], request_id="1", parameters={"binary_data_output": is_binary})

    headers = {"authorization": "Bearer secret"}
    async with kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2")) as rest:
        assert await rest.is_server_live(url, headers) and await rest.is_server_ready(url, headers)
        assert [await rest.is_model_ready(url, name, headers) for name in ("m", "nil")] == [True, False]
        for is_binary in (False, True):
            print((await rest.infer(url, request(is_binary), "m", dict(headers))).outputs[0].as_numpy().tolist())
    async with kserve.InferenceGRPCClient(grpc_address) as grpc:
        token = {"headers": list(headers.items())}
        assert await grpc.is_server_live(**token) and await grpc.is_server_ready(**token)
        assert [await grpc.is_model_ready(name, **token) for name in ("m", "nil")] == [True, False]
        for is_binary in (False, True):
            print((await grpc.infer(request(is_binary), **token)).outputs[0].as_numpy().tolist())


if __name__ == "__main__":
    asyncio.run(ask(*sys.argv[1:]))
