"""Triton repositories: each key of `config.pbtxt` is honoured, changes no answer, or stops its model by name."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tritonclient.grpc.model_config_pb2 import ModelConfig

from tensorwire_service.kserve.triton_config import TritonConfig
from tensorwire_service.kserve.triton_schema import model_config_class
from tests.engine.onnx.models import saved
from tests.service.helpers import eventually

from .conftest import serving
from .helpers import refused

PINNED = "version_policy: { specific: { versions: [1] } }"
SERVED = {  # the config, the versions that it serves, and the factor of the model that answers by default
    "default": ("", ["3"], 3),
    "pinned": (PINNED, ["1"], 1),
    "as_windows_saves_it": ("\ufeff# one\r\nversion_policy {\r\n  specific { versions: 1 }\r\n}\r\n", ["1"], 1),
    "two_pinned": ("version_policy { specific { versions: [2, 1] } }", ["1", "2"], 2),
    "latest": ("version_policy { latest { num_versions: 2 } }", ["2", "3"], 3),
    "more_than_there_are": ("version_policy { latest { num_versions: 4 } }", ["1", "2", "3"], 3),
    "all": ("version_policy: { all: {} }", ["1", "2", "3"], 3),
    "renamed": (f'default_model_filename: "other[1].onnx" {PINNED}', ["1"], -1),
    "tuned": (
        """name: "tuned" backend: "onnxruntime" instance_group [{ count: 2, kind: KIND_GPU, gpus: [0] }]
        parameters { key: "intra_op_thread_count" value: { string_value: "1" } }
        optimization { graph: { level: 1 } } model_transaction_policy { decoupled: false }""",
        ["3"],
        3,
    ),
}
STOPPED = {
    "version_polcy { all {} }": 'no field named "version_polcy"',
    "version_policy { specific { versions: [7] } }": "7/model.onnx: No such file",
    "version_policy { specific {} }": "selects no version",
    "version_policy { all {} latest { num_versions: 1 } }": "only one of",
    'default_model_filename: "gone.onnx"': "3/gone.onnx: No such file",
    'default_model_filename: "../1/model.onnx"': "default_model_filename",
    'backend: "python"': "backend is 'python'",
    'platform: "tensorrt_plan"': "platform is 'tensorrt_plan'",
    "sequence_batching {}": "sequence_batching",
    'ensemble_scheduling { step [{ model_name: "a" input_map { key: "x" value: "y" } }] }': "ensemble_scheduling",
    "instance_group [{ passive: true }]": "instance_group.passive",
    "instance_group [{ gpus: [99] }]": "asks for GPU 99",
    'model_warmup [{ name: "w" inputs { key: "x" value { dims: [1, 3] } } }]': "model_warmup 'w'",
    'cc_model_filenames [{ key: "9.0" value: "other.onnx" }]': "cc_model_filenames",
    'batch_input [{ kind: BATCH_ELEMENT_COUNT target_name: "n" }]': "batch_input",
    'model_repository_agents { agents [{ name: "checksum" }] }': "model_repository_agents",
    "model_transaction_policy { decoupled: true }": "model_transaction_policy.decoupled",
    'input [{ name: "x" allow_ragged_batch: true }]': "input.allow_ragged_batch",
    'input [{ name: "z" }]': "lists the input 'z'",
    'output [{ name: "z" }]': "outputs: needs some of",
    'input [{ name: "x" data_type: TYPE_FP16 }]': "data_type FP16, but the model's is FP32",
    'input [{ name: "x" dims: [-1, 5] }]': "dims [-1, 5], but the model's are",
    'input [{ name: "x" dims: [3] reshape { shape: [1, 2] } }]': "reshape",
}
SHAPED = """max_batch_size: 2
    input [{ name: "x" data_type: TYPE_FP32 dims: [1, 2] reshape: { shape: [2] } }]
    output [{ name: "total" data_type: TYPE_FP32 dims: [1] reshape: { shape: [] } }]"""


def write_model(folder, config):
    for place, factor in [("1/model", 1), ("2/model", 2), ("3/model", 3), ("04/model", 4), ("1/other[1]", -1)]:
        text = """(float[n, 2] x) => (float[n, 2] y, float[n] total) {
            y = Mul(x, factor)  total = ReduceSum <keepdims = 0> (y, axis)
        }"""
        saved(folder / f"{place}.onnx", text, factor=np.float32([factor]), axis=np.int64([1]))
    (folder / "config.pbtxt").write_bytes(config.encode())
    (folder / "config.toml").write_text('engine = "cpu"')


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    configs = {name: config for name, (config, _, _) in SERVED.items()} | {"shaped": SHAPED}
    for name, config in (configs | {f"stopped{place}": config for place, config in enumerate(STOPPED)}).items():
        write_model(folder / name, config)
    with serving(folder) as served:
        yield served


def infer(served, model, values=((1, 2),)):
    request = {"inputs": [{"name": "x", "shape": np.shape(values), "datatype": "FP32", "data": values}]}
    return served.http.post(f"/v2/models/{model}/infer", json=request)


@pytest.mark.parametrize("name", SERVED)
def test_the_right_versions_and_files_are_served(served, name):
    _, versions, factor = SERVED[name]
    answer = infer(served, name).json()
    assert (answer["model_version"], answer["outputs"][0]["data"]) == (versions[-1], [factor, 2 * factor])
    assert served.http.get(f"/v2/models/{name}").json()["versions"] == versions
    for version in "1234":
        response = infer(served, f"{name}/versions/{version}")
        if version in versions:
            assert abs(response.json()["outputs"][0]["data"][0]) == int(version)
        else:
            refused(response, 404, "is served in version")


@pytest.mark.parametrize(("place", "words"), list(enumerate(STOPPED.values())))
def test_a_key_that_cannot_be_honoured_stops_its_model(served, place, words):
    refused(infer(served, f"stopped{place}"), 400, words)


def test_reshape_listed_outputs_and_max_batch_size(served):
    outputs = infer(served, "shaped", [[[1, 2]], [[3, 4]]]).json()["outputs"]
    assert outputs == [{"name": "total", "datatype": "FP32", "shape": [2, 1], "data": [9, 21]}]
    refused(infer(served, "shaped", [[1, 2]]), 400, "takes dims ['?', 1, 2]")
    refused(infer(served, "shaped", [[[1, 2]]] * 3), 400, "max_batch_size is 2")
    config = served.http.get("/v2/models/shaped/config").json()
    assert (config["max_batch_size"], config["input"][0]["dims"], config["output"][0]["dims"]) == (2, [1, 2], [1])


def test_the_schema_is_tritons():
    def outline(message):
        return {
            field.name: (
                field.number,
                field.type,
                field.is_repeated,
                field.enum_type and {value.name: value.number for value in field.enum_type.values},
                field.message_type and outline(field.message_type),
            )
            for field in message.fields
        }

    assert outline(model_config_class().DESCRIPTOR) == outline(ModelConfig.DESCRIPTOR)


def test_instance_groups_choose_the_engine_and_the_concurrency(served):
    (group,) = served.triton.get_model_config("tuned")["instance_group"]
    assert (group["kind"], group["count"]) == ("KIND_CPU", 2)  # config.toml's engine takes precedence

    def settings(groups):
        return TritonConfig(f"instance_group [{groups}]").settings(lambda: ["opencl:1", "opencl:2"])

    assert settings("{ kind: KIND_CPU count: 3 }, { kind: KIND_CPU }") == {"engine": "cpu", "concurrency": 4}
    assert settings("{ kind: KIND_GPU }, { kind: KIND_CPU count: 3 }") == {"concurrency": 1}
    assert settings("{ gpus: [1] count: 3 }") == {"engine": "opencl:2", "concurrency": 3}


def test_warm_up_samples_are_compiled_at_load(serve, tmp_path):
    sample = 'name: "two" batch_size: 2 inputs { key: "x" value { data_type: TYPE_FP32 dims: [1, 2] zero_data: true } }'
    write_model(tmp_path / "m", f"{SHAPED} model_warmup [{{ {sample} }}]")
    served = serve()
    (engine,) = served.server._service.engines_in_use()
    assert engine.cache.statistics()["misses"] == 1
    assert infer(served, "m", [[[1, 2]], [[3, 4]]]).status_code == 200 and engine.cache.statistics()["misses"] == 1


def test_preferred_batch_sizes_and_the_queue_policy(serve, tmp_path):
    write_model(
        tmp_path / "m",
        """max_batch_size: 4 dynamic_batching { preferred_batch_size: [2] max_queue_delay_microseconds: 60000000
        default_queue_policy { max_queue_size: 1 default_timeout_microseconds: 500000 } }""",
    )
    served = serve()
    (model,) = served.server._service.models
    eventually(lambda: infer(served, "m", [[1, 2]] * 2).status_code == 200)  # the first may time out while it compiles
    with ThreadPoolExecutor() as pool:
        first = pool.submit(infer, served, "m")
        eventually(lambda: model.statistics.pending or first.done())
        refused(infer(served, "m"), 429, "max_queue_size")
    refused(first.result(), 409, "deadline")


@pytest.mark.parametrize("ending", ["\r", "\r\n"])
def test_a_comment_ends_with_its_line(tmp_path, ending):
    (tmp_path / "config.pbtxt").write_bytes(f"# an encoder{ending}max_batch_size: 8{ending}".encode("utf-8-sig"))
    assert TritonConfig.read(tmp_path / "config.pbtxt").max_batch_size == 8
