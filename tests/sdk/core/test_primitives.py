import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorwire as tw
from tensorwire_engine.primitives import KINDS

RELU = tw.Eltwise(algorithm="relu", src={"dims": [2]})


def test_batch_normalization_forward_and_backward(connect, engine_name):
    session = connect(engine=engine_name)
    values = np.random.default_rng(0).normal(3, 2, (4, 3, 5, 5))
    x = session.upload(values, format="nhwc")
    norm = session.primitive(tw.BatchNormalization(prop="forward_training", src=x.desc, fuse_norm_relu=True))
    out = norm(src=x)
    grads = norm.backward()(src=x, diff_dst=out.dst, mean=out.mean, variance=out.variance, workspace=out.workspace)

    def mean(array):
        return array.mean((0, 2, 3), keepdims=True)

    deviation = np.sqrt(mean((values - mean(values)) ** 2) + 1e-5)
    normed = (values - mean(values)) / deviation
    y = np.maximum(normed, 0)
    assert_allclose(out.dst.numpy(), y, atol=1e-5)
    assert_allclose(grads.diff_src.numpy(), (y - mean(y) - normed * mean(y * normed)) / deviation, atol=1e-5)


def test_every_kind_is_exported():
    assert all(getattr(tw, kind.__name__) is kind and kind.__name__ in tw.__all__ for kind in KINDS.values())


def test_a_primitive_describes_itself(session):
    primitive = session.primitive({"kind": "softmax", "src": {"dims": [2, 3]}, "dst": {"dtype": "bf16"}})
    assert dict(primitive.args) == {
        "src": (tw.MemoryDesc([2, 3]), "input"),
        "dst": (tw.MemoryDesc([2, 3], "bf16"), "output"),
    }
    assert primitive.id == session.primitive(tw.Softmax(src={"dims": [2, 3]}, dst={"dtype": "bf16"}, axis=1)).id
    assert primitive.id != session.primitive(tw.Softmax(src={"dims": [2, 3]})).id
    assert primitive.implementation.startswith("cpu")


def test_backward_keeps_gradient_fields_and_takes_a_prop(session):
    norm = session.primitive(
        tw.BatchNormalization(prop="forward_training", src={"dims": [4, 2]}, use_scale=True, diff_src={"dtype": "bf16"})
    )
    assert norm.backward().args["diff_src"].desc.dtype == "bf16"
    assert "diff_scale" in norm.backward().args and "diff_scale" not in norm.backward("backward_data").args
    with pytest.raises(tw.InvalidArguments, match="takes the props"):
        norm.backward("backward_weights")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "src: eltwise needs this input"),
        ({"src": [1, 2, 3]}, r"src: needs an array of shape \[2\], got \[3\]"),
        ({"src": [1, 2], "source": [1, 2]}, "source: this eltwise has no such argument"),
        ({"src": [1, 2], "dst": np.zeros(2)}, "dst: an output takes a tensor or a name"),
        ({"src": [1j, 2]}, "src: .*complex"),
    ],
)
def test_a_wrong_call_raises_at_once_and_queues_nothing(proxy, proxied, arguments, message):
    with pytest.raises(tw.InvalidArguments, match=message):
        proxied.primitive(RELU)(**arguments)
    proxied.flush()
    assert not proxy.executions


def test_a_tensor_must_match_and_belong(connect):
    session, other = connect(), connect()
    relu = session.primitive(RELU)
    with pytest.raises(tw.InvalidArguments, match=r"needs a tensor of \[2\] f32 a, got \[2\] s64"):
        relu(src=session.upload([1, 2]))
    with pytest.raises(tw.InvalidArguments, match="no tensor of this session"):
        relu(src=other.upload([1.0, 2.0]))
    with pytest.raises(tw.InvalidArguments, match="by keyword"):
        relu(session.upload([1.0, 2.0]))
    with pytest.raises(AttributeError, match="there are dst"):
        _ = relu(src=0).mean


def test_another_descriptors_workspace_is_refused_at_the_call(session):
    fields = {"prop": "forward_training", "src": {"dims": [4, 2]}, "fuse_norm_relu": True}
    out = session.primitive(tw.BatchNormalization(**fields, epsilon=0.5))(src=1)
    backward = session.primitive(tw.BatchNormalization(**fields)).backward()
    with pytest.raises(tw.InvalidArguments, match="written for another descriptor"):
        backward(src=1, diff_dst=1, mean=out.mean, variance=out.variance, workspace=out.workspace)


@pytest.mark.parametrize("labels", [[0.5, 1], [0, 256], [np.nan, 0]])
def test_whole_numbers_are_not_rounded_into_an_argument(session, labels):
    loss = session.primitive(tw.CrossEntropy(src={"dims": [2, 3]}, labels={"dtype": "u8"}))
    assert loss(src=0, labels=[2.0, 1.0]).dst.numpy() == pytest.approx(np.log(3))
    with pytest.raises(tw.InvalidArguments, match="labels: u8 cannot hold"):
        loss(src=0, labels=labels)


def test_an_array_takes_its_arguments_layout(session):
    values = np.arange(6).reshape(2, 3)
    reorder = session.primitive(
        tw.Reorder(src={"dims": [2, 3], "dtype": "bf16", "strides": [1, 5]}, dst={"strides": [8, 2]})
    )
    assert_array_equal(reorder(src=values).dst.numpy().astype(int), values)


def test_inout_arguments_keep_their_tensor(session):
    weights = session.upload([1.0, 2.0])
    sgd = session.primitive(tw.SGD(weights=weights.desc))
    assert sgd(weights=weights, diff_weights=[2, -2], learning_rate=0.25).weights is weights
    assert weights.numpy().tolist() == [0.5, 2.5]


def test_dropout_counts_offsets_and_can_repeat_a_mask(connect, engine_name):
    session = connect(engine=engine_name)
    dropout = session.primitive(tw.Eltwise(algorithm="linear", src={"dims": [16]}, dropout=True))
    first, second = (dropout(src=1, dropout_probability=0.5, dropout_seed=7) for _ in range(2))
    assert "".join(map(str, first.dropout_mask.numpy())) == "0101001010011110"
    assert [out.dropout_offset.numpy().item() for out in (first, second)] == [1, 2]

    unseeded = dropout(src=1, dropout_probability=0.5)
    again = dropout(
        src=3, dropout_probability=0.5, dropout_seed=unseeded.dropout_seed, dropout_offset=unseeded.dropout_offset
    )
    assert_array_equal(again.dst.numpy(), 3 * unseeded.dst.numpy())
    assert dropout(src=1, dropout_probability=0.5, dropout_seed=2**64 - 1).dropout_seed.numpy().item() == -1


def test_a_primitive_survives_eviction(limited):
    session = limited(cache_capacity=1)
    scalers = [session.primitive(tw.Eltwise(algorithm="linear", alpha=n, src={"dims": []})) for n in range(4)]
    assert session.fetch(*(scale(src=2).dst for scale in scalers)) == [0, 2, 4, 6]


def test_backward_takes_a_kinds_only_backward_prop(session):
    embedding = session.primitive(tw.Embedding(weights={"dims": [3, 1]}, indices={"dims": [2], "dtype": "s64"}))
    assert embedding.backward()(indices=[2, 2], diff_dst=1).diff_weights.numpy().tolist() == [[0], [0], [2]]


@pytest.mark.parametrize("count", [1, 3])
def test_a_list_of_tensors_stands_for_numbered_arguments(session, count):
    weights = [session.upload([float(index)]) for index in range(count)]
    sgd = session.primitive(tw.SGD(weights=[tensor.desc for tensor in weights]))
    sgd(weights=weights, diff_weights=(session.upload([2.0]), *[2] * (count - 1)), learning_rate=0.5)
    assert [values.item() for values in session.fetch(*weights)] == [index - 1 for index in range(count)]
    with pytest.raises(tw.InvalidArguments, match=f"weights_{count}: this sgd has no such argument"):
        sgd(weights=[*weights, weights[0]], diff_weights=weights, learning_rate=1)
    with pytest.raises(tw.InvalidArguments, match="weights_1: is given twice"):
        sgd(weights=weights * 2, weights_1=0, diff_weights=weights, learning_rate=1)


@pytest.mark.parametrize(
    ("value", "dtype", "stored"),
    [(np.int64(2**53 + 1), "s64", 2**53 + 1), (2**63, "s64", 2**63 - 1), (1 + 2**-11, "f16", 1)],
)
def test_a_value_reaches_the_server_with_all_its_digits(session, value, dtype, stored):
    one = {"dims": [1], "dtype": dtype}
    assert session.primitive(tw.Fill(value=value, dst=one))().dst.numpy().item() == stored
    assert session.primitive(tw.Pad(value=value, padding_l=[1], src=one))(src=0).dst.numpy()[0].item() == stored


@pytest.mark.parametrize("seed", [None, 2**64 - 1])
def test_attention_draws_the_same_mask_backward(session, seed):
    desc = {"dims": [1, 1, 8, 8]}
    attention = session.primitive(
        tw.Attention(prop="forward_training", use_dropout=True, query=desc, key=desc, value=desc)
    )
    identity = np.eye(8).reshape(desc["dims"])
    inputs = {"query": 0, "key": 0, "value": identity, "dropout_probability": 0.5}
    out = attention(**inputs, dropout_seed=seed)
    inputs |= {"dst": out.dst, "workspace": out.workspace, "diff_dst": identity, "dropout_offset": out.dropout_offset}
    back = attention.backward()(**inputs, dropout_seed=seed or out.dropout_seed)
    assert_allclose(back.diff_value.numpy().swapaxes(2, 3), out.dst.numpy(), rtol=1e-6)
    with pytest.raises(tw.InvalidArguments, match="dropout_seed: attention needs this input"):
        attention.backward()(**inputs)
