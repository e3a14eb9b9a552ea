"""What the device does with an ATen operator: it records a rule, or else decomposes it, or else runs it on the CPU."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map

from tensorwire_engine.core.errors import InvalidArguments, Unimplemented

from .._rules import DEVICE_RULES, RULES
from .arguments import Call, by_position, is_written
from .decompositions import decomposition_of, needs_values
from .dtype_checks import ask_kernel, overflows
from .graph import Kernel
from .kernels import Application, Memo, Ruled, results_on_meta
from .memory import NAME, Layout, empty, layout, layout_of, storage_of
from .on_client import run_on_client
from .randomness import GENERATOR
from .tape import RECORDER

aten = torch.ops.aten

_MOST_PLANS = 2**12
_FILLS = ("fill", "masked_fill")
_TAKE_FED_NUMBERS = {
    "add", "sub", "rsub", "mul", "div", "addcmul", "addcdiv", "lerp", "eq", "ne", "lt", "le", "gt", "ge", *_FILLS,
}  # fmt: skip
"""A new value of these operators' numbers builds no new program."""
_FED_KEYWORDS = ("alpha", "value")
_TAKE_CPU_INDICES = frozenset({"index", "_unsafe_index", "index_put", "_index_put_impl", "_ctc_loss"})
_FILL_ANY_LAYOUT = frozenset({"fill", "zero"})
_HOLD_ANY_NUMBER = (torch.float32, torch.float64, torch.int64)
_RENAMED = {aten.bernoulli_.float: aten.bernoulli.p}


UPLOADS_OPERANDS = ContextVar("UPLOADS_OPERANDS", default=False)
"""Whether an operator takes CPU tensors beside those of the device, which PyTorch would refuse."""


class _Plan(NamedTuple):
    """What to do for the calls that have one key. With no kernel, the operator is decomposed."""

    kernel: Kernel | None = None
    results: Sequence[Layout | None] | None = None
    """As PyTorch gives them, if it can tell without the values."""
    is_for_client: bool = False
    """PyTorch refuses the arguments, and its own kernel is to say why; or else the server cannot hold them."""


class _Decomposing(threading.local):
    def __init__(self) -> None:
        self.operators: set[Any] = set()


_DECOMPOSING = _Decomposing()


class Operator:
    """The device's kernel for one overload."""

    def __init__(self, overload: Any) -> None:
        self.overload, self._schema = overload, overload._schema
        self._functional = functional_of(overload)
        self._outs = [own.name for own in self._schema.arguments if own.is_out]
        self._is_in_place = self._functional is not overload and not self._outs
        self.rule = None if self._outs else rule_for(self._functional)
        self._name = self._functional._opname if overload.namespace == "aten" else ""
        self._takes_fed_numbers = self.rule is not None and self._name in _TAKE_FED_NUMBERS
        self._gives_list = [str(own.type) for own in self._schema.returns] == ["List[Tensor]"]
        self._plans: Memo[_Plan] = Memo(_MOST_PLANS)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.on_server(args, kwargs)
        return run_on_client(self.overload, args, kwargs) if result is NotImplemented else result

    def on_server(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """`NotImplemented` if the server cannot compute the operator, or PyTorch refuses the arguments."""
        if self._outs:
            return self._into_outs(args, kwargs)
        if kwargs.get("generator") is not None:
            return NotImplemented
        frees = _FED_KEYWORDS if self._takes_fed_numbers and self._can_feed(args) else None
        call = Call(args, kwargs, frees)
        key = call.key, torch.get_default_dtype()
        kernel, layouts, is_for_client = self._plans.get(key) or self._planned(key, call, frees)
        if kernel is None or layouts is None:
            return NotImplemented if is_for_client else self._decomposed(args, kwargs, layouts)
        if call.has_cpu_tensor or (self._is_in_place and args[0].is_cpu):
            self._check_devices(args)
        numbers = call.numbers + GENERATOR.next_seeds(kernel.seed_count) if kernel.seed_count else call.numbers
        results = RECORDER.run(kernel, call.tensors, numbers)
        if len(layouts) == 1 and not self._gives_list:
            return args[0] if self._is_in_place else results[0]
        remaining = iter(results)
        returned = [own and next(remaining) for own in layouts]
        return returned if self._gives_list else tuple(returned) or None

    def _can_feed(self, args: Sequence[Any]) -> bool:
        """A fed real number is an f32, which would lose digits on its way into an integer tensor.

        PyTorch also refuses a fill value that overflows, and only a number that is not fed is checked.
        """
        if self._name in _FILLS:
            is_fraction = type(args[-1]) is float and not args[0].is_floating_point()
            return holds_any_number(args[0]) and not (is_fraction or overflows(args[-1], args[0].dtype))
        return holds_any_number(args[0])

    def _planned(self, key: object, call: Call, frees: Collection[str] | None) -> _Plan:
        """A refusal is not remembered where it may be due to a number that the key leaves out."""
        arguments, operands = call.template(self._schema, frees), list(map(layout_of, call.tensors))
        if not all(own.fits_server for own in operands):
            return _Plan(is_for_client=True)
        if self._is_in_place and operands[0].repeats and self._name not in _FILL_ANY_LAYOUT:
            rule = "more than one element of the written-to tensor refers to a single memory location"
            raise RuntimeError(f"unsupported operation: {rule}. Please clone() the tensor before {self.overload}")
        answer = ask_kernel(self.overload, by_position(self._schema, call.args, call.kwargs))
        if answer.is_refused:
            return _Plan(is_for_client=True)
        try:
            results = results_on_meta(self.overload, arguments, operands, call.numbers)
        except Exception as error:
            return _Plan(is_for_client=not (isinstance(error, NotImplementedError) or needs_values(self._functional)))
        leaves = [] if results is None else tree_leaves(results)
        if not all(isinstance(own, torch.Tensor | None) for own in leaves):
            return _Plan()
        layouts = [None if own is None else layout_of(own).dense for own in leaves]
        if answer.dtype and layouts and (first := layouts[0]):
            layouts[0] = layout(first.shape, first.strides, answer.dtype)
        if not all(own.fits_server for own in layouts if own):
            return _Plan(is_for_client=True)
        try:
            plan = _Plan(self._kernel(arguments, operands, list(filter(None, layouts)), call.numbers), layouts)
        except Unimplemented:
            plan = _Plan(None, layouts)
        except InvalidArguments:  # a decomposition might accept what PyTorch's kernel refuses
            plan = _Plan(None, layouts, is_for_client=not needs_values(self._functional))
        return self._plans.keep(key, plan) if plan.kernel or not call.numbers else plan

    def _kernel(
        self, arguments: list[Any], operands: list[Layout], results: list[Layout], numbers: list[Any]
    ) -> Kernel | None:
        if self.rule is None:
            return None
        application = Application(self._functional, self.rule, arguments, results)
        if self._is_in_place:
            application = application._replace(results=(), written=(0,))
        return Ruled(str(self.overload), [application], operands, numbers)

    def _decomposed(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], layouts: Sequence[Layout | None] | None
    ) -> Any:
        decomposition, active = decomposition_of(self._functional), _DECOMPOSING.operators
        if decomposition is None or self._functional in active:  # some decompositions end in their own operator
            return NotImplemented
        active.add(self._functional)
        try:
            with torch._C._AutoDispatchBelowAutograd(), torch._C._DisableAutocast():
                results = decomposition(*args, **kwargs)
                if results is NotImplemented:
                    return results
                if self._is_in_place:
                    return args[0].copy_(results)
                return _as_own_tensors(results, layouts, tree_leaves((args, kwargs)))
        finally:
            active.discard(self._functional)

    def _into_outs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        outs = [kwargs[name] for name in self._outs]
        if self._functional is self.overload or not all(isinstance(own, torch.Tensor) for own in outs):
            return NotImplemented
        rest = {name: value for name, value in kwargs.items() if name not in self._outs}
        if "dtype" in (own.name for own in self._functional._schema.arguments) and rest.get("dtype") is None:
            rest["dtype"] = outs[0].dtype
        results = operator_for(self._functional).on_server(args, rest)
        if results is NotImplemented:
            return results
        pairs = list(zip(outs, tree_leaves(results), strict=True))
        if not all(torch.can_cast(result.dtype, out.dtype) and not out.is_cpu for out, result in pairs):
            return NotImplemented
        for out, result in pairs:
            if out.shape != result.shape and any(out is own for own in args):
                shapes = f"{list(out.shape)} doesn't match the broadcast shape {list(result.shape)}"
                raise RuntimeError(f"output with shape {shapes}, in {self.overload}")
            out.resize_(result.shape).copy_(result)
        return outs[0] if len(outs) == 1 else tuple(outs)

    def _check_devices(self, args: Sequence[Any]) -> None:
        if self._is_in_place and args[0].is_cpu:
            may_mix = False
        else:
            may_mix = UPLOADS_OPERANDS.get() or (self._name in _TAKE_CPU_INDICES and not args[0].is_cpu)
        if not may_mix:
            found = f"found at least two devices, {NAME}:0 and cpu, in {self.overload}"
            raise RuntimeError(f"Expected all tensors to be on the same device, but {found}")


operator_for = cache(Operator)


def rule_for(overload: Any) -> Callable[..., Any] | None:
    return DEVICE_RULES.get(overload) or RULES.get(overload)


def holds_any_number(first: Any) -> bool:
    """Whether a number beside this operand can come from a tensor, with no overflow to report and the same rounding."""
    if not isinstance(first, torch.Tensor):
        return False
    return first.dtype in _HOLD_ANY_NUMBER or (first.is_floating_point() and first.ndim > 0)


@cache
def functional_of(overload: Any) -> Any:
    """The overload that returns what this one writes into `self` or into `out`. Itself if there is none."""
    arguments, name = overload._schema.arguments, overload._opname
    written = [place for place, own in enumerate(arguments) if is_written(own) and not own.is_out]
    has_outs = any(own.is_out for own in arguments)
    is_in_place = written == [0] and name.endswith("_") and str(arguments[0].type) == "Tensor"
    if overload in _RENAMED or not (is_in_place or (has_outs and not written)):
        return _RENAMED.get(overload, overload)
    base = name.replace("__i", "__", 1) if name.endswith("__") else name.removesuffix("_")
    namespace = getattr(torch.ops, overload.namespace)
    for packet in filter(None, (getattr(namespace, own, None) for own in (f"{base}_functional", base))):
        for other in (getattr(packet, own) for own in packet.overloads()):
            if not other._schema.is_mutable and _inputs(other) == _inputs(overload):
                return other
    return overload


def _inputs(overload: Any) -> list[tuple[str, str]]:
    return [(own.name, str(own.type)) for own in overload._schema.arguments if not own.is_out]


def _as_own_tensors(results: Any, layouts: Sequence[Layout | None] | None, inputs: list[Any]) -> Any:
    """A decomposition may give views, even of its inputs. The operator gives new tensors with PyTorch's strides."""
    taken = {id(storage_of(own)) for own in inputs if isinstance(own, torch.Tensor)}
    tensors = [own for own in tree_leaves(results) if isinstance(own, torch.Tensor)]
    known = list(filter(None, layouts or ()))
    expected = iter(known if len(known) == len(tensors) else ())

    def own_tensor(result: Any) -> Any:
        if not isinstance(result, torch.Tensor):
            return result
        seen = layout_of(result)
        wanted = next(expected, seen)
        wanted = wanted if wanted.shape == seen.shape and wanted.is_dense else seen.dense
        if wanted is not seen or id(storage_of(result)) in taken or storage_of(result).nbytes() > seen.span_bytes:
            result = empty(wanted).copy_(result)
        taken.add(id(storage_of(result)))
        return result

    return tree_map(own_tensor, results)
