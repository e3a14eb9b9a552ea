"""Models are loaded, replaced and unloaded while the server runs."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tensorwire_service import server
from tensorwire_service.kserve import repository
from tests.engine.onnx.models import parsed
from tests.service.helpers import eventually

from .helpers import answer_of, refused, scaling, triton_inputs


@pytest.fixture
def polling(serve, monkeypatch):
    monkeypatch.setattr(server, "_TICK_SECONDS", 0.02)
    return lambda **settings: serve(model_poll_seconds=0.01, **settings)


def states(served):
    return [(own["name"], own["version"], own["state"]) for own in served.triton.get_model_repository_index()]


def reasons(served):
    return " ".join(own.get("reason", "") for own in served.triton.get_model_repository_index())


def test_the_folder_is_followed(polling, tmp_path):
    served = polling()
    scaling(tmp_path / "m/1/model.onnx", 2)
    eventually(lambda: answer_of(served, "m") == ("1", 2))
    scaling(tmp_path / "m/1/model.onnx", 3)
    eventually(lambda: answer_of(served, "m") == ("1", 3))
    scaling(tmp_path / "m/2/model.onnx", 4)
    eventually(lambda: answer_of(served, "m") == ("2", 4))
    (tmp_path / "m/config.pbtxt").write_text("version_policy { specific { versions: 1 } }")
    eventually(lambda: answer_of(served, "m") == ("1", 3))
    shutil.rmtree(tmp_path / "m")
    eventually(lambda: not states(served) and served.used_bytes() == 0)


def test_a_new_version_leaves_the_others_loaded(polling, tmp_path):
    scaling(tmp_path / "m/1/model.onnx", 2)
    (tmp_path / "m/config.pbtxt").write_text("version_policy { all {} }")
    served = polling()
    assert answer_of(served, "m") == ("1", 2)
    scaling(tmp_path / "m/2/model.onnx", 3)
    eventually(lambda: len(states(served)) == 2)
    assert served.counts("m/versions/1") == (1, 1)


@pytest.mark.parametrize("version", ["1", "2"])
def test_a_half_copied_file_leaves_the_old_one_serving(polling, tmp_path, version):
    scaling(tmp_path / "m/1/model.onnx", 2)
    served, whole = polling(), scaling(tmp_path / ".new/model.onnx", 3).read_bytes()
    (tmp_path / "m" / version).mkdir(exist_ok=True)
    (path := tmp_path / "m" / version / "model.onnx").write_bytes(whole[:-30])
    eventually(lambda: "no ONNX model" in reasons(served))
    assert states(served) == [("m", "1", "READY"), ("m", version, "UNAVAILABLE")]
    assert answer_of(served, "m") == ("1", 2)
    assert 'tensorwire_model_load_failed{model="m"} 1' in served.http.get("/metrics").text
    with pytest.raises(InferenceServerException, match="earlier files are still served"):
        served.triton.load_model("m")
    path.write_bytes(whole)
    eventually(lambda: answer_of(served, "m") == (version, 3))
    assert states(served) == [("m", version, "READY")]


def test_files_that_change_while_they_are_read_are_not_served(serve, tmp_path, monkeypatch):
    scaling(tmp_path / "m.onnx", 2)
    served, load_versions = serve(model_poll_seconds=0), repository.load_versions
    scaling(tmp_path / "m.onnx", 3)
    monkeypatch.setattr(
        repository, "load_versions", lambda *args: (load_versions(*args), scaling(tmp_path / "m.onnx", 4))[0]
    )
    refused(served.http.post("/v2/repository/models/m/load"), 429, "changed while it was loading")
    assert answer_of(served, "m") == ("1", 2)


def test_no_request_fails_during_swaps(serve, tmp_path):
    scaling(tmp_path / "m.onnx", 1)
    (tmp_path / "m.toml").write_text("[batching]\nmax_batch_size = 2")
    served, done = serve(model_poll_seconds=0), threading.Event()

    def factors():
        found = []
        while not done.is_set():
            found.append(answer_of(served, "m")[1])
        return found

    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(factors) for _ in range(3)]
        try:
            for factor in range(2, 6):
                scaling(tmp_path / "m.onnx", factor)
                served.triton.load_model("m")
                assert answer_of(served, "m")[1] == factor
        finally:
            done.set()
    for client in clients:
        assert client.result() == sorted(client.result()) and set(client.result()) <= {1, 2, 3, 4, 5}


def test_a_queued_request_outlives_its_model(serve, tmp_path):
    scaling(tmp_path / "m.onnx", 2)
    (tmp_path / "m.toml").write_text("[batching]\nmax_batch_size = 2\nmax_delay_seconds = 0.3")
    served = serve()
    (model,) = served.server._service.models
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(answer_of, served, "m")
        eventually(lambda: model.statistics.pending or answer.done())
        served.triton.unload_model("m")
    assert answer.result() == ("1", 2)
    eventually(lambda: served.used_bytes() == 0)


def test_an_unloaded_model_stays_so_until_it_is_asked_for(polling, tmp_path):
    scaling(tmp_path / "m.onnx", 2)
    served = polling()
    served.triton.unload_model("m")
    assert served.triton.is_server_ready() and reasons(served) == "unloaded"
    scaling(tmp_path / "m.onnx", 3)
    scaling(tmp_path / "z.onnx", 1)
    eventually(lambda: served.triton.is_model_ready("z"))
    with pytest.raises(InferenceServerException, match="was unloaded"):
        served.triton.infer("m", triton_inputs(x=np.ones((1, 1), np.float32)))
    served.triton.load_model("m")
    assert answer_of(served, "m") == ("1", 3)
    refused(served.http.post("/v2/repository/models/nil/load"), 404, "no model 'nil'")
    refused(served.http.post("/v2/repository/models/nil/unload"), 404, "no model 'nil'")
    with pytest.raises(InferenceServerException, match="only from the folder"):
        served.triton.load_model("m", config="{}")


def test_only_some_tokens_manage_models(serve, tmp_path):
    scaling(tmp_path / "m.onnx", 2)
    (tmp_path / "tokens").write_text('user = "u"\n[operator]\ntoken = "o"\nmanage_models = true')
    served = serve(token_file=tmp_path / "tokens")
    for action in ("unload", "load"):
        path = f"/v2/repository/models/m/{action}"
        refused(served.http.post(path, headers={"Authorization": "Bearer u"}), 403, "manage_models")
        assert served.http.post(path, headers={"Authorization": "Bearer o"}).status_code == 200


def test_a_server_whose_models_all_failed_is_not_ready(polling, tmp_path):
    (tmp_path / "m.onnx").write_bytes(b"\xff" * 40)
    served = polling()
    assert served.triton.is_server_live() and not served.triton.is_server_ready()
    assert served.http.get("/readyz").status_code == 503
    scaling(tmp_path / "n.onnx", 2)
    eventually(served.triton.is_server_ready)


def test_hugging_face_folders(serve, tmp_path):
    scaling(tmp_path / "exported/onnx/model.onnx", 2)
    (tmp_path / "exported/onnx/model_fp16.onnx").write_bytes(parsed("() => () {}").SerializeToString())
    for name in ("exported/config.json", "exported/1_Pooling/config.json", "llama/config.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    served = serve()
    assert served.http.get("/v2/models").json() == {"models": ["exported"]} and len(states(served)) == 1
    assert answer_of(served, "exported") == ("1", 2)
