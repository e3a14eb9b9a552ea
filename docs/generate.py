"""Writes a reference page for each kind, and their index, from the contracts. Run `python docs/generate.py`."""

from __future__ import annotations

import inspect
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from tensorwire_engine.core.dtypes import ALL_DTYPES, DType
from tensorwire_engine.core.errors import InvalidArguments
from tensorwire_engine.core.memory import MemoryDesc, retyped
from tensorwire_engine.primitives import KINDS, Descriptor
from tensorwire_engine.primitives.contract.attribute_rules import ATTRIBUTES
from tensorwire_engine.primitives.contract.fields import to_json
from tensorwire_engine.primitives.contract.signature import Signature
from tensorwire_engine.programs.binding import resolve_json
from tensorwire_service.api.openapi import examples_of

Json = dict[str, Any]

FOLDER = Path(__file__).parent / "primitives"
_NOTICE = "<!-- Written by docs/generate.py from the contracts. Edit those, and run it. -->"
_COMMON = "../primitives.md"
_MEMORY = "memory descriptor"
_LIMITS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<", "le": "≤", "lt": "<"}


def pages() -> dict[str, str]:
    """Each page's text, by the name of its file."""
    sections = {"README": _index(), **{kind: _page(kind, contract) for kind, contract in KINDS.items()}}
    return {f"{name}.md": "\n\n".join([_NOTICE, *parts]) + "\n" for name, parts in sections.items()}


def _index() -> Iterator[str]:
    yield f"# The kinds\n\n[primitives.md]({_COMMON}) has the rules that hold for all of them."
    rows = []
    for kind, contract in sorted(KINDS.items()):
        summary = re.split(r"(?<=[^.]\.)\s|\n\n", inspect.cleandoc(contract.__doc__ or ""))[0].rstrip(":.")
        rows.append([f"[{kind}]({kind}.md)", summary, _code(_backward_props(contract))])
    yield _table(["Kind", "Summary", "Backward props"], rows)


def _page(kind: str, contract: type[Descriptor]) -> Iterator[str]:
    yield f"# {kind}\n\n{inspect.cleandoc(contract.__doc__ or '')}"
    yield f"## Fields\n\nBesides `kind`, [`prop`]({_COMMON}#props) and [`math_mode`]({_COMMON}#arithmetic):"
    yield _table(["Field", "Type", "Default", "Description"], _fields(contract))
    yield "## Arguments\n\nSome exist only if a field enables them. A *fixed* argument has no field, and is row-major."
    yield _arguments(kind, contract)
    taken = ", ".join(f"[`{name}`]({_COMMON}#{name})" for name in contract._attributes)
    yield "## Attributes\n\n" + (f"The forward props take {taken}." if taken else "None.")
    yield f"## Example\n\n{_example(kind, contract)}"


def _fields(contract: type[Descriptor]) -> Iterator[list[str]]:
    """Fields that differ in nothing but their names share a row, if they are tensors."""
    schemas = contract.model_json_schema()
    tensors: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for name, field in contract.model_fields.items():
        if name not in Descriptor.model_fields or name in contract._attributes:
            default = (
                "required" if field.is_required() else _literal(to_json(field.get_default(call_default_factory=True)))
            )
            schema = schemas["properties"][name]
            row = (_type(schema, schemas["$defs"]), default, schema.get("description", ""))
            if row[0].startswith(_MEMORY):
                tensors[row].append(name)
            else:
                yield [f"`{name}`", *row]
    for row, names in tensors.items():
        yield [re.sub(r"(`\w+_\d+`)(?:, `\w+_\d+`){3,}, (`\w+_\d+`)", r"\1 to \2", _code(names)), *row]


def _type(schema: Json, definitions: Json) -> str:
    match schema:
        case {"$ref": reference}:
            name = reference.rpartition("/")[2]
            return _MEMORY if name == "MemorySpec" else _type(definitions[name], definitions)
        case {"anyOf": choices}:
            return ", or ".join(dict.fromkeys(filter(None, (_type(choice, definitions) for choice in choices))))
        case {"enum": values}:
            return _code(values)
        case {"const": value}:
            return f"`{value}`"
        case {"type": "array"}:
            return f"list of {entry}" if (entry := _type(schema.get("items", {}), definitions)) else "list"
        case {"type": name} if name != "null":
            # Limits of the machine's words would only hide those of the operation.
            shown = [key for key in _LIMITS if abs(schema.get(key, 2**31)) < 2**30]
            limits = [f"{_LIMITS[key]} {schema[key]:.8g}" for key in shown]
            return f"{name} {' and '.join(limits)}".strip()
    return ""


def _variants(descriptor: Descriptor) -> Iterator[Json]:
    """Changes that may bring out other arguments or dtypes: each flag, each choice, and each dtype in place of f32."""
    yield {}
    for name, field in type(descriptor).model_fields.items():
        if name not in Descriptor.model_fields:
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            yield from ({name: choice} for choice in ((False, True) if field.annotation is bool else choices))
    for dtype in DType:
        yield {name: _in_place_of_f32(value, dtype) for name, value in descriptor}


def _in_place_of_f32(field: object, dtype: DType) -> object:
    if isinstance(field, tuple):
        return tuple(_in_place_of_f32(entry, dtype) for entry in field)
    return retyped(field, dtype) if isinstance(field, MemoryDesc) and field.dtype is DType.F32 else field


def _signatures(kind: str, contract: type[Descriptor], prop: str) -> Iterator[Signature]:
    """Of the valid variants of the example and of the widest descriptors, without their attributes."""
    request, whole = examples_of(kind)
    bare = {"prop": prop} | {
        name: contract.model_fields[name].get_default(call_default_factory=True) for name in ATTRIBUTES
    }
    for fields, bound in [(whole, request["ops"][0]["args"]), *((fields, ()) for fields in contract._widest)]:
        bindings = dict.fromkeys(bound)
        resolved = resolve_json({"prop": "forward_training"} | fields, bindings).descriptor  # inference drops fields
        for change in _variants(resolved):
            descriptor = resolved.model_copy(update=change | bare)
            with suppress(InvalidArguments):
                descriptor._declare(signature := Signature(descriptor, bindings))
                yield signature


def _arguments(kind: str, contract: type[Descriptor]) -> str:
    roles: dict[str, dict[str, dict[str, None]]] = {}
    dtypes: dict[str, dict[bool, set[DType]]] = defaultdict(lambda: defaultdict(set))
    described = set(contract.model_fields)
    for prop in ["forward_inference", "forward_training", *_backward_props(contract)]:
        column = roles[f"`{prop}`"] = defaultdict(dict)
        for signature in _signatures(kind, contract, prop):
            described.update(signature.allowed)
            for name, (desc, role) in signature.arguments.items():
                column[name][role] = None
                dtypes[name][signature.forward].update(signature.allowed.get(name, [desc.dtype]))
    inference, training, *_ = roles
    if roles[inference] == roles[training]:
        roles = {"Forward": roles.pop(inference), **{prop: own for prop, own in roles.items() if prop != training}}
    rows = []
    for name, by_direction in dtypes.items():
        if name not in contract.model_fields and re.search(r"_\d+$", name):
            continue  # a further entry of a list
        always = by_direction.get(False) or by_direction[True]
        text = _dtypes(always) + ("" if name in described else ", fixed")
        if more := by_direction[True] - always:
            text += f"; forward also {_dtypes(more)}"
        cells = [" or ".join(column.get(name, ())) for column in roles.values()]
        rows.append([f"`{name}`", *cells, "opaque" if name == "workspace" else text])
    return _table(["Argument", *roles, "Dtypes"], rows)


def _example(kind: str, contract: type[Descriptor]) -> str:
    request, whole = examples_of(kind)
    outputs, (op,) = contract._example.get("outputs", {}), request["ops"]
    arguments = resolve_json(whole, dict.fromkeys(op["args"])).arguments
    answer = [{"name": name, **arguments[name].desc.to_json(), "data": data} for name, data in outputs.items()]
    return f"""```sh
curl localhost:8470/v1/compute -d '{{
 "inputs": [{_lines(request["inputs"], 12)}],
 "ops": [{{"primitive": {json.dumps(op["primitive"])},
          "args": {json.dumps(op["args"])}}}],
 "fetch": {json.dumps(list(outputs))}}}'
```

answers, to within rounding:

```json
{{"outputs": [{_lines(answer, 13)}]}}
```"""


def _backward_props(contract: type[Descriptor]) -> list[str]:
    return sorted(set(contract._backward_props.values()))


def _dtypes(dtypes: set[DType]) -> str:
    return "any" if dtypes == set(ALL_DTYPES) else _code(dtype for dtype in DType if dtype in dtypes)


def _literal(value: object) -> str:
    return "" if value is None else f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _lines(entries: Iterable[Json], indent: int) -> str:
    return (",\n" + " " * indent).join(map(json.dumps, entries))


def _code(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def _table(head: list[str], rows: Iterable[list[str]]) -> str:
    lines = [" | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in row) for row in [head, *rows]]
    return "\n".join([f"| {lines[0]} |", "|---" * len(head) + "|", *(f"| {line} |" for line in lines[1:])])


if __name__ == "__main__":
    written = pages()
    FOLDER.mkdir(exist_ok=True)
    for path in FOLDER.glob("*.md"):
        if path.name not in written:
            path.unlink()
    for name, text in written.items():
        (FOLDER / name).write_text(text, "utf-8")
