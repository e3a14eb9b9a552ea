"""The operators on lists of tensors, which optimizers and gradient clipping use. Each call is one node of the tape."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tensorwire_engine.core.errors import InvalidArguments, Unimplemented

from .._rules import ELEMENT_RULES
from .arguments import Call, Operand, by_position, call_by_schema, is_written
from .kernels import Application, Memo, Ruled, result_layouts, results_on_meta
from .memory import Layout, layout_of, storage_of
from .operators import holds_any_number, operator_for
from .tape import RECORDER

_MOST_KERNELS = 64
_FED_KEYWORDS = ("alpha", "lr", "beta1", "beta2", "eps", "weight_decay", "momentum", "dampening")
_TAKE_FIXED_NUMBERS = ("_foreach_norm", "_foreach_pow")


class ListOperator:
    """The device's kernel for a `_foreach` or `_fused` overload, from a rule for one element of its lists."""

    def __init__(self, overload: Any, rule: Callable[..., Any]) -> None:
        self._overload, self._schema, self._rule = overload, overload._schema, rule
        self._frees = None if overload._opname.rstrip("_") in _TAKE_FIXED_NUMBERS else _FED_KEYWORDS
        self._is_foreach = overload._opname.startswith("_foreach")
        self._kernels: Memo[Ruled | None] = Memo(_MOST_KERNELS)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = Call(*(_for_adams_rule(args, kwargs) if "beta1" in kwargs else (args, kwargs)), self._frees)
        if (kernel := self._kernels.get(call.key, self)) is self:
            kernel = self._kernels.keep(call.key, self._kernel(call))
        is_on_cpu = call.has_cpu_tensor or (call.has_cpu_scalar and any(own.is_cpu for own in args[0]))
        if not isinstance(kernel, Ruled) or is_on_cpu or _writes_shared_storage(kernel, call.tensors):
            return self._one_by_one(args, kwargs)
        results = RECORDER.run(kernel, call.tensors, call.numbers)
        if self._is_foreach and kernel.written:  # PyTorch leaves this to the kernel
            torch.autograd.graph.increment_version(args[0])
        return results if self._schema.returns else None

    def _kernel(self, call: Call) -> Ruled | None:
        template, operands = call.template(self._schema, self._frees), list(map(layout_of, call.tensors))
        lengths = {len(own) for own in template if type(own) is list and own}
        if len(lengths) != 1 or not all(map(holds_any_number, call.args[0])):
            return None
        written = [place for place, own in enumerate(self._schema.arguments) if is_written(own)]
        if written and not all(own.is_floating_point() for own in call.args[0]):  # they might not hold the results
            return None
        if not self._is_foreach and call.kwargs.get("grad_scale") is None:
            del written[1]  # a fused optimizer writes its gradients only to unscale them
        applications, known = [], dict[object, list[Layout]]()
        for index in range(lengths.pop()):
            lists = [own[index : index + 1] if type(own) is list else own for own in template]
            arguments: list[Any] = [next(iter(own), None) if type(own) is list else own for own in lists]
            key = tuple(operands[own.position] for own in arguments if type(own) is Operand)
            try:
                if key not in known and self._is_foreach:  # a fused optimizer has no results, and no shape function
                    known[key] = result_layouts(results_on_meta(self._overload, lists, operands, call.numbers))
            except Exception:
                return None
            targets = [arguments[place].position for place in written if arguments[place] is not None]
            applications.append(Application(self._overload, self._rule, arguments, known.get(key, []), targets))
        try:
            kernel = Ruled(str(self._overload), applications, operands, call.numbers)
        except (Unimplemented, InvalidArguments):
            return None
        kernel.feeds_numbers = True
        return kernel

    def _one_by_one(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._is_foreach:
            return self._overload._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if len(args[0]) < 2:
            return operator_for(self._overload)(*args, **kwargs)
        values = by_position(self._schema, args, kwargs)
        for index in range(len(args[0])):
            call_by_schema(self, self._schema, [own[index : index + 1] if type(own) is list else own for own in values])
        return None


def _for_adams_rule(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    """Step counts that are on the CPU become numbers, and each β becomes 1 − β."""
    *lists, steps = args
    steps = [float(own) for own in steps] if steps[0].is_cpu else steps
    return [*lists, steps], kwargs | {name: 1 - kwargs[name] for name in ("beta1", "beta2")}


def _writes_shared_storage(kernel: Ruled, tensors: Sequence[torch.Tensor]) -> bool:
    """Then one element of the lists would have to see what another has written."""
    if not kernel.written or kernel.size == 1:
        return False
    if len(set(map(storage_of, tensors))) == len(tensors):
        return False
    storages = list(map(id, map(storage_of, tensors)))
    uses, own_uses = Counter(storages), kernel.reads_by_application()
    return any(
        uses[storages[target]] > sum(storages[place] == storages[target] for place in places)
        for targets, places in own_uses
        for target in targets
    )


def list_operators() -> dict[Any, ListOperator]:
    """Those overloads that give one tensor for each element, or write in place."""
    operators = {}
    for name, rule in ELEMENT_RULES.items():
        for packet in filter(None, (getattr(torch.ops.aten, own, None) for own in (name, f"{name}_"))):
            for overload in (getattr(packet, own) for own in packet.overloads()):
                arguments = overload._schema.arguments
                has_packed_numbers = any(own.name == "scalars" and str(own.type) == "Tensor" for own in arguments)
                is_plain = str(arguments[0].type) == "List[Tensor]" and len(overload._schema.returns) < 2
                if is_plain and not (has_packed_numbers or any(own.is_out for own in arguments)):
                    operators[overload] = ListOperator(overload, rule)
    return operators
