"""What holds for all kinds, on random descriptors that come from the contracts alone."""

import os

import pytest

from tensorwire_engine.core.errors import InvalidArguments, TensorwireError
from tensorwire_engine.primitives import KINDS
from tensorwire_engine.programs.binding import resolve_json
from tests.engine.draws import Draw
from tests.engine.every_kind import choices, compare_engines, seeds, varied
from tests.engine.harness import poisoned_engine

STRANGE = [None, True, -1, 0, 1, 3, 2**31, 2**63, 0.5, 1e39, "NaN", "any", "", [], [0], [-1, 2], [1] * 13, {}, [{}]]


@pytest.mark.opencl_sample(*range(0, len(KINDS), 3))
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("engine", "examples"), [("cpu", 4), pytest.param("opencl", 1, marks=[pytest.mark.opencl, pytest.mark.slow])]
)
def test_the_compiled_engines_agree_with_the_reference(engine, examples, kind):
    """Each example costs OpenCL a few compilations. RANDOM_EXAMPLES sets the number for a soak."""
    for index in range(int(os.environ.get("RANDOM_EXAMPLES", examples))):
        compare_engines(Draw(f"{kind} {index}"), kind, "numpy", engine)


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
