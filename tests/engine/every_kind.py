"""Random descriptors of any kind, drawn from its contract alone, and their comparison between two engines."""

from typing import Literal, get_args, get_origin

import numpy as np

from tensorwire_engine.core.errors import InvalidArguments
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.primitives import KINDS, Descriptor
from tensorwire_engine.programs.binding import resolve_json

from .draws import FLOATS
from .harness import NUMPY, Laid, run

# Two results that are right may each be one rounding from the truth, beside the error of sums and functions.
ROUNDING = {"bf16": 2**-7, "f16": 2**-10, "f32": 0, "f64": 0}
ARITHMETIC = {"bf16": 4e-5, "f16": 4e-5, "f32": 4e-5, "f64": 1e-13}


def seeds(kind):
    """The kind's example and its widest descriptors, whole."""
    contract = KINDS[kind]
    inputs = contract._example["inputs"]
    bound = {name: MemoryDesc(np.shape(own["data"]), own.get("dtype", "f32")) for name, own in inputs.items()}
    example = {"kind": kind, **contract._example["fields"]}
    for fields, bindings in [(example, bound), *((fields, None) for fields in contract._widest)]:
        yield resolve_json(fields | {"prop": "forward_training"}, bindings).descriptor.to_json()


def choices(kind):
    """The values of each of the kind's own flags and enumerations."""
    for name, field in KINDS[kind].model_fields.items():
        if name not in Descriptor.model_fields and field.annotation is bool:
            yield name, (False, True)
        elif name not in Descriptor.model_fields and get_origin(field.annotation) is Literal:
            yield name, get_args(field.annotation)


def varied(draw, kind, floats=FLOATS):
    """Other flags, sizes, layouts and dtypes. Sizes that were equal stay so, which keeps most draws valid."""
    sizes = {}

    def vary(value):
        if isinstance(value, list):
            return list(map(vary, value))
        if not isinstance(value, dict) or "dims" not in value:
            return value
        dims = [sizes.setdefault(dim, dim * draw.choice([1, 1, 2, 3, 5])) for dim in value["dims"]]
        return draw.memory(dims, floats if value["dtype"] == "f32" else [value["dtype"]])

    for _ in range(500):
        sizes.clear()
        fields = {name: vary(value) for name, value in draw.choice(list(seeds(kind))).items()}
        fields |= {name: draw.choice(values) for name, values in choices(kind) if draw.chance(0.5)}
        if "dst" in fields and draw.chance(0.5):
            del fields["dst"]
        try:
            for prop in KINDS[kind]._backward_props:
                resolve_json(fields | {"prop": prop})
            resolve_json(fields)
        except InvalidArguments:
            continue
        return fields
    raise AssertionError(f"no valid {kind} was drawn")


def inputs_for(draw, descriptor, known):
    """Reals inside every function's domain; whole numbers that are good indices, labels and steps."""
    inputs = {}
    for name, (desc, role) in resolve_json(descriptor).arguments.items():
        if role != "output":
            numbers = np.random.default_rng(draw.getrandbits(32))
            values = (
                numbers.uniform(0.1, 0.9, desc.dims) if desc.dtype.is_floating else numbers.integers(0, 2, desc.dims)
            )
            values = np.asarray(values + (name == "step" or descriptor["kind"] == "check")).astype(NUMPY[desc.dtype])
            spec = desc.to_json()
            inputs[name] = Laid(known.get(name, values), spec.get("format", spec.get("strides")))
    return inputs


def assert_agree(wanted, found, descriptor):
    for name in wanted.keys() - {"workspace"}:
        expected, got = wanted[name], found[name]
        dtype = next((name for name in ROUNDING if expected.dtype == NUMPY[name]), None)
        if dtype is None:
            np.testing.assert_array_equal(got, expected, err_msg=f"{name} of {descriptor}")
            continue
        expected, got = expected.astype(np.float64), got.astype(np.float64)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(
            got, expected, ROUNDING[dtype], ARITHMETIC[dtype] * scale, err_msg=f"{name} of {descriptor}"
        )


def compare_engines(draw, kind, reference, tested, floats=FLOATS):
    """Runs one descriptor on both, forward and under every backward prop. Each reads its own workspace."""
    forward = varied(draw, kind, floats)
    inputs = inputs_for(draw, forward, {})
    results = {engine: run(engine, forward, **inputs) for engine in (reference, tested)}
    assert_agree(*results.values(), forward)
    for prop in sorted(set(KINDS[kind]._backward_props.values())):
        backward = forward | {"prop": prop}
        given = inputs_for(draw, backward, {name: laid.values for name, laid in inputs.items()} | results[reference])
        workspaces = {
            engine: {"workspace": outputs["workspace"]} if "workspace" in given else {}
            for engine, outputs in results.items()
        }
        assert_agree(*(run(engine, backward, **given | own) for engine, own in workspaces.items()), backward)
