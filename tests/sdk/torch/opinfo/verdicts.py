"""Runs samples through `tensorwire.torch`, and compares the results with PyTorch's.

A sample is `right`; `refused`, with one of tensorwire's errors; `wrong`, which includes a result where PyTorch raises;
or `crashed`, with any other exception. On the device it may also be `local`: right, but computed by the client's CPU.
"""

import re
import traceback
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map_only

import tensorwire as tw
import tensorwire.torch as twt
from tensorwire.torch._device.on_client import WARNED

from .samples import OPERATORS, Sample, is_elementwise, samples_of

_TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2**-9, torch.bfloat16: 2**-6}
_IN_ONE_EXPORT = 32
_UNINITIALIZED = re.compile(r"(new_)?empty.*|resize_(as_)?")
_ORDER_OF_TIES_IS_OPEN = ("topk", "sort", "argsort", "msort", "kthvalue", "quantile", "nanquantile")
_STATISTICS_IN_F32 = re.compile(r"_?native_(batch|group|layer)_norm.*|_batch_norm_with_update")
"""As on CUDA. On the CPU, these norms give their statistics in a narrow input's dtype, and none in eval mode."""
_NAN_BY_ACCIDENT = re.compile(
    r"nn.functional.(gelu|silu|mish|hardswish|conv.d|(group|instance)_norm|scaled_dot.*|interpolate|upsample.*)"
    r"|(std|var)_mean|native_(group|layer)_norm|masked.prod|xlogy|special.xlog1py"
)
"""PyTorch's kernels for these meet 0 · ∞ or ∞ − ∞ where the result has a limit, such as silu(−∞) = 0, or an infinite
mean. tensorwire gives that limit, so where an input is not finite, PyTorch's NaN is not compared."""


class Verdict(NamedTuple):
    kind: str
    sample: str
    detail: str = ""


class _Case(NamedTuple):
    sample: Sample
    expected: Any
    """PyTorch's results, or the exception that it raised."""
    precise: Any
    """Its results in float64, if it has any."""
    is_random: bool


class _Batch(torch.nn.Module):
    """Several samples as one model, since most of the time goes into an export's fixed cost.

    The samples' tensors are buffers or, with `symbolic`, inputs, whose sizes the export treats as symbols.
    """

    def __init__(self, operator, samples, symbolic=False):
        super().__init__()
        self.operator = operator
        self.samples = [own.with_tensors([tensor.detach().clone() for tensor in own.tensors]) for own in samples]
        tensors = [tensor for own in self.samples for tensor in own.tensors]
        self.inputs = (torch.zeros(()), *tensors * symbolic)
        for place, tensor in enumerate(tensors * (not symbolic)):
            self.register_buffer(f"tensor{place}", tensor)

    def forward(self, _, *inputs):
        tensors = iter(inputs or self._buffers.values())
        return [self.results(own, [next(tensors) for _ in own.tensors], n) for n, own in enumerate(self.samples)]

    def results(self, sample, tensors, _):
        return tree_leaves(sample.with_tensors([own.clone() for own in tensors]).call(self.operator))


class _Loss(_Batch):
    """Subtracts a parameter of zeros from each floating tensor. One SGD step of size 1 turns it into the gradient."""

    def __init__(self, *args):
        super().__init__(*args)
        self.shifts = torch.nn.ModuleList(
            torch.nn.ParameterList(torch.zeros_like(own) for own in sample.tensors if own.is_floating_point())
            for sample in self.samples
        )

    def forward(self, *inputs):
        return sum(super().forward(*inputs))

    def results(self, sample, tensors, place):
        shifts = iter(self.shifts[place])
        shifted = [own - next(shifts) if own.is_floating_point() else own for own in tensors]
        results = tree_leaves(sample.with_tensors(shifted).call(self.operator))
        results = [own for own in results if isinstance(own, torch.Tensor) and own.is_floating_point()]
        return sum(
            (own * (torch.arange(own.numel()) * 5 % 7 - 2.5).view(own.shape).to(own.device)).sum() for own in results
        )


def check(session, name, mode, options):
    """The verdicts for one operator in one mode."""
    operator = OPERATORS[name]
    cases = [_case(operator, mode, sample) for sample in samples_of(operator, mode, options.samples, options.seed)]
    failing = [case for case in cases if isinstance(case.expected, Exception) and mode != "grad"]
    valid = [case for case in cases if not isinstance(case.expected, Exception)]
    batches = [valid[start : start + _IN_ONE_EXPORT] for start in range(0, len(valid), _IN_ONE_EXPORT)]
    verdicts = []
    for batch in batches + [[case] for case in failing]:
        if options.route == "device":
            verdicts += _verdicts_on_device(twt.device(session), operator, mode, batch)
        else:
            verdicts += _verdicts(session, operator, mode, batch, options.symbolic)
    return verdicts


def _case(operator, mode, sample):
    state = torch.get_rng_state()
    expected = _local(operator, mode, sample)
    wide = sample.with_tensors([own.double() if own.is_floating_point() else own for own in sample.tensors])
    if (operator.name, mode) == ("nn.functional.gaussian_nll_loss", "f16"):
        least = torch.tensor(1e-6).half().item()  # a variance of 0 is raised to 1e-6, which is 1.3% more in f16
        wide = wide.with_tensors([*wide.tensors[:2], *(own.where(own != 0, least) for own in wide.tensors[2:])])
    with sdpa_kernel(SDPBackend.MATH):  # the CPU's fused attention turns a NaN query into zeros
        precise = _local(operator, mode, wide)
    is_random = not torch.equal(state, torch.get_rng_state()) or bool(_UNINITIALIZED.fullmatch(operator.name))
    return _Case(sample, expected, precise, is_random)


def _local(operator, mode, sample):
    try:
        return _eager(operator, mode, sample, "cpu")
    except Exception as error:
        return error


def _eager(operator, mode, sample, device):
    leaves = [device if isinstance(own, str | torch.device) and str(own) == "cpu" else own for own in sample.leaves]
    model = (_Loss if mode == "grad" else _Batch)(operator, [sample._replace(leaves=leaves)]).to(device)
    if mode != "grad":
        return model(*model.inputs)[0]
    model(*model.inputs).backward()
    return [torch.zeros_like(own) if own.grad is None else -own.grad.to_dense() for own in model.parameters()]


def _verdicts_on_device(device, operator, mode, cases):
    """Records all the samples before it reads a result, so that they are one program."""
    recorded, fallbacks = [], []
    try:
        for case in cases:
            WARNED.clear()
            recorded.append(_eager(operator, mode, case.sample, device))
            fallbacks.append(" ".join(sorted(WARNED)))
        results = tree_map_only(torch.Tensor, torch.Tensor.cpu, recorded)
        torch.tensorwire.synchronize()
    except Exception as error:
        recorded.clear()
        with suppress(tw.TensorwireError):
            torch.tensorwire.synchronize()
        if len(cases) > 1:
            return [own for case in cases for own in _verdicts_on_device(device, operator, mode, [case])]
        failure = _failure(error)._replace(sample=str(cases[0].sample))
        both_raise = isinstance(cases[0].expected, Exception) and getattr(error, "code", None) != "internal_error"
        is_as_on_cuda = "to be on cpu" in str(error)
        return [failure._replace(kind="right" if both_raise else "refused" if is_as_on_cuda else failure.kind)]
    verdicts = [_compared(operator, mode, case, own) for case, own in zip(cases, results, strict=True)]
    pairs = zip(verdicts, fallbacks, strict=True)
    return [Verdict("local", own.sample, names) if names and own.kind == "right" else own for own, names in pairs]


def _remote(session, operator, mode, samples, symbolic):
    if mode != "grad":
        model = _Batch(operator, samples, symbolic)
        return twt.load(session, model, model.inputs, progress=False)(*model.inputs)
    model = _Loss(operator, samples, symbolic)
    trainer = twt.Trainer(session, model, None, torch.optim.SGD(model.parameters(), 1), model.inputs, progress=False)
    trainer.step(*model.inputs)
    state = trainer.state_dict()
    return [[state[f"shifts.{place}.{n}"] for n in range(len(own))] for place, own in enumerate(model.shifts)]


def _verdicts(session, operator, mode, cases, symbolic):
    try:
        results = _remote(session, operator, mode, [case.sample for case in cases], symbolic)
    except Exception as error:
        failure = _failure(error)
    else:
        return [_compared(operator, mode, case, own) for case, own in zip(cases, results, strict=True)]
    if len(cases) == 1:
        both_raise = failure.kind == "refused" and isinstance(cases[0].expected, Exception)
        return [failure._replace(kind="right" if both_raise else failure.kind, sample=str(cases[0].sample))]

    # If the batch is refused for the same reason as its first sample and its last, the rest count as refused too.
    def again(part):
        return _verdicts(session, operator, mode, part, symbolic) if part else []

    ends, rest = again(cases[:1]) + again(cases[-1:]), cases[1:-1]
    if all((own.kind, own.detail) == ("refused", failure.detail) for own in ends):
        return ends + [failure._replace(sample=str(case.sample)) for case in rest]
    return ends + again(rest[: len(rest) // 2]) + again(rest[len(rest) // 2 :])


def _failure(error):
    if isinstance(error, tw.TensorwireError) and error.code != "internal_error":
        return Verdict("refused", "", re.sub(r" \(\d+ times\)| \(/.*|on inputs of .*?\]: ", "", str(error))[:200])
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return Verdict("crashed", "", f"{error!r:.200} at {frame.filename.rpartition('/')[2]}:{frame.lineno}")


def _compared(operator, mode, case, results):
    label = str(case.sample)
    floats = {own.dtype for own in case.sample.tensors if own.is_floating_point()}
    if mode == "mixed" and floats == {torch.float32, torch.bfloat16} and isinstance(case.expected, Exception):
        # The device takes these mixtures on purpose. Its result must be that of PyTorch in float64.
        case = case._replace(expected=case.precise)
        results = [own.double() if own.is_floating_point() else own for own in results]
    if isinstance(case.expected, Exception):
        return Verdict("wrong", label, f"gives a result, but PyTorch raises {case.expected!r:.160}")
    if len(results) != len(case.expected):
        return Verdict("wrong", label, f"{len(results)} results, not {len(case.expected)}")
    precise = case.expected if isinstance(case.precise, Exception) else case.precise
    for place, (ours, theirs, exact) in enumerate(zip(results, case.expected, precise, strict=True)):
        shows_order = operator.name in _ORDER_OF_TIES_IS_OPEN and (
            mode == "grad" or place or operator.name == "argsort"
        )
        if place and _STATISTICS_IN_F32.fullmatch(operator.name):
            ours = ours.to(theirs.dtype) if theirs.numel() else theirs
        only_shape = case.is_random or (shows_order and _has_ties(case.sample))
        if difference := _difference(operator, mode, case.sample, ours, theirs, exact, only_shape):
            return Verdict("wrong", label, f"result {place}: {difference}")
    return Verdict("right", label)


def _largest(tensor):
    return float(tensor.nan_to_num(0, 0, 0).abs().max())


def _has_ties(sample):
    return sample.tensors[0].unique().numel() < sample.tensors[0].numel()


def _difference(operator, mode, sample, ours, theirs, exact, only_shape):
    """An element is right if it is close to PyTorch's result, or to PyTorch's result in float64."""
    if not isinstance(theirs, torch.Tensor):
        return "" if isinstance(ours, type(theirs)) and ours == theirs else f"{ours!r:.60}, not {theirs!r:.60}"
    if not isinstance(ours, torch.Tensor) or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return f"{getattr(ours, 'dtype', ours)} {getattr(ours, 'shape', '')}, not {theirs.dtype} {theirs.shape}"
    if only_shape or not theirs.numel():
        return ""
    if theirs.is_complex():
        parts = (torch.view_as_real(own.resolve_conj()) if own.is_complex() else own for own in (ours, theirs, exact))
        ours, theirs, exact = parts
    references = [theirs, exact.to(theirs.dtype)] if exact.shape == theirs.shape else [theirs]
    if theirs.is_floating_point():
        has_bf16 = mode == "mixed" and any(own.dtype is torch.bfloat16 for own in sample.tensors)
        tolerance = _TOLERANCES[torch.bfloat16 if has_bf16 else theirs.dtype]
        margin = tolerance * (1 if mode == "grad" else 0.01)
        if not is_elementwise(operator) or (mode == "grad" and sample.label.isdigit()):
            # Sums cancel, so the error is relative to the largest element, or a few times PyTorch's own.
            margin += tolerance * _largest(theirs) + 4 * _largest(references[-1].double() - theirs.double())
        close = [ours.double().isclose(own.double(), tolerance, margin, True) for own in references]
        if _NAN_BY_ACCIDENT.fullmatch(operator.name) and not all(own.isfinite().all() for own in sample.tensors):
            close.append(theirs.isnan())
        if "batch_norm" in operator.name and any(own.isinf().any() for own in sample.tensors[1:]):
            close.append(theirs.isnan() & ours.isinf())  # PyTorch's x · scale − mean · scale is ∞ − ∞
    else:
        close = [ours == own for own in references]
    places = (~torch.stack(close).any(0)).flatten().nonzero().flatten().tolist()

    def shown(place):
        inputs = [own.flatten()[place].item() for own in sample.tensors if own.shape == theirs.shape]
        at = ",".join(f"{own:.6g}" for own in inputs) if is_elementwise(operator) else place
        return f"at {at}: {ours.flatten()[place].item():.9g} not {theirs.flatten()[place].item():.9g}"

    examples = "; ".join(map(shown, places[:: max(len(places) // 4, 1)][:5]))
    return f"{len(places)} of {theirs.numel()} differ, {examples}" if places else ""
