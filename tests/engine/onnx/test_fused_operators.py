"""The operators that ONNX Runtime's optimizers write, against ONNX Runtime."""

import numpy as np
import pytest

import tensorwire as tw

from .models import normal

X, SKIP = normal(2, 5, 32), normal(5, 2, 32).reshape(2, 5, 32)
FEATURES = {"scale": normal(32), "shift": normal(1, 32)[0], "bias": normal(2, 32)[1]}
ANGLES = normal(20, 8)
TABLES = {"cos": np.cos(ANGLES), "sin": np.sin(ANGLES)}
FLAGS = np.int32([[1, 1, 1, 0, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1, 1, 1]])


def test_activations_and_norms(check):
    check(
        "a = com.microsoft.Gelu(x)",
        "b = com.microsoft.BiasGelu(x, bias)",
        "c = com.microsoft.FastGelu(x, bias)",
        "d = com.microsoft.QuickGelu(x)",
        "e, _m, _v, f = com.microsoft.SkipLayerNormalization <epsilon = 0.1> (x, skip, scale, shift, bias)",
        "g, _n, _w, h = com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 0.1> (x, skip, scale)",
        "i = SimplifiedLayerNormalization <epsilon = 0.1> (x, scale)",
        "j = LayerNormalization(x, scale, shift)",
        opset=12,
        weights=FEATURES,
        x=X,
        skip=SKIP,
    )


def test_products(check):
    check(
        "a = com.microsoft.FusedMatMul <transB = 1, alpha = 0.5> (x, skip)",
        "b = com.microsoft.FusedMatMul <transA = 1, transBatchA = 1, transBatchB = 1> (x, skip)",
        'c = com.microsoft.FusedGemm <activation = "LeakyRelu", activation_alpha = 0.2, transB = 1> (m, m)',
        'd = com.microsoft.FusedConv <activation = "Clip", activation_params = [0.0, 2.0], pads = [1, 1]> (x, w)',
        x=X,
        skip=SKIP,
        m=normal(3, 4),
        w=normal(4, 5, 3),
    )


def test_embeddings_give_attention_its_mask(check):
    tables = {"words": normal(9, 32), "places": normal(7, 32), "segments": normal(2, 32), "w": normal(32, 96) / 4}
    check(
        "a, _n, b = com.microsoft.EmbedLayerNormalization(ids, kinds, words, places, segments, scale, shift, mask)",
        "c = com.microsoft.Attention <num_heads = 4> (a, w, all, _n)",
        weights=FEATURES | tables | {"all": normal(96)},
        ids=np.int32([[1, 8, 3], [0, 2, 2]]),
        kinds=np.int32([[0, 1, 1], [0, 0, 1]]),
        mask=np.int32([[1, 1, 0], [1, 1, 1]]),
    )


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize(
    "mask",
    [np.int32([6, 8]), np.int32([7, 8, 1, 2]), FLAGS, np.int32(normal(2, 5, 8) > -1) | np.eye(1, 8, dtype=np.int32)],
    ids=["ends", "ends and starts", "keys", "queries and keys"],
)
def test_attention(check, mask, causal):
    check(
        f"y, present = com.microsoft.Attention <num_heads = 4, unidirectional = {causal}> (x, w, all, mask, past)",
        weights={"w": normal(32, 96) / 4, "all": normal(96)},
        x=X,
        mask=mask,
        past=normal(2, 2, 4, 3, 8),
    )


def test_multi_head_attention(check):
    name = "com.microsoft.MultiHeadAttention"
    check(
        f"a, k, v = {name} <num_heads = 4, unidirectional = 1> (x, skip, x, all, mask, scores, past, past)",
        f"b = {name} <num_heads = 4, scale = 0.3> (x, past, past, all)",
        weights={"all": normal(96)},
        x=X,
        skip=SKIP,
        mask=FLAGS,
        scores=normal(1, 4, 5, 8),
        past=normal(2, 4, 3, 8),
    )


def test_causal_attention_to_another_number_of_keys_is_refused(check):
    with pytest.raises(tw.Unimplemented, match="runtimes disagree"):
        check("y = com.microsoft.MultiHeadAttention <num_heads = 4, unidirectional = 1> (x, k, k)", x=X, k=X[:, :3])


@pytest.mark.parametrize(
    "fields", ["", ", do_rotary = 1, local_window_size = 2", ", do_rotary = 1, rotary_interleaved = 1"]
)
@pytest.mark.parametrize(
    ("queries", "past", "last", "total"), [(4, 0, [3, 3], 4), (1, 5, [5, 3], 6), (3, 4, [6], 7), (1, 9, [4], 5)]
)
def test_group_query_attention(check, fields, queries, past, last, total):
    batch = len(last)
    check(
        f"y, k, v = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2{fields}> "
        '(x, "", "", keys, values, last, total, cos, sin)',
        weights=TABLES,
        x=normal(batch, queries, 8 * 16),
        keys=normal(batch, 2, past, 16),
        values=normal(2, batch, 2, past, 16)[0],
        last=np.int32(last),
        total=np.array(total, np.int32),
    )


def test_rotary_embedding(check):
    check(
        "a = com.microsoft.RotaryEmbedding(x, places, cos, sin)",
        "b = com.microsoft.RotaryEmbedding <interleaved = 1> (heads, first, cos, sin)",
        "c = com.microsoft.RotaryEmbedding <num_heads = 1, rotary_embedding_dim = 16> (x, places, cos, sin)",
        weights=TABLES,
        x=X,
        heads=normal(2, 3, 4, 16),
        places=np.arange(10).reshape(2, 5),
        first=np.int64([7]),
    )


def test_an_option_that_is_not_supported_is_named(check):
    with pytest.raises(tw.Unimplemented, match=r"Attention with 7 inputs; .*Attention with do_rotary = 1"):
        check("y = com.microsoft.Attention <num_heads = 4, do_rotary = 1> (x, x, x, x, x, x, x)", x=X)
