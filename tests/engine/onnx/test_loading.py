"""Files as they come, refusals, and the model as an object."""

import asyncio
import subprocess
import sys

import numpy as np
import onnx
import pytest

import tensorwire as tw

from .models import assert_close, assert_like_reference, normal, parsed, saved

LINEAR = "(float[batch, 100] x) => (float[batch, 50] y) { h = MatMul(x, w) y = Add(h, b) }"
WEIGHTS = {"w": normal(100, 50), "b": normal(50)}
X = normal(3, 100)
Y = X @ WEIGHTS["w"] + WEIGHTS["b"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "models" / "m.onnx"


@pytest.fixture
def used_bytes(server, session):
    def used_bytes():
        session.wait()
        return sum(lease.session.used_bytes for lease in server._service.leases)

    return used_bytes


def with_external_data(path, location):
    """The data lies in weights.bin, whatever the model says."""
    path.parent.mkdir(exist_ok=True)
    onnx.save(parsed(LINEAR, **WEIGHTS), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        next(entry for entry in tensor.external_data if entry.key == "location").value = location
    path.write_bytes(model.SerializeToString())
    return path.parent / "weights.bin"


def test_inputs_go_in_order_by_name_or_as_tensors(session, path):
    model = session.load_onnx(saved(path, LINEAR, **WEIGHTS))
    assert model.inputs["x"][:2] == ("f32", ("batch", 100)) and model.outputs["y"].dims == ("batch", 50)
    fortran = np.asfortranarray(X).astype(">f8")
    for outputs in (model(X), model(x=X.tolist()), model({"x": fortran}), model(session.upload(X))):
        assert_close(outputs["y"], Y)
    assert model(X[:0])["y"].numpy().shape == (0, 50)


def test_an_async_session(server, path):
    async def main():
        async with await tw.connect_async(server.url, token=server.token, engine="cpu") as session:
            model = await session.load_onnx(saved(path, LINEAR, **WEIGHTS))
            return await (await model(X))["y"].numpy()

    assert_close(asyncio.run(main()), Y)


def test_weights_go_up_once_and_are_freed_with_the_model(session, path, used_bytes):
    model = session.load_onnx(saved(path, LINEAR, **WEIGHTS))
    assert used_bytes() >= WEIGHTS["w"].nbytes
    for batch in (1, 2, 3):
        assert_close(model(X[:batch])["y"], Y[:batch])
    assert used_bytes() < 2 * WEIGHTS["w"].nbytes
    del model
    assert used_bytes() < WEIGHTS["w"].nbytes


def test_mixed_precision(session, path):
    y = session.load_onnx(saved(path, LINEAR, **WEIGHTS), compute_dtype="bf16")(X)["y"].numpy()
    assert_close(y, Y, 2e-2)
    assert np.abs(y - Y).max() > 1e-3


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda model: model(), "also needs 'ids'"),
        (lambda model: model(idz=[1]), "no input 'idz'"),
        (lambda model: model([1], ids=[1]), "given twice"),
        (lambda model: model([1], [1]), "got 2 inputs"),
        (lambda model: model([[1]]), r"'ids': the model takes dims \['n'\], got \[1, 1\]"),
        (lambda model: model([1.5]), "cannot hold 1.5"),
        (lambda model: model(model._session.upload([1.0])), "tensor of s64"),
    ],
)
def test_a_wrong_call_is_explained(session, path, call, words):
    model = session.load_onnx(saved(path, "(int64[n] ids) => (float[n, 50] y) { y = Gather(w, ids) }", **WEIGHTS))
    with pytest.raises(tw.InvalidArguments, match=words):
        call(model)
    with pytest.raises(tw.IndexOutOfRange):
        model([100])["y"].numpy()
    assert_close(model([-1])["y"], WEIGHTS["w"][-1:])


def test_dims_that_do_not_fit_name_their_node(session, path):
    model = session.load_onnx(saved(path, "(float[a, b] x) => (float[] y) { y = MatMul(x, w) }", **WEIGHTS))
    with pytest.raises(tw.InvalidArguments, match=r"MatMul 'y'.*\[2, 7\] by \[100, 50\]"):
        model(normal(2, 7))


def test_an_input_may_decide_dims_and_branches(session, path):
    branches = """then_branch = a () => (float[] t) { t = Reshape(x, dims) },
                  else_branch = b () => (float[] e) { n = Neg(x) e = Mul(n, w) }"""
    text = f"(float[50] x, int64[2] dims, bool choice) => (float[] y) {{ y = If <{branches}> (choice) }}"
    model = session.load_onnx(saved(path, text, **WEIGHTS))
    for dims, choice in [([5, 10], True), ([2, -1], True), ([2, -1], False)]:
        assert_like_reference(model, path, {"x": normal(50), "dims": np.int64(dims), "choice": np.array(choice)})
    assert model(normal(50), session.upload([25, 2]), True)["y"].shape == (25, 2)


def test_all_that_is_unsupported_is_listed_at_once(session, path):
    text = """(float[n, 4] x, int16[n] short) => (float[] y, float[] z, int16[] d) {
        y = Relu(x)  a = acme.Spell(x)  b = acme.Spell(a)  c = acme.Magic(b)  z = LRN <size = 2> (c)
        d = Neg(short)  unused = acme.Trick(x)
    }"""
    with pytest.raises(tw.Unimplemented) as refusal:
        session.load_onnx(saved(path, text))
    assert refusal.value.detail.partition("supported: ")[2].split("; ") == [
        "'d', which is int16",
        "'short', which is int16",
        "LRN with size = 2",
        "Neg on int16",
        "acme.Magic",
        "acme.Spell (2 nodes)",
    ]


def test_outputs_that_are_left_out_need_no_support(session, path):
    saved(path, "(float[n] x) => (float[n] y, float[n] z) { y = Relu(x) z = acme.Magic(y) }")
    assert session.load_onnx(path, outputs=["y"])([-1, 2])["y"].numpy().tolist() == [0, 2]
    with pytest.raises(tw.InvalidArguments, match=r"some of \['y', 'z'\]"):
        session.load_onnx(path, outputs=["w"])


def test_a_model_in_training_mode_is_refused_at_load(session, path):
    saved(path, "(float[n] x) => (float[n] y) { y = Dropout(x, p, t) }", p=np.array(0.5, np.float32), t=np.array(True))
    with pytest.raises(tw.Unimplemented, match="training mode"):
        session.load_onnx(path)


def test_a_models_own_functions_and_double_constants(session, path):
    text = """(float[n] x) => (float[n] y) {
            d = Constant <value = double {2.5}> ()  c = Cast <to = 1> (d)  y = acme.Axpy(x, c)
        }
        <domain: "acme", opset_import: ["" : 18]> Axpy (a, b) => (r) { p = Mul(a, b) r = Add(p, a) }"""
    assert session.load_onnx(saved(path, text))([2])["y"].numpy().tolist() == [7]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "no ONNX model"),
        (b'{"kind": "matmul"}', "no ONNX model"),
        (parsed(LINEAR, **WEIGHTS).SerializeToString()[:-2000], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (parsed(LINEAR).SerializeToString(), "'w' is read before"),
        (parsed("(float[2] x) => (float[2] y) { y = Add(x, z)  z = Neg(y) }").SerializeToString(), "a cycle"),
        (parsed("(float[2] x) => (float[2] y) { y = Add(x) }").SerializeToString(), "malformed|Add 'y'"),
    ],
    ids=range(7),
)
def test_a_file_that_is_no_model(session, tmp_path, content, words):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(tw.InvalidArguments, match=f"m.onnx: .*({words})"):
        session.load_onnx(tmp_path / "m.onnx")


def test_external_data(session, path):
    data = with_external_data(path, "weights.bin")
    assert_close(session.load_onnx(path)(X)["y"], Y)
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(tw.InvalidArguments, match="cut short"):
        session.load_onnx(path)
    data.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 24\n")
    with pytest.raises(tw.InvalidArguments, match=r"weights\.bin' is a Git LFS pointer"):
        session.load_onnx(path)
    data.unlink()
    with pytest.raises(tw.InvalidArguments, match="missing"):
        session.load_onnx(path)


@pytest.mark.parametrize("location", ["../outside.bin", "{}/outside.bin", "link.bin"])
def test_external_data_stays_inside_the_folder(session, path, tmp_path, location):
    outside = with_external_data(path, location.format(tmp_path)).rename(tmp_path / "outside.bin")
    (path.parent / "link.bin").symlink_to(outside)
    with pytest.raises(tw.InvalidArguments, match="outside the model's folder"):
        session.load_onnx(path)


def test_a_snapshot_of_links_as_hugging_face_keeps_it(session, path, tmp_path):
    for file in (with_external_data(path, "weights.bin"), path):
        (tmp_path / "snapshot").mkdir(exist_ok=True)
        (tmp_path / "snapshot" / file.name).symlink_to(file)
    assert_close(session.load_onnx(tmp_path / "snapshot" / path.name)(X)["y"], Y)


@pytest.mark.slow
def test_the_command_takes_names_as_exporters_write_them(server, tmp_path):
    model = parsed(LINEAR, **WEIGHTS)
    model.graph.input[0].name = model.graph.node[0].input[0] = "input.1"
    model.graph.output[0].name = model.graph.node[1].output[0] = "dense/out:0"
    onnx.save(model, tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", X.astype(np.float64))

    def run(*words):
        command = [sys.executable, "-m", "tensorwire", "run", "m.onnx", *words, "--engine", "cpu"]
        options = ["--url", server.url, f"--token={server.token}"]
        return subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)

    assert run("input.1=x.npy", "-o", "dense/out:0=y.npy").stdout == "dense/out:0: [3, 50] f32 -> y.npy\n"
    assert run("x.npy", "-o", "all.npz").returncode == 0
    assert_close(np.load(tmp_path / "y.npy"), Y)
    assert_close(np.load(tmp_path / "all.npz")["dense/out:0"], Y)


def test_nodes_may_come_in_any_order(session, tmp_path):
    text = """(float[3] x, bool c) => (float[3] y) {
        y = If(c) <then_branch = a () => (float[3] p) { p = Exp(late) },
                   else_branch = b () => (float[3] r) { r = Identity(x) }>
        late = Add(half, half)  half = Tanh(x)
    }"""
    path = saved(tmp_path / "m.onnx", text)
    assert_like_reference(session.load_onnx(path), path, {"x": normal(3), "c": np.array(True)})
