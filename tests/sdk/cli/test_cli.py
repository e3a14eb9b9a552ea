import json
import os
import pickle
import platform
import re
import subprocess
import sys

import httpx
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import save_file

from tensorwire._cli import main
from tensorwire._cli.files import write_files
from tensorwire_service.settings import Settings

X = np.array([[-1.0, 2, 3], [4, -5, 6]])
RELU = {"kind": "eltwise", "algorithm": "relu"}
NORM = {"kind": "batch_normalization", "prop": "forward_training", "fuse_norm_relu": True}


def tensorwire(*words, **environment):
    command = [sys.executable, "-m", "tensorwire", *words]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    return tmp_path


@pytest.fixture
def run(folder, server, monkeypatch):
    """`tensorwire run` in this process, which saves a second each time. Gives the error line, if there is one."""

    def run(descriptor, *words):
        (folder / "op.json").write_bytes(
            descriptor if isinstance(descriptor, bytes) else json.dumps(descriptor).encode()
        )
        options = ["--url", server.url, f"--token={server.token}", "--engine", "cpu"]
        monkeypatch.setattr(sys, "argv", ["tensorwire", "run", "op.json", *words, *options])
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code or None

    return run


def test_run_as_a_process(folder, engine_name):
    (folder / "op.json").write_text(json.dumps({"kind": "matmul"}))
    np.save("w.npy", X.T.astype(">f8"))
    done = tensorwire("run", "op.json", "src=x.npy", "weights=w.npy", "-o", "y.npy", "--engine", engine_name)
    assert (done.returncode, done.stdout, done.stderr) == (0, "dst: [2, 2] f32 -> y.npy\n", "")
    assert_array_equal(np.load("y.npy"), X @ X.T)
    assert sorted(os.listdir()) == ["op.json", "w.npy", "x.npy", "y.npy"]


def test_an_error_is_one_plain_line(folder):
    (folder / "op.json").write_text(json.dumps(RELU))
    done = tensorwire("run", "op.json", "src=[bold]x[/red]\n.npy")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == "error: [bold]x[/red]\\n.npy: No such file or directory\n"


def test_without_an_output_nothing_is_written(run, capsys):
    assert run(RELU, "src=x.npy") is None
    assert capsys.readouterr().out == "dst: [2, 3] f32\n[[0. 2. 3.]\n [4. 0. 6.]]\n"
    assert sorted(os.listdir()) == ["op.json", "x.npy"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_descriptors_as_windows_saves_them(run, encoding):
    assert run(json.dumps(RELU, indent=2).replace("\n", "\r\n").encode(encoding), "src=x.npy", "-o", "y.npy") is None
    assert_array_equal(np.load("y.npy"), np.maximum(X, 0))


@pytest.mark.parametrize("archive", ["out.npz", "out.safetensors"])
def test_the_outputs_of_forward_feed_backward(run, archive):
    x = np.random.default_rng(0).normal(size=(5, 3))
    np.savez_compressed("in.npz", src=np.asfortranarray(x), unrelated=np.array([None]))
    assert run(NORM, "in.npz", "-o", archive) is None
    assert run(NORM | {"prop": "backward"}, "in.npz", archive, "diff_dst=1", "-o", "diff_src=g.npy") is None
    normed = (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5)
    g = normed > 0
    assert_allclose(
        np.load("g.npy"), (g - g.mean(0) - normed * (g * normed).mean(0)) / np.sqrt(x.var(0) + 1e-5), atol=1e-5
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_narrow_safetensors_agree_with_pytorch(run, dtype):
    torch, files = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    x = torch.tensor(X).to(getattr(torch, dtype))
    files.save_file({"fc.weight": x, "other": torch.zeros(1)}, "model.safetensors", {"format": "pt"})
    assert run(RELU, "src=model.safetensors:fc.weight", "-o", "y.safetensors", "-o", "y.npy") is None
    y = files.load_file("y.safetensors")["dst"]
    assert y.dtype == x.dtype
    assert y.float().tolist() == np.load("y.npy").tolist() == np.maximum(X, 0).tolist()


def test_a_flipped_bit_in_a_checkpoint_is_refused(run, session, folder):
    path = folder / "run.safetensors"
    session.save(path, {"w": session.upload(X)})
    assert run(RELU, "src=run.safetensors", "-o", "y.npy") is None
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)
    assert "run.safetensors: the checkpoint is damaged: tensor 'w'" in run(RELU, "src=run.safetensors", "-o", "y.npy")


def test_empty_and_scalar_tensors(run):
    np.save("empty.npy", np.zeros((0, 3)))
    np.save("scalar.npy", -2.0)
    for name, shape in [("empty", (0, 3)), ("scalar", ())]:
        assert run(RELU, f"src={name}.npy", "-o", f"{name}.safetensors") is None
        assert run(RELU, f"src={name}.safetensors", "-o", "y.npy") is None
        assert_array_equal(np.load("y.npy"), np.zeros(shape, np.float32), strict=True)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    ("descriptor", "words", "message"),
    [
        (b"{'kind': 1}", [], "op.json: the descriptor is not JSON"),
        (RELU | {"alfa": 1}, ["src=x.npy"], "alfa: unknown field"),
        (RELU, [], "src: eltwise needs its dims"),
        (RELU, ["x.npy"], "as in src=x.npy"),
        (RELU, ["src=x.npy", "src=x.npy"], "src: is given twice"),
        (RELU, ["src=x.npy", "bias=x.npy"], "bias: this eltwise has no such argument"),
        (RELU, ["src=x.npy", "dst=x.npy"], "dst: is an output; write it with -o dst=FILE"),
        (RELU | {"src": {"dims": [3, 2]}}, ["src=x.npy"], r"shape \[3, 2\], got \[2, 3\]"),
        (RELU, ["src=model.safetensors"], r"choose among \['a', 'b'\] with src=model.safetensors:ENTRY"),
        (RELU, ["src=objects.npy"], "objects.npy: it holds Python objects"),
        (RELU, ["objects.npz"], "objects.npz: it holds Python objects"),
        (RELU, ["src=pickle.npy"], "pickle.npy: this is no .npy"),
        (RELU, ["src=bf16.npy"], "cannot hold bf16"),
        (RELU, ["src=cut.npy"], "cut.npy: the file is cut short"),
        (RELU, ["src=cut.safetensors:b"], "cut short"),
        (RELU, ["src=x.npy", "-o", "y.txt"], "ends in .npy, .npz or .safetensors"),
        (RELU, ["src=x.npy", "-o", "y.npy", "-o", "no/y.npy"], "there is no folder no"),
        (RELU, ["src=x.npy", "-o", "mean=y.npy"], "mean: there is no such output; there are dst"),
        (NORM, ["src=x.npy", "-o", "y.npy"], "only one of dst, mean, variance, workspace"),
        (RELU, ["src=model.safetensors:a", "-o", "model.safetensors"], "would be lost"),
        (RELU, ["src=x.npy", "-o", "dst=model.safetensors"], "would be lost"),
        ({"kind": "cross_entropy"}, ["src=x.npy", "labels=3", "-o", "x.npy"], "labels from 0 to 2"),
    ],
)
def test_a_failed_run_names_its_cause_and_changes_no_file(run, folder, descriptor, words, message):
    save_file({"a": X, "b": X}, "model.safetensors")
    np.save("objects.npy", np.array([Trap()]))
    np.savez("objects.npz", src=np.array([Trap()]))
    np.save("bf16.npy", X.astype(ml_dtypes.bfloat16))
    (folder / "pickle.npy").write_bytes(pickle.dumps(Trap()))
    (folder / "cut.npy").write_bytes((folder / "x.npy").read_bytes()[:-1])
    (folder / "cut.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-1])

    def files():
        return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "op.json"}

    before = files()
    assert re.match(f"error: .*{message}", run(descriptor, *words))
    assert files() == before


def test_serve_has_an_option_for_every_setting():
    options = set(re.findall(r"^  --([a-z-]+)", tensorwire("serve", "--help").stdout, re.MULTILINE))
    assert options == {"help", *(name.replace("_", "-") for name in Settings.model_fields)}


def test_serve_takes_its_options(remote_url):
    assert httpx.get(f"{remote_url}/v1/limits", trust_env=False).json()["max_tensor_bytes"] == 64 * 2**20


def test_serve_explains_a_bad_setting():
    done = tensorwire("serve", "--port", "0", TENSORWIRE_MEMORY_LIMIT="lots")
    assert done.returncode == 1
    assert done.stderr == "error: memory_limit: needs a number of bytes or a size such as 8GiB, got 'lots'\n"


def test_engines_of_a_running_server(server):
    done = tensorwire("engines", "--url", server.url, TENSORWIRE_TOKEN=server.token)
    assert done.returncode == 0
    assert re.search(rf"^cpu +cpu +{platform.machine()} \S+ +[\d.]+ GiB$", done.stdout, re.MULTILINE)


def test_engines_says_how_to_get_a_driver(tmp_path):
    done = tensorwire("engines", OCL_ICD_VENDORS=str(tmp_path), OCL_ICD_FILENAMES="")
    assert (done.returncode, done.stderr) == (0, "")
    assert "pocl-opencl-icd" in done.stdout and "opencl:0" not in done.stdout


def test_a_file_may_give_only_its_dims(run):
    np.save("indices.npy", [1, 1])
    words = ["src=x.npy", "indices=indices.npy", "diff_dst=1", "-o", "y.npy"]
    assert run({"kind": "gather", "prop": "backward"}, *words) is None
    assert np.load("y.npy").tolist() == [[0, 0, 0], [2, 2, 2]]
    assert "no such argument" in run({"kind": "gather", "prop": "backward"}, "source=x.npy", *words)


@pytest.mark.parametrize(
    ("dtype", "source", "cause"),
    [("u8", "300", "cannot hold 300"), ("s64", "0.6", "cannot hold 0.6"), ("f32", "1e999", "too large for any dtype")],
)
def test_a_number_that_its_argument_cannot_hold_is_refused(run, dtype, source, cause):
    assert cause in run({"kind": "reorder", "src": {"dims": [1], "dtype": dtype}}, f"src={source}")


def test_an_archive_keeps_an_output_of_any_name(tmp_path):
    write_files({tmp_path / "out.npz": {"file": X, "allow_pickle": -X}})
    with np.load(tmp_path / "out.npz") as archive:
        assert np.array_equal(archive["file"], X) and np.array_equal(archive["allow_pickle"], -X)
