"""Chooses the layouts of intermediates, so that reshapes, transposes, slices and results need the fewest copies."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...core.layout import Digits
from ...core.memory import MemoryDesc, is_padded, layout_of
from .nodes import Node, Value, Writer
from .views import digits_after, is_view, source_for, view_of, view_with

_PRODUCTS = ("matmul", "inner_product")
_WORD_BYTES = 16
_LONG_ROW = 1024


def choose_layouts(nodes: Sequence[Node]) -> list[Node]:
    """Ops read any layout. So a value takes the one that makes a later reshape a view, or that a result must have."""
    copying = {node for node in _Assignment(nodes, {}).copies if node.op.kind == "reshape"}
    preferred: dict[Value, MemoryDesc] = {}
    for node in reversed(nodes):
        if _copies_to_result(node) or is_view(node.op):
            source, target = node.reads["src"], node.writes["dst"]
            wanted = target.desc if target.slot else preferred.get(target)
            layout = wanted and (source_for(node.op, wanted) if is_view(node.op) else wanted)
            if node in copying and not layout:
                layout = MemoryDesc(source.desc.dims, source.desc.dtype)
            if layout and not (is_padded(layout) and (target.slot or layout.strides is None)):
                preferred.setdefault(source, layout)
        else:
            preferred.update((value, value.desc) for name, value in node.reads.items() if not node.can_change(name))
            if node.op.kind in _PRODUCTS:
                operands = (*node.reads.values(), *node.writes.values())
                preferred |= {
                    own: pitched for own in operands if own not in preferred and (pitched := _pitched(own.desc))
                }
    return _Assignment(nodes, preferred).write()


def as_written(nodes: Sequence[Node]) -> list[Node]:
    """For `fuse: false`: makes no views, but still lets ops write straight into the program's results."""
    return _Assignment(nodes, {}, with_views=False).write()


def _pitched(desc: MemoryDesc) -> MemoryDesc | None:
    """Long rows that start on whole words, as vector loads need. Logits over 50,257 tokens have none otherwise."""
    word, dims = _WORD_BYTES // desc.dtype.itemsize, desc.dims
    if (
        len(dims) < 2
        or dims[-1] < _LONG_ROW
        or not dims[-1] % word
        or 0 in dims
        or desc != MemoryDesc(dims, desc.dtype)
    ):
        return None
    padded = (*dims[:-1], -(-dims[-1] // word) * word)
    return MemoryDesc(dims, desc.dtype, strides=[math.prod(padded[axis + 1 :]) for axis in range(len(dims))])


def _copies_to_result(node: Node) -> bool:
    return node.is_plain("reorder") and node.op.src.dtype == node.op.dst.dtype and bool(node.writes["dst"].slot)


class _Assignment:
    """Gives each value its preferred layout, and drops the nodes that then need no copy."""

    def __init__(self, nodes: Sequence[Node], preferred: dict[Value, MemoryDesc], with_views: bool = True) -> None:
        self._with_views = with_views
        self._values: dict[Value, Value] = {}
        self._copied: dict[Value, tuple[Value, Sequence[Digits]]] = {}
        """For the result of a reshape that copies, and for views of it: where its elements were before the copy."""
        self.copies = [node for node in nodes if not self._place_results(node, preferred)]
        """The nodes that are left to run."""

    def write(self) -> list[Node]:
        writer = Writer()
        for node in self.copies:
            reads, writes = (
                {name: self._new(value) for name, value in own.items()} for own in (node.reads, node.writes)
            )
            writer.rebind(node, reads, writes)
        return writer.nodes

    def _new(self, value: Value) -> Value:
        return self._values.get(value, value)

    def _view(self, node: Node) -> Value | None:
        """If a reshape undoes an earlier one that had to copy, it is a view of that one's source."""
        source, target = self._new(node.reads["src"]), node.writes["dst"]
        view = view_of(node.op, source.desc)
        origin = self._copied.get(node.reads["src"])
        if not (origin or view) and all(len(digits) <= 1 for digits in layout_of(source.desc).axes):
            origin = source, layout_of(source.desc).axes
        if origin and (axes := digits_after(node.op, origin[1])) is not None:
            if earlier := view_with(node.op, axes):
                source, view = origin[0], earlier
            else:
                self._copied[target] = origin[0], axes
        return view and Value(view.desc, base=source.root, offset=source.offset + view.offset)

    def _place_results(self, node: Node, preferred: dict[Value, MemoryDesc]) -> bool:
        """Decides where the node's results live. Returns True if they are there without the node running."""
        if _copies_to_result(node):
            source, target = self._new(node.reads["src"]), node.writes["dst"]
            root = source.root
            is_whole = not source.offset and root.desc.size_bytes == source.desc.size_bytes
            if source.desc == target.desc and is_whole and not root.slot and not is_padded(root.desc):
                root.slot = target.slot  # its producer now writes straight into the result
                return True
        elif self._with_views and is_view(node.op) and not node.writes["dst"].slot and (view := self._view(node)):
            self._values[node.writes["dst"]] = view
            return True
        for name, value in node.writes.items():
            if not value.slot:
                can_choose = node.can_change(name) and isinstance(getattr(node.op, name, None), MemoryDesc)
                self._values[value] = Value(preferred.get(value, value.desc) if can_choose else value.desc)
        return False
