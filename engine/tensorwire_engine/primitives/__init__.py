"""One contract for each kind: its fields, its arguments under each prop, and its rules. No kernels."""

from __future__ import annotations

from collections.abc import Mapping

from ..core.errors import InvalidArguments, brief
from .contract.descriptor import Descriptor
from .kinds.adamw import AdamW
from .kinds.attention import Attention
from .kinds.batch_normalization import BatchNormalization
from .kinds.binary import Binary
from .kinds.broadcast import Broadcast
from .kinds.check import Check
from .kinds.clip_by_global_norm import ClipByGlobalNorm
from .kinds.collectives import AllGather, AllReduce, GroupBroadcast
from .kinds.concat import Concat
from .kinds.convolution import Convolution, Deconvolution, InnerProduct
from .kinds.cross_entropy import CrossEntropy
from .kinds.cumsum import Cumsum
from .kinds.eltwise import Eltwise
from .kinds.fill import Fill, Iota
from .kinds.gather import Embedding, Gather, Scatter
from .kinds.lrn import LRN
from .kinds.matmul import Matmul
from .kinds.mse import MSE
from .kinds.non_max_suppression import NonMaxSuppression
from .kinds.normalization import GroupNormalization, LayerNormalization
from .kinds.pad import Pad
from .kinds.paged_cache import CacheAppend, PagedAttention
from .kinds.pooling import Pooling
from .kinds.prelu import PReLU
from .kinds.quantized_matmul import QuantizedMatmul
from .kinds.ranking import Argmax, TopK
from .kinds.recurrent import GRU, LBRGRU, LSTM, VanillaRNN
from .kinds.reduction import Reduction
from .kinds.reorder import Reorder
from .kinds.resampling import Resampling
from .kinds.reshape import Reshape
from .kinds.sample import Sample
from .kinds.sgd import SGD
from .kinds.shuffle import Shuffle
from .kinds.slice import Slice
from .kinds.softmax import Softmax
from .kinds.sum import Sum
from .kinds.transpose import Transpose

__all__ = [
    "GRU",
    "LBRGRU",
    "LRN",
    "LSTM",
    "MSE",
    "SGD",
    "AdamW",
    "AllGather",
    "AllReduce",
    "Argmax",
    "Attention",
    "BatchNormalization",
    "Binary",
    "Broadcast",
    "CacheAppend",
    "Check",
    "ClipByGlobalNorm",
    "Concat",
    "Convolution",
    "CrossEntropy",
    "Cumsum",
    "Deconvolution",
    "Descriptor",
    "Eltwise",
    "Embedding",
    "Fill",
    "Gather",
    "GroupBroadcast",
    "GroupNormalization",
    "InnerProduct",
    "Iota",
    "LayerNormalization",
    "Matmul",
    "NonMaxSuppression",
    "PReLU",
    "Pad",
    "PagedAttention",
    "Pooling",
    "QuantizedMatmul",
    "Reduction",
    "Reorder",
    "Resampling",
    "Reshape",
    "Sample",
    "Scatter",
    "Shuffle",
    "Slice",
    "Softmax",
    "Sum",
    "TopK",
    "Transpose",
    "VanillaRNN",
]


_CONTRACTS = [globals()[name] for name in __all__ if name != "Descriptor"]
KINDS: dict[str, type[Descriptor]] = dict(sorted((own.model_fields["kind"].default, own) for own in _CONTRACTS))


def parse_descriptor(fields: object, kinds: Mapping[str, type[Descriptor]] = KINDS) -> Descriptor:
    if not isinstance(fields, Mapping):
        raise InvalidArguments(f"a descriptor is an object with a kind, got {brief(fields)}")
    kind = fields.get("kind")
    if not isinstance(kind, str) or kind not in kinds:
        raise InvalidArguments(f"kind: needs one of {', '.join(kinds)}; got {brief(kind)}")
    return kinds[kind](**fields)
