"""Settles the layouts, so that reshapes, transposes, slices and results need as few copies as can be."""

from __future__ import annotations

from collections.abc import Sequence

from ...core.memory import MemoryDesc, is_padded
from .nodes import Node, Value, Writer
from .views import is_view, source_for, view_of


def settle(nodes: Sequence[Node]) -> list[Node]:
    """Ops read any layout, so each value is laid out for the one use that cannot: a reshape, or being a result."""
    stuck = {node for node in _Settler(nodes, {}).copies if node.op.kind == "reshape"}
    wishes: dict[Value, MemoryDesc] = {}
    for node in reversed(nodes):
        if _is_delivery(node) or is_view(node.op):
            source, target = node.reads["src"], node.writes["dst"]
            wanted = target.desc if target.home else wishes.get(target)
            wish = wanted and (source_for(node.op, wanted) if is_view(node.op) else wanted)
            if node in stuck and not wish:
                wish = MemoryDesc(source.desc.dims, source.desc.dtype)
            if wish and not is_padded(wish):
                wishes.setdefault(source, wish)
        else:
            wishes.update((value, value.desc) for name, value in node.reads.items() if not node.is_free(name))
    return _Settler(nodes, wishes).write()


def as_written(nodes: Sequence[Node]) -> list[Node]:
    """Every op runs, but still writes a result where it is due."""
    return _Settler(nodes, {}, with_views=False).write()


def _is_delivery(node: Node) -> bool:
    return node.is_plain("reorder") and node.op.src.dtype == node.op.dst.dtype and bool(node.writes["dst"].home)


class _Settler:
    def __init__(self, nodes: Sequence[Node], wishes: dict[Value, MemoryDesc], with_views: bool = True) -> None:
        self._with_views = with_views
        self._values: dict[Value, Value] = {}
        self.copies = [node for node in nodes if not self._is_free(node, wishes)]
        """The nodes that are left to run."""

    def write(self) -> list[Node]:
        writer = Writer()
        for node in self.copies:
            reads, writes = (
                {name: self._new(value) for name, value in own.items()} for own in (node.reads, node.writes)
            )
            writer.redo(node, reads, writes)
        return writer.nodes

    def _new(self, value: Value) -> Value:
        return self._values.get(value, value)

    def _is_free(self, node: Node, wishes: dict[Value, MemoryDesc]) -> bool:
        """Finds the memory for what the node writes, and says whether it is there without running."""
        if _is_delivery(node):
            source, target = self._new(node.reads["src"]), node.writes["dst"]
            root = source.root
            is_whole = not source.offset and root.desc.size_bytes == source.desc.size_bytes
            if source.desc == target.desc and is_whole and not root.home and not is_padded(root.desc):
                root.home = target.home  # so its producer writes it where it is due
                return True
        elif self._with_views and is_view(node.op) and not (target := node.writes["dst"]).home:
            source = self._new(node.reads["src"])
            if seen := view_of(node.op, source.desc):
                self._values[target] = Value(seen.desc, base=source.root, offset=source.offset + seen.offset)
                return True
        for name, value in node.writes.items():
            if not value.home:
                can_choose = node.is_free(name) and isinstance(getattr(node.op, name, None), MemoryDesc)
                self._values[value] = Value(wishes.get(value, value.desc) if can_choose else value.desc)
        return False
