"""Makes the device known to PyTorch, as its one out-of-tree accelerator."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import repeat
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils import backend_registration

from tensorwire_engine.core.errors import InvalidArguments, Unimplemented

from .._rules import LAYER_RULES, overload_of
from . import compiling, copies, layers, module, transfers
from .autocast import OF_TORCHVISION, Autocast, in_f32, policy_of
from .composites import COMPOSITES, Composite
from .decompositions import BY_VALUES, OWN
from .distributed import register_backend
from .layers import Layer
from .libraries import patch_libraries
from .lists import ListOperator, list_operators
from .memory import CPU_KERNELS, NAME, set_device
from .operators import Operator, functional_of, operator_for, rule_for
from .patches import patch_pytorch
from .tape import RECORDER

_BACKEND, _AUTOGRAD, _AUTOCAST = "PrivateUse1", "AutogradPrivateUse1", "AutocastPrivateUse1"
_VIEW_TAGS = {torch.Tag.view_copy, torch.Tag.inplace_view}
_LEFT_TO_PYTORCH = ("copy", "copy_", "_unsafe_view", "_assert_scalar")
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key


class _Guard(torch._C._acc.DeviceGuard):
    """Autograd asks for its type several times for each gradient, so the answer takes no frame of Python."""

    type_: Any = staticmethod(repeat(torch._C._autograd.DeviceType.PrivateUse1).__next__)


@cache
def register() -> object:
    """PyTorch drops a library's kernels with the library, so the cache keeps the result."""
    if (taken := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise InvalidArguments(f"PyTorch has room for one device of another package, and {taken} has taken it")
    backend_registration._setup_privateuseone_for_python_backend(NAME, module, device_guard=_Guard())
    set_device(torch.device(NAME, 0))
    module.manual_seed(torch.initial_seed())  # `torch.manual_seed` skips a device that is not registered yet

    library_of: Callable[[str], Any] = cache(partial(torch.library.Library, kind="IMPL"))
    for overload, kernel, key in _kernels():
        library_of(overload.namespace).impl(overload, kernel, key)
    for name in OF_TORCHVISION:  # by name, since it may be imported later or never
        library_of("torchvision").impl(name, partial(in_f32, name), _AUTOCAST)
    library_of("_").fallback(_any_operator, _BACKEND)
    for key in (f"Sparse{_BACKEND}", f"SparseCsr{_BACKEND}"):
        library_of("_").fallback(_refuse_sparse, key)
    library_of("_").fallback(torch.library.fallthrough_kernel, _AUTOCAST)
    torch.serialization.register_package(19, lambda storage: None, _restored)
    patch_pytorch()
    patch_libraries()
    register_backend()
    register_optimizer_step_post_hook(_note_step)
    _register_with_dynamo()
    return library_of


def _kernels() -> Iterator[tuple[Any, Callable[..., Any], str]]:
    special: dict[Any, Callable[..., Any]] = {**transfers.KERNELS, **copies.KERNELS, **list_operators()}
    for overload in map(overload_of, transfers.METADATA_ONLY.split()):
        special[overload] = partial(overload._handle.redispatch_boxed, CPU_KERNELS)
    whole = {overload: Layer(overload, rule) for overload, rule in LAYER_RULES.items()}
    yield torch.ops.aten._has_compatible_shallow_copy_type.default, transfers.can_assign_data, _AUTOGRAD
    for overload, layer in whole.items():
        special[overload] = layer
        yield overload, layer, _AUTOGRAD
    for overload, function in COMPOSITES.items():
        special[overload] = Composite(overload, function, operator_for(overload))
        yield (
            overload,
            Composite(overload, function, partial(overload._op_dk, torch._C.DispatchKey.Autograd)),
            _AUTOGRAD,
        )
    for overload, kernel in special.items():
        yield overload, kernel, _BACKEND
    for overload in aten_overloads():
        if policy_of(overload):
            yield overload, Autocast(overload, whole.get(overload)), _AUTOCAST
        if overload not in special and _replaces_composite(overload):
            yield overload, operator_for(overload), _BACKEND
    # A `DataLoader` pins its batches for the accelerator. An upload copies them anyway.
    yield torch.ops.aten._pin_memory.default, lambda tensor, device=None: tensor.clone(), "CPU"


def aten_overloads() -> Iterator[Any]:
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            with suppress(AttributeError):  # a few have no name in Python
                yield overload_of(name.removeprefix("aten::"))


def _replaces_composite(overload: Any) -> bool:
    """Whether the device's kernel is better than PyTorch's generic one, which allocates and then writes in place."""
    is_view = overload.is_view or not _VIEW_TAGS.isdisjoint(overload.tags)
    is_factory = any(own.name == "device" for own in overload._schema.arguments)
    if (
        is_view
        or is_factory
        or _has_kernel(overload.name(), "CompositeImplicitAutograd")
        or overload._opname in _LEFT_TO_PYTORCH
    ):
        return False
    if _has_kernel(overload.name(), "CompositeExplicitAutogradNonFunctional"):
        return True
    functional = functional_of(overload) if overload._opname.endswith("_") else overload
    return bool(rule_for(functional)) or functional in OWN or functional in BY_VALUES


def _any_operator(overload: Any, *args: Any, **kwargs: Any) -> Any:
    return operator_for(overload)(*args, **kwargs)


def _refuse_sparse(overload: Any, *_: Any, **__: Any) -> None:
    remedy = "use dense ones, and embeddings with sparse=False"
    raise Unimplemented(f"{overload} needs a sparse tensor, and the device has none: {remedy}")


def _restored(storage: Any, location: str) -> Any:
    return transfers.storage_from_cpu(storage) if location.partition(":")[0] == NAME else None


def _note_step(*_: object) -> None:
    RECORDER.tape.has_stepped = RECORDER.tape.has_backward


def _register_with_dynamo() -> None:
    """Adds the back end. Between two graphs, Dynamo must not compile the kernels' own Python."""
    from torch._C._dynamo import eval_frame

    skip = eval_frame._FrameAction.SKIP
    torch._dynamo.register_backend(compiling.backend, NAME)
    kernels: list[Any] = [Operator.__call__, ListOperator.__call__, Layer.__call__, Autocast.__call__, _any_operator]
    kernels += [*transfers.KERNELS.values(), *copies.KERNELS.values(), Composite.__call__, _note_step]
    for kernel in (*kernels, layers._Recorded.backward, compiling._Recorded.backward):
        eval_frame.set_code_exec_strategy(kernel.__code__, eval_frame._FrameExecStrategy(skip, skip))
