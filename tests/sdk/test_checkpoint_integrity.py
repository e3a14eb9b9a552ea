"""Whatever `save` writes, `load` takes; and `load` takes no file that was damaged afterwards."""

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import tensorwire as tw
from tensorwire._io.files import read_header, verify_values
from tensorwire_service.routes import checkpoint as routes
from tensorwire_service.server import EmbeddedServer
from tensorwire_service.settings import Settings

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def flipped(content, bit):
    damaged = bytearray(content)
    damaged[bit // 8] ^= 1 << bit % 8
    return bytes(damaged)


def test_every_flipped_bit_is_detected(session, path):
    tensors = {"w": session.upload(X), "é/1": session.upload([True]), "none": session.upload(np.empty((0, 2)))}
    session.save(path, tensors, metadata={"epoch": "3"})
    good = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for bit in range(8 * len(good)):
            file.seek(0), file.write(flipped(good, bit)), file.seek(0)
            with pytest.raises((tw.InvalidArguments, tw.MalformedRequest)):
                verify_values(file, read_header(file))


def test_a_damaged_file_is_named_and_changes_nothing(connect, engine_name, path):
    session = connect(engine=engine_name)
    w, large = session.upload(X, name="w", format="ba"), session.upload(np.ones(2**19 + 1))
    session.save(path, {"w": w, "layer/large": large}, metadata={"epoch": "3"})
    good = path.read_bytes()
    session.upload(-X, name="w")
    for byte, words in [
        (good.index(b'"epoch":"3') + 9, "its header"),
        (good.index(X.tobytes()) + 5, "tensor 'w'"),
        (len(good) - 1, "tensor 'layer/large'"),
    ]:
        path.write_bytes(flipped(good, 8 * byte))
        with pytest.raises(tw.InvalidArguments, match=rf"run\.safetensors: the checkpoint is damaged: {words}"):
            session.load(path)
    assert w.numpy().tolist() == (-X).tolist()
    path.write_bytes(good)
    assert session.load(path)["layer/large"].numpy().all() and w.numpy().tolist() == X.tolist()


def test_damage_on_the_way_does_not_replace_a_good_file(session, path, monkeypatch):
    session.save(path, {"w": session.upload(X)})
    monkeypatch.setattr(routes, "_gathered", lambda pieces: iter([flipped(b"".join(pieces), -1)]))
    with pytest.raises(tw.TensorwireError, match="tensor 'w' does not match"):
        session.save(path, {"w": session.upload(-X)})
    assert load_file(path)["w"].tolist() == X.tolist()


def test_another_writer_may_copy_a_checkpoint_or_edit_it(session, path):
    session.save(path, {name: session.upload(X + index) for index, name in enumerate("zab")}, metadata={"k": "v"})
    with safe_open(path, "numpy") as file:
        tensors, metadata = {name: file.get_tensor(name) for name in "zab"}, file.metadata()
    save_file(tensors, path, metadata)
    assert session.load(path)["z"].numpy().tolist() == X.tolist()
    save_file(tensors | {"z": -X}, path, metadata)
    with pytest.raises(tw.InvalidArguments, match="save it without the metadata keys that start with"):
        session.load(path)
    save_file(tensors | {"z": -X}, path, {"k": "v"})
    assert session.load(path)["z"].numpy().tolist() == (-X).tolist()


def test_f64_keeps_its_digits(connect, path):
    value = [1 + 2**-40]
    session = connect()
    wide = session.upload(value, dtype="f64")
    session.save(path, {"named": wide, "un/named": wide})
    assert [(own.dtype, own.numpy().tolist()) for own in connect().load(path).values()] == [("f64", value)] * 2


def test_more_tensors_than_a_request_may_list(limited, path):
    session = limited(max_inputs=2, max_fetches=2, max_ops=2)
    tensors = {f"t{index}": session.upload(X + index, name=f"t{index}", format="ba") for index in range(7)}
    for chosen in (None, tensors):
        session.save(path, chosen)
        assert [own.numpy().min() for _, own in sorted(session.load(path).items())] == list(range(7))


@pytest.mark.parametrize(("limit", "elements"), [("max_json_bytes", 1), ("max_body_bytes", 20)])
def test_save_refuses_what_load_would_refuse(limited, path, limit, elements):
    session = limited(**{limit: 3000})
    tensor = session.upload(np.ones(elements))
    with pytest.raises(tw.LimitExceeded, match=f"could not load such a checkpoint.*{limit.replace('_', '-')}"):
        for count in range(1, 60):  # keys that load must replace with longer, generated names
            session.save(path, {chr(0x100 + index): tensor for index in range(count)})
            assert len(session.load(path)) == count
    assert count > 10 and len(session.load(path)) == count - 1


@pytest.mark.parametrize("limit", ["memory_limit", "session_memory_limit"])
def test_a_nearly_full_session_loads_what_it_saved(engine_name, path, limit):
    values = np.arange(2**19, dtype=np.float32).reshape(512, 1024)
    with (
        EmbeddedServer(Settings(**{limit: "4.5MiB"})) as server,
        tw.connect(server.url, token=server.token, engine=engine_name) as session,
    ):
        session.upload(values, name="w", format="ba"), session.upload(-values, name="v")
        session.save(path)
        for name in "wv":
            layout = session.tensor(name).desc.format
            session.tensor(name).free()
            session.upload(np.zeros_like(values), name=name, format=layout)
        good = path.read_bytes()
        path.write_bytes(flipped(good, -1))
        with pytest.raises(tw.InvalidArguments, match="damaged"):
            session.load(path)
        save_file({"w": values, "more": values}, path)
        with pytest.raises(tw.OutOfMemory):
            session.load(path)
        assert not session.tensor("v").numpy().any() and not session.tensor("w").numpy().any()

        path.write_bytes(good)
        w, v = map(session.load(path).get, "wv")
        assert w.desc.format == "ba"
        assert np.array_equal(w.numpy(), values) and np.array_equal(v.numpy(), -values)
