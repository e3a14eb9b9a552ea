"""Runs the ops that a contract gives as its gradient."""

from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.primitives.gradient import differentiate
from tensorwire_engine.programs.binding import resolve_json
from tests.engine.harness import Laid, run


def gradients(engine, descriptor, inputs, upstream, wanted):
    """Returns the forward outputs, and the gradients of the inputs `wanted`. `upstream` has `diff_dst` and its kin."""
    descriptor = descriptor | {"prop": "forward_training"}
    inputs = {name: given if isinstance(given, Laid) else Laid(given) for name, given in inputs.items()}
    forward = resolve_json(descriptor, {name: MemoryDesc(**laid.spec) for name, laid in inputs.items()})
    outputs = run(engine, descriptor, **inputs)
    values = {name: laid.values for name, laid in inputs.items()} | outputs | upstream
    gradient = differentiate(forward, wanted)
    for operation, args in gradient.ops:
        read = {name: desc for name, (desc, role) in operation.arguments.items() if role != "output"}
        laid = {
            name: Laid(values[args[name]], desc.format or desc.to_json().get("strides")) for name, desc in read.items()
        }
        values |= {args[name]: array for name, array in run(engine, operation.descriptor.to_json(), **laid).items()}
    return outputs, {name: values[value.name] for name, value in gradient.results.items()}
