import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorwire as tw

GRID = np.arange(24).reshape(2, 3, 4)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (GRID.astype(np.float32).T, "f32"),
        (GRID.astype(np.float32)[:, ::-2, 1::2], "f32"),
        (np.asfortranarray(GRID, np.float16), "f16"),
        (np.broadcast_to(np.float32(3), (2, 5)), "f32"),
        (GRID.astype(">f4"), "f32"),
        (GRID.astype(">i8"), "s64"),
        (GRID.astype(">u2"), "s32"),
        (GRID / 4, "f32"),
        (GRID % 3 == 0, "bool"),
        (GRID.astype(ml_dtypes.bfloat16).T, "bf16"),
        ((GRID % 8).astype(ml_dtypes.float8_e4m3fn), "f8_e4m3"),
        (np.array([2**63 - 1], np.uint64), "s64"),
        (np.array([2**32 - 1], np.uint32), "s64"),
        (np.empty((0, 3), np.float32), "f32"),
        ([[1, 2.5], [3, 4]], "f32"),
        ([2**53 + 1, -(2**63)], "s64"),
        ([], "f32"),
        (1.5, "f32"),
        (True, "bool"),
        (np.int8(-3), "s8"),
    ],
)
def test_arrays_come_back_as_they_were(session, values, dtype):
    tensor = session.upload(values)
    back = tensor.numpy()
    assert (tensor.desc.dtype, back.dtype, back.shape) == (dtype, tw.DType(dtype).numpy, np.shape(values))
    assert back.tolist() == np.asarray(values).tolist()
    assert back.flags.writeable and back.flags.c_contiguous


def test_a_dtype_rounds_floats_and_keeps_whole_numbers(session):
    assert session.upload([127.0, -128], dtype="s8").numpy().tolist() == [127, -128]
    assert session.upload([65519, -np.inf], dtype="f16").numpy().tolist() == [65504, -np.inf]
    assert session.upload([1 + 2**-8, 1 + 3 * 2**-8], dtype=ml_dtypes.bfloat16).numpy().tolist() == [1, 1 + 2**-6]
    assert session.upload([2**70, 1], dtype=np.float32).numpy().tolist() == [2.0**70, 1]


def test_integers_of_mixed_types_stay_exact(session):
    assert session.upload([np.uint64(2**60 + 1), -1]).numpy().tolist() == [2**60 + 1, -1]


@pytest.mark.parametrize(
    ("values", "options", "cause"),
    [
        (np.ma.masked_array([1.0, 2.0], [0, 1]), {}, "masked"),
        ([np.ma.masked_array([1.0, 2.0], [0, 1])], {}, "masked"),
        (np.array([1j]), {}, "complex"),
        (np.array([1j]), {"dtype": "f32"}, "complex"),
        (np.array([1, None]), {}, "object"),
        (None, {}, "object"),
        ([[1, 2], [3]], {}, "ragged"),
        (["1.5"], {"dtype": "f32"}, "real numbers"),
        (np.array([2**63], np.uint64), {}, "does not fit s64"),
        ([2**63, -1], {}, "does not fit s64"),
        (2**64, {"dtype": "s64"}, "does not fit s64"),
        ([2**53 + 1, 1.0], {"dtype": "s64"}, "lose digits"),
        ([1, 0.6], {"dtype": "s64"}, "s64 cannot hold 0.6"),
        (np.array([2.0**63]), {"dtype": "s64"}, "s64 cannot hold"),
        (np.array([300], ">i2"), {"dtype": "u8"}, "u8 cannot hold 300"),
        (np.array([0.5], ml_dtypes.bfloat16), {"dtype": "s32"}, "s32 cannot hold 0.5"),
        (np.nan, {"dtype": "s8"}, "s8 cannot hold nan"),
        ([np.nan, 1e39], {}, "f32 cannot hold 1e"),
        ([70000], {"dtype": "f16"}, "f16 cannot hold 70000"),
        (np.append(np.zeros(2**20), -1e39)[::2], {}, "f32 cannot hold -1e"),
        ([1.0], {"dtype": "complex64"}, "unknown dtype"),
        ([1.0], {"format": "nchw"}, "4 axes"),
        ([1.0], {"name": "a/b"}, "a name is"),
    ],
)
def test_refusals_name_their_cause(session, values, options, cause):
    with pytest.raises(tw.InvalidArguments, match=cause):
        session.upload(values, **options)


def test_dlpack(session):
    assert_array_equal(session.upload(OnlyDLPack(GRID.T)).numpy(), GRID.T)


@pytest.mark.parametrize(("source", "dtype"), [("float32", "f32"), ("bfloat16", "bf16"), ("float8_e5m2", "f8_e5m2")])
def test_torch_tensors(session, source, dtype):
    torch = pytest.importorskip("torch")
    values = torch.arange(6.0, requires_grad=True).reshape(2, 3).to(getattr(torch, source)).T
    tensor = session.upload(values)
    assert (tensor.desc.dtype, tensor.numpy().tolist()) == (dtype, [[0, 3], [1, 4], [2, 5]])


def test_numpy_takes_a_tensor(session):
    tensor = session.upload(GRID, format="cab")
    assert_array_equal(np.asarray(tensor), GRID)
    assert np.asarray(tensor, np.float64).dtype == np.float64


@pytest.mark.parametrize("format", ["nchw", "nhwc", "nChw16c", "ABcd8b16a2b", "dcba"])
@pytest.mark.parametrize("shape", [(2, 17, 3, 5), (2, 19, 150, 130)], ids=["small", "large"])
def test_layouts_mean_to_the_server_what_they_mean_here(connect, engine_name, shape, format):
    session = connect(engine=engine_name)
    values = np.arange(np.prod(shape), dtype=np.float64).reshape(shape[::-1]).T
    tensor = session.upload(values, format=format)
    plain = session.primitive(tw.Reorder(src=tensor.desc))(src=tensor).dst
    assert tensor.desc == tw.MemoryDesc(shape, format=format)
    for back in session.fetch(tensor, plain):
        assert_array_equal(back, values)


@pytest.mark.parametrize("size", [4, 2**20], ids=["small", "large"])
def test_an_array_may_be_refilled_at_once(session, size):
    values = np.ones(size, np.float32)
    tensor = session.upload(values)
    negated = session.primitive(tw.Eltwise(algorithm="linear", alpha=-1, src=tensor.desc))(src=values).dst
    values[:] = 7
    assert (tensor.numpy() == 1).all() and (negated.numpy() == -1).all()


@pytest.mark.parametrize("format", ["abc", "acb"])
def test_large_arrays_are_not_copied_whole(remote_url, format):
    values = np.ones((4, 2048, 1024)).transpose(0, 2, 1)
    size = values.size * 4
    with tw.connect(remote_url, engine="cpu") as session:
        tracemalloc.start()
        try:
            tensor = session.upload(values, format=format)
            going_up = tracemalloc.get_traced_memory()[1]
            back = tensor.numpy()
            coming_down = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert going_up < size / 4 and size <= coming_down < size * 1.25
    assert (back == 1).all()


@pytest.mark.parametrize("rank", [13, 30])
def test_too_high_a_rank_is_refused_at_once(session, rank):
    earlier = session.upload([1.0])
    with pytest.raises(tw.InvalidArguments, match=f"rank {rank}"):
        session.upload(np.zeros((1,) * rank))
    assert earlier.numpy() == 1


def test_a_mask_of_0_and_255_uploads_as_bool(session):
    assert session.upload(np.uint8([0, 255]), dtype="bool").numpy().tolist() == [False, True]
