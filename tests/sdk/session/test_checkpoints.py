"""`save` and `load`, against PyTorch and the safetensors library."""

import asyncio
import errno
import json
import os
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save_file

import tensorwire as tw
from tests.sdk import proxy as faults
from tests.sdk.test_docs import examples

GOLDEN = Path(__file__).parents[1] / "golden"
X = np.arange(30, dtype=np.float32).reshape(2, 5, 3)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def plus_one(tensor):
    return tw.Eltwise(algorithm="linear", alpha=1, beta=1, src=tensor.desc)


def mask(session):
    dropout = session.primitive(tw.Eltwise(algorithm="linear", src={"dims": [16]}, dropout=True))
    return "".join(map(str, dropout(src=1, dropout_probability=0.5).dropout_mask.numpy()))


@pytest.mark.parametrize("format", ["abc", "cab", "aBc4b"])
def test_every_dtype_agrees_with_pytorch_bit_for_bit(session, path, format):
    torch, files = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    random = np.random.default_rng(0)
    arrays = {}
    for dtype in tw.DType:  # random bits, so NaNs of all sorts too
        bits = random.integers(2 if dtype == "bool" else 256, size=(4, 5, 100 * dtype.itemsize), dtype="u1")
        arrays[dtype.value] = bits.view(dtype.numpy)
        session.upload(arrays[dtype], dtype=dtype, format=format, name=dtype.value)
    descs = {name: tensor.desc for name, tensor in session.tensors().items()}
    session.save(path)

    theirs = files.load_file(path)
    assert theirs.keys() == arrays.keys()
    for name, array in arrays.items():
        assert (theirs[name].dtype, theirs[name].shape) == (getattr(torch, array.dtype.name), array.shape)
        assert theirs[name].view(torch.uint8).numpy().tobytes() == array.tobytes()

    other = path.with_name("flipped.safetensors")
    files.save_file({name: t.view(torch.uint8).flip(0).view(t.dtype) for name, t in theirs.items()}, other)
    for name, tensor in session.load(other).items():
        assert tensor.desc == descs[name]
        assert tensor.numpy().tobytes() == arrays[name][::-1].tobytes(), name


def test_other_dtypes_are_converted_as_upload_does(session, path):
    arrays = {dtype: np.array([0, 1, np.iinfo(dtype).max // 2], dtype) for dtype in ("i2", "u2", "u4", "u8")}
    arrays |= {"f8": np.array([0.1, -1e30, np.nan]), "scalar": np.array(0.5), "empty": np.empty((2, 0), "i2")}
    save_file(arrays, path)
    loaded = session.load(path)
    assert loaded.keys() == arrays.keys() and loaded.metadata == {}
    for name, array in arrays.items():
        assert_array_equal(loaded[name].numpy(), session.upload(array).numpy(), strict=True)


@pytest.mark.parametrize("padding", ["", " ", " " * 37])
def test_a_header_in_any_order_with_any_padding(session, path, padding):
    header = {
        "last": {"data_offsets": [1, 5], "shape": [], "dtype": "F32"},
        "__metadata__": None,
        "empty": {"dtype": "F16", "shape": [0], "data_offsets": [1, 1]},
        "first": {"dtype": "I8", "shape": [1], "data_offsets": [0, 1]},
    }
    text = (padding + json.dumps(header, indent=1) + padding).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + b"\xff" + np.float32(2.5).tobytes())
    loaded = {name: tensor.numpy().tolist() for name, tensor in session.load(path).items()}
    assert loaded == {"first": [-1], "empty": [], "last": 2.5}


def test_names_that_no_tensor_can_have(session, path, usage, eventually):
    names = ["dense/kernel:0", "é", "", "_tw.x", "w" * 300, "fine"]
    save_file({name: X + index for index, name in enumerate(names)}, path, {"note": '"é"\n'})
    loaded = session.load(path)
    assert [loaded[name].name for name in names] == [None] * 5 + ["fine"]
    session.save(path, loaded, metadata=loaded.metadata)
    assert {name: values.min() for name, values in load_file(path).items()} == dict(zip(names, range(6), strict=True))
    assert session.load(path).metadata == {"note": '"é"\n'}
    del loaded
    session.wait()
    eventually(lambda: usage(session.id)["tensors"] == 1)


def test_save_takes_named_tensors_or_chosen_ones(session, path):
    named, unnamed = session.upload(X, name="named"), session.upload(-X)
    session.primitive(plus_one(named))(session.stream("side"), src=named, dst=named)
    session.save(path)
    assert load_file(path).keys() == {"named"}
    assert_array_equal(load_file(path)["named"], X + 1)
    session.save(str(path), {"w": unnamed, "tied": unnamed})
    assert {name: values.min() for name, values in load_file(path).items()} == {"w": -29, "tied": -29}
    session.save(path, {})
    assert load_file(path) == session.load(path) == {}


def test_handles_see_what_is_loaded_after_queued_work(session, path):
    same, other = session.upload(X, name="same", format="cba"), session.upload(X, name="other", format="cba")
    freed, untouched = session.upload(X, name="freed"), session.upload(X, name="untouched")
    freed.free()
    before = session.primitive(plus_one(same))(session.stream("side"), src=same).dst
    save_file({"same": -X, "other": np.array([1, 2], "i4"), "freed": 2 * X}, path)
    session.load(path)
    assert (same.desc.format, other.desc) == ("cba", tw.MemoryDesc([2], "s32"))
    for tensor, values in [(same, -X), (other, [1, 2]), (freed, 2 * X), (untouched, X), (before, X + 1)]:
        assert_array_equal(tensor.numpy(), values)


def test_training_resumes_bit_for_bit(connect, engine_name, path):
    def trainer():
        session = connect(engine=engine_name)
        w, velocity = (session.upload(np.full((4, 6), 0.5, "f4"), name=name) for name in ("w", "velocity"))
        gradient = session.primitive(tw.Eltwise(algorithm="tanh", src=w.desc, dropout=True))
        sgd = session.primitive(tw.SGD(weights=w.desc, momentum=0.9))

        def train():
            for _ in range(3):
                noisy = gradient(src=w, dropout_probability=0.5).dst
                sgd(weights=w, diff_weights=noisy, momentum_buffer=velocity, learning_rate=0.1)
            return w

        return session, train

    (first, train), (second, resume) = trainer(), trainer()
    train()
    first.save(path)
    second.load(path)
    assert resume().numpy().tobytes() == train().numpy().tobytes()


def test_a_seed_repeats_dropout(session, path):
    session.seed(np.int64(7))
    masks = [mask(session), mask(session)]
    session.seed(7)
    save_file({}, path)
    session.load(path)  # a file of another's making leaves dropout alone
    assert [mask(session), mask(session)] == masks and masks[0] != masks[1]
    for wrong in (-1, 2**64, 0.5, None):
        with pytest.raises(tw.InvalidArguments, match="a seed is"):
            session.seed(wrong)


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_each_version_opens(session, version):
    loaded = session.load(GOLDEN / f"version-{version}.safetensors")
    assert {name: (tensor.desc.dtype, tensor.numpy().tolist()) for name, tensor in loaded.items()} == {
        "w": ("f32", [[1, 2, 3], [4, 5, 6]]),
        "half": ("bf16", [0.5, -2]),
        "step": ("s64", 3),
        "empty": ("u8", []),
    }
    assert loaded.metadata == {"epoch": "1"}
    resumed = mask(session)
    session.seed(7)
    assert resumed == [mask(session) for _ in range(2)][1]


def test_a_load_that_fails_changes_nothing(limited, path):
    session = limited(memory_limit=2**20)
    x = session.upload(X, name="x")
    session.seed(7)
    session.save(path)
    good, first = path.read_bytes(), (GOLDEN / "version-1.safetensors").read_bytes()
    save_file({"x": -X, "large": np.zeros(2**21, "u1")}, path)
    session.seed(8)
    for content, error, words in [
        (path.read_bytes(), tw.OutOfMemory, None),
        (b"", tw.InvalidArguments, "run.safetensors: this is no safetensors file"),
        (good[:20], tw.InvalidArguments, "cut short"),
        (good[:-1], tw.InvalidArguments, "cut short"),
        (good + b"\n", tw.InvalidArguments, "goes on"),
        (first.replace(b'"F32"', b'"C32"'), tw.InvalidArguments, "'w' is 'C32'"),
        (first.replace(b'seed":"7', b'seed":"?'), tw.InvalidArguments, "dropout seed"),
        (good.replace(b'version":"2', b'version":"3'), tw.InvalidArguments, "newer tensorwire"),
    ]:
        path.write_bytes(content)
        with pytest.raises(error, match=words):
            session.load(path)
    assert session.tensors().keys() == {"x"}
    assert_array_equal(x.numpy(), X)
    after = mask(session)
    session.seed(8)
    assert after == mask(session)


def test_a_save_that_fails_leaves_the_old_file(session, connect, path, monkeypatch):
    x, freed = session.upload(X, name="x"), session.upload(X)
    freed.free()
    path.write_bytes(b"old")
    for arguments, error in [
        ({"tensors": [x]}, tw.InvalidArguments),
        ({"tensors": {"x": X}}, tw.InvalidArguments),
        ({"tensors": {"x": connect().upload(X)}}, tw.InvalidArguments),
        ({"tensors": {"__metadata__": x}}, tw.InvalidArguments),
        ({"tensors": {"x": freed}}, tw.TensorNotFound),
        ({"metadata": {"step": 3}}, tw.InvalidArguments),
        ({"metadata": {"note": "\ud800"}}, tw.InvalidArguments),
        ({"metadata": {"tensorwire.version": "9"}}, tw.InvalidArguments),
    ]:
        with pytest.raises(error):
            session.save(path, **arguments)
    with pytest.raises(FileNotFoundError, match="nowhere/run"):
        session.save(path.parent / "nowhere/run")
    with pytest.raises(IsADirectoryError):
        session.save(path.parent)

    def full_disk(_):
        raise OSError(errno.ENOSPC, "No space left")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full_disk)
        session.save(path)
    session.primitive(tw.CrossEntropy(src={"dims": [1, 2]}))(src=0, labels=7)
    with pytest.raises(tw.IndexOutOfRange):
        session.save(path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]
    assert_array_equal(x.numpy(), X)


def test_save_refuses_to_find_nothing(session, path):
    unnamed = session.upload(X)
    session.save(path, {"x": unnamed})
    with pytest.raises(tw.InvalidArguments, match="there are none"):
        session.save(path)
    assert list(session.load(path)) == ["x"]


def test_save_follows_a_link_and_keeps_the_mode(session, path):
    path.touch(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    session.save(link, {"x": session.upload(X)})
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert_array_equal(load_file(path)["x"], X)


def test_a_bad_connection(proxied, path, monkeypatch):
    def a_web_page(handler):
        handler.answer(200, {"content-type": "text/html"}, b"<h1>Please log in</h1>")

    def mistreat(handler):
        (due.pop(0) if due and handler.path.endswith("/checkpoint") else pass_on)(handler)

    pass_on, due = faults.pass_on, [faults.cut_answer, faults.refusal(503, "unavailable")]
    monkeypatch.setattr(faults, "pass_on", mistreat)
    proxied.save(path, {"x": proxied.upload(X)})
    due += [a_web_page, faults.drop_request, faults.drop_answer]
    with pytest.raises(tw.TensorwireError, match="no checkpoint"):
        proxied.save(path)
    assert_array_equal(proxied.load(path)["x"].numpy(), X)
    assert not due


def test_an_async_save_shows_the_moment_at_which_it_began(server, path):
    async def main():
        async with tw.connect_async(server.url, token=server.token, engine="cpu") as session:
            a, b = [await session.upload(0.0, name=name) for name in "ab"]
            count, side = await session.primitive(plus_one(a)), await session.stream("side")
            count(src=a, dst=a)
            saving = asyncio.create_task(session.save(path))
            await asyncio.sleep(0)
            while not saving.done():
                count(side, src=b, dst=b)
                count(src=a, dst=a)
                await asyncio.gather(b.numpy(), a.numpy())
            await saving
            assert await b.numpy() > 0
            await session.load(path)
            return await session.fetch(a, b)

    assert asyncio.run(main()) == [1, 0]


def test_a_cancelled_save_holds_up_nothing(server, path):
    async def main():
        async with tw.connect_async(server.url, token=server.token, engine="cpu") as session:
            x = await session.upload(X, name="x")
            saving = asyncio.create_task(session.save(path))
            await asyncio.sleep(0)
            saving.cancel()
            return await asyncio.wait_for(x.numpy(), 20)

    assert_array_equal(asyncio.run(main()), X)
    assert not list(path.parent.iterdir())


def test_saves_beside_a_thread_that_trains(session, path):
    a, b = (session.upload(0.0, name=name) for name in "ab")
    count, side, stop = session.primitive(plus_one(a)), session.stream("side"), threading.Event()

    def train():
        while not stop.is_set():
            count(src=a, dst=a)
            count(side, src=b, dst=b)
            b.numpy()  # lets b run ahead of a on the server

    thread = threading.Thread(target=train)
    thread.start()
    try:
        for _ in range(10):
            session.save(path)
            assert load_file(path)["a"] - load_file(path)["b"] in (0, 1)
    finally:
        stop.set()
        thread.join()


def test_neither_side_holds_a_copy_of_the_file(session, path):
    size = 2**25
    session.save(path, {})  # imports what it needs
    session.upload(np.ones((2**11, size // 2**13), "f4"), name="x", format="ba")
    tracemalloc.start()  # sees the server too, which is in this process
    try:
        session.save(path)
        assert tracemalloc.get_traced_memory()[1] < size / 2
        session.tensor("x").free()
        session.load(path)
        assert tracemalloc.get_traced_memory()[1] < size + size / 2
    finally:
        tracemalloc.stop()


def test_the_page(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for source, printed in examples("checkpoints.md", "python"):
        exec(source, {})
        assert capsys.readouterr().out == printed
