"""The samples of PyTorch's operator database, and variants of them with harder values."""

import math
import random
from typing import Any, NamedTuple

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils._pytree import tree_flatten, tree_unflatten

# The database reseeds around each random operator. Without that, a change in the generator's state shows a draw.
database.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)

OPERATORS = {operator.full_name: operator for operator in database.op_db}
MODES = {
    "f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16, "f64": torch.float64, "s64": torch.int64,
    "s32": torch.int32, "s16": torch.int16, "s8": torch.int8, "u8": torch.uint8, "bool": torch.bool,
    "grad": torch.float32, "errors": torch.float32, "mixed": torch.float32,
}  # fmt: skip

_FINITE = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -3.0, 2.5, 6.0, 0.017, -1e-4, 1e-20, 21.0, 89.0, -89.0, 1e4, -1e20]
_EXTREME = [*_FINITE, 3e38, math.inf, -math.inf, math.nan]
_WHOLE = [0, 1, -1, 2, -3, 9, 63, 100, -128, 255, 5000, 2**24 + 1, 2**31 - 1, -(2**31), 2**53 + 1, 2**63 - 1]
_LARGEST_SAMPLE = 100_000
_DIFFER_ON_CUDA = ("_softmax_backward_data", "histc", "ldexp", "nn.functional.max_pool1d")
"""PyTorch takes other dtypes for these on a CPU than on other devices."""


class Sample(NamedTuple):
    label: str
    leaves: list[Any]
    """The arguments, flattened."""
    structure: Any
    is_in_place: bool = False

    @property
    def tensors(self):
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def with_tensors(self, tensors, label=""):
        tensors = iter(tensors)
        leaves = [next(tensors) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        return self._replace(label=self.label + label, leaves=leaves)

    def call(self, operator):
        args, kwargs = tree_unflatten(self.leaves, self.structure)
        return (operator.inplace_variant if self.is_in_place else operator.op)(*args, **kwargs)

    def __str__(self):
        shown = [list(leaf.shape) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        shown = [f"T{own}" if isinstance(own, list) else own for own in shown]
        return f"#{self.label} {tree_unflatten(shown, self.structure)}".replace("'", "").replace("torch.", "")[:200]


def is_elementwise(operator):
    return isinstance(operator, UnaryUfuncInfo | BinaryUfuncInfo)


def applies(operator, mode):
    if mode == "errors":
        return operator.error_inputs_func is not None
    if operator.name.endswith("linear_cross_entropy") and mode in ("bf16", "f16", "mixed"):
        return False  # only on a CPU does it sum in f32
    if mode == "mixed" and operator.name in _DIFFER_ON_CUDA:
        return False
    return operator.supports_dtype(MODES[mode], "cpu") and (mode != "grad" or operator.supports_autograd)


def samples_of(operator, mode, most, seed):
    """At most `most` of the database's samples, and then the variants."""
    torch.manual_seed(seed)
    chance, dtype = random.Random(seed), MODES[mode]
    if mode == "errors":
        given = [error.sample_input for error in operator.error_inputs("cpu") if "out" not in error.sample_input.kwargs]
    else:
        given = operator.sample_inputs("cpu", dtype, set_seed=False)
    samples = [
        Sample(str(place), *tree_flatten(((own.input, *own.args), own.kwargs))) for place, own in enumerate(given)
    ]
    samples = [own for own in samples if all(map(_is_plain, own.tensors))]
    chosen = chance.sample(samples, min(most, len(samples)))
    if mode in ("errors", "bool"):
        return chosen
    filled = [own for own in chosen if own.tensors and own.tensors[0].numel() > 1]
    if mode == "mixed":
        mixed = [own for sample in filled[:2] for own in _in_other_dtypes(operator, sample)]
        in_place = (*mixed, *chosen[:16]) if operator.inplace_variant else ()
        return mixed + [own._replace(label=f"{own.label}-in-place", is_in_place=True) for own in in_place]
    if "polynomial" in operator.name or operator.name == "lcm":  # PyTorch's own kernels hang or trap on the extremes
        return chosen
    if is_elementwise(operator):
        return chosen + (_every_pair(operator, filled[0], dtype, mode) if filled else [])
    if operator.name in ("bucketize", "searchsorted", "bincount"):  # the variants would be unsorted, or take 16 GB
        return chosen
    for sample in filled[: max(most // 4, 1)]:
        if dtype.is_floating_point:
            chosen.append(_changed(sample, dtype, "-ties", lambda x: (x / 4).round()))
            if mode != "grad":
                chosen.append(_changed(sample, dtype, "-special", lambda x: _sprinkled(x, chance)))
        elif sum(own.dtype is dtype for own in sample.tensors) == 1 or dtype is not torch.int64:  # else some index
            chosen.append(_changed(sample, dtype, "-large", lambda x: x * (torch.iinfo(dtype).max // 11)))
    return chosen


def _is_plain(tensor):
    return tensor.layout is torch.strided and tensor.device.type == "cpu" and tensor.numel() <= _LARGEST_SAMPLE


def _changed(sample, dtype, label, change):
    return sample.with_tensors([change(own) if own.dtype is dtype else own for own in sample.tensors], label)


def _in_other_dtypes(operator, sample):
    """With each floating tensor in turn, and then all of them, in another dtype. PyTorch refuses most of these."""
    places = [place for place, own in enumerate(sample.tensors) if own.is_floating_point()]
    dtypes = [torch.float64, torch.int64, torch.bool]
    dtypes += [torch.bfloat16] * operator.supports_dtype(torch.bfloat16, "cpu")  # else the server has more than the CPU
    for changed in dict.fromkeys([*((own,) for own in places[:3]), tuple(places)]):
        for dtype in dtypes:
            tensors = [own.to(dtype) if place in changed else own for place, own in enumerate(sample.tensors)]
            yield sample.with_tensors(tensors, f"-{dtype}{list(changed)}")


def _sprinkled(tensor, chance):
    """With one element that is infinite or NaN."""
    tensor = tensor.clone(memory_format=torch.contiguous_format)
    if tensor.numel() > 1:
        tensor.view(-1)[chance.randrange(tensor.numel())] = chance.choice([math.inf, -math.inf, math.nan])
    return tensor


def _every_pair(operator, sample, dtype, mode):
    """Hard values for a unary operator. For a binary one, each pair of them, and each with a few Python numbers."""
    if dtype.is_floating_point:
        values = torch.tensor(_FINITE[:-2] if mode == "grad" else _EXTREME, dtype=torch.float64).to(dtype)
    else:
        values = torch.tensor(_WHOLE).to(dtype)
    if isinstance(operator, UnaryUfuncInfo):
        return [sample.with_tensors([values, *sample.tensors[1:]], "-extreme")]
    rest = sample.leaves[2:]
    pairs = {
        "pairs": torch.cartesian_prod(values, values),
        "nonzero": torch.cartesian_prod(values, values[values != 0]),
    }
    if operator.full_name == "div.trunc_rounding" and dtype in (torch.int32, torch.int64):  # PyTorch traps on min / -1
        pairs = {label: own[(own[:, 0] != torch.iinfo(dtype).min) | (own[:, 1] != -1)] for label, own in pairs.items()}
    operands = {label: [column.clone() for column in own.unbind(1)] for label, own in pairs.items()}
    if dtype.is_floating_point:
        del operands["nonzero"]
    if operator.supports_rhs_python_scalar:
        operands |= {f"with {number}": [values, number] for number in (0, 3, -2, 0.5, 300)}
    return [Sample(label, [*own, *rest], sample.structure) for label, own in operands.items()]
