"""What holds for all kinds, on random descriptors that come from the contracts alone."""

import os
from typing import Literal, get_args, get_origin

import numpy as np
import pytest

from tensorwire_engine.core.errors import InvalidArguments, TensorwireError
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.primitives import KINDS, Descriptor
from tensorwire_engine.programs.binding import resolve_json
from tests.engine.draws import FLOATS, Draw
from tests.engine.harness import NUMPY, Laid, poisoned_engine, run

# Two results that are right may each be one rounding from the truth, beside the error of f32 sums and functions.
ROUNDING = {"bf16": 2**-7, "f16": 2**-10, "f32": 0}
ARITHMETIC = 4e-5
STRANGE = [None, True, -1, 0, 1, 3, 2**31, 2**63, 0.5, 1e39, "NaN", "any", "", [], [0], [-1, 2], [1] * 13, {}, [{}]]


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


def varied(draw, kind):
    """Other flags, sizes, layouts and dtypes. Sizes that were equal stay so, which keeps most draws valid."""
    sizes = {}

    def vary(value):
        if isinstance(value, list):
            return list(map(vary, value))
        if not isinstance(value, dict) or "dims" not in value:
            return value
        dims = [sizes.setdefault(dim, dim * draw.choice([1, 1, 2, 3, 5])) for dim in value["dims"]]
        return draw.memory(dims, FLOATS if value["dtype"] == "f32" else [value["dtype"]])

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
            values = np.asarray(values + (name == "step")).astype(NUMPY[desc.dtype])
            spec = desc.to_json()
            inputs[name] = Laid(known.get(name, values), spec.get("format", spec.get("strides")))
    return inputs


def assert_agree(on_cpu, on_opencl, descriptor):
    for name in on_cpu.keys() - {"workspace"}:
        expected, got = on_cpu[name], on_opencl[name]
        dtype = next((name for name in ROUNDING if expected.dtype == NUMPY[name]), None)
        if dtype is None:
            np.testing.assert_array_equal(got, expected, err_msg=f"{name} of {descriptor}")
            continue
        expected, got = expected.astype(np.float64), got.astype(np.float64)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(
            got, expected, ROUNDING[dtype], ARITHMETIC * scale, err_msg=f"{name} of {descriptor}"
        )


@pytest.mark.opencl
@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_engines_agree(kind):
    """Each example costs OpenCL a few compilations, so there is one. RANDOM_EXAMPLES sets the number for a soak."""
    for index in range(int(os.environ.get("RANDOM_EXAMPLES", 1))):
        draw = Draw(f"{kind} {index}")
        forward = varied(draw, kind)
        inputs = inputs_for(draw, forward, {})
        results = {engine: run(engine, forward, **inputs) for engine in ("cpu", "opencl")}
        assert_agree(*results.values(), forward)
        for prop in sorted(set(KINDS[kind]._backward_props.values())):
            backward = forward | {"prop": prop}
            given = inputs_for(draw, backward, {name: laid.values for name, laid in inputs.items()} | results["cpu"])
            workspaces = {
                engine: {"workspace": outputs["workspace"]} if "workspace" in given else {}
                for engine, outputs in results.items()
            }
            assert_agree(*(run(engine, backward, **given | own) for engine, own in workspaces.items()), backward)


@pytest.mark.parametrize("kind", KINDS)
def test_a_descriptor_survives_its_canonical_spelling(kind):
    for index in range(5):
        operation = resolve_json(varied(Draw(f"{kind} {index}"), kind))
        assert resolve_json(operation.descriptor.to_json()).key == operation.key


@pytest.mark.parametrize("kind", KINDS)
def test_each_flag_and_choice_changes_the_id(kind):
    def keys(fields, name, values):
        for value in values:
            try:
                yield resolve_json(fields | {name: value}).key
            except InvalidArguments:
                continue

    for name, values in choices(kind):
        for fields in seeds(kind):
            found = list(keys(fields, name, values))
            assert len(set(found)) == len(found), name


@pytest.mark.parametrize("kind", KINDS)
def test_a_strange_field_is_refused_or_built(kind):
    draw, engine, refused = Draw(kind), poisoned_engine("cpu"), 0
    bases = list(seeds(kind))
    for _ in range(60):
        fields = draw.choice(bases) | {"prop": draw.choice(["forward_inference", *KINDS[kind]._backward_props])}
        name = draw.choice([name for name in KINDS[kind].model_fields if not name[-2:].isdigit()])
        if isinstance(fields.get(name), dict) and "dims" in fields[name] and draw.chance(0.7):
            dims = [draw.choice([dim, dim, 0, 1, 2**40]) for dim in fields[name]["dims"]]
            fields[name] = draw.choice([{"dims": dims}, {"dims": [*dims, 1]}, {"dims": dims[1:]}, {"dtype": "u8"}])
        else:
            fields[name] = draw.choice(STRANGE)
        try:
            engine.primitive(resolve_json(fields))
        except TensorwireError as error:
            assert error.code in ("invalid_arguments", "limit_exceeded", "unimplemented"), (fields, error)
            refused += 1
    assert refused
