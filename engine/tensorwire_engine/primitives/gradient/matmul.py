"""The gradients of matmul, which are themselves matmuls."""

from __future__ import annotations

from ...core.dtypes import FLOATS
from ..kinds.matmul import Matmul
from ..kinds.reshape import Reshape
from .tape import Tape, Value


def matmul(op: Matmul, tape: Tape) -> dict[str, Value]:
    gradient, results = tape["diff_dst"], {}
    for name in tape.wanted:
        desc = tape[name].desc
        if name == "bias":
            results[name] = tape.summed(gradient, desc)
            continue
        shared = [axis for axis, dim in enumerate(desc.dims[:-2]) if dim != gradient.desc.dims[axis]]
        if name == "src":
            left = _joined(tape, gradient, shared, -1)
            right = _swapped(tape, _joined(tape, tape["weights"], shared, -1))
        else:
            left = _swapped(tape, _joined(tape, tape["src"], shared, -2))
            right = _joined(tape, gradient, shared, -2)
        product = Matmul(math_mode=op.math_mode, dst=desc if desc.dtype in FLOATS else {"dtype": "f32"})
        results[name] = tape.converted(tape.apply(product, src=left, weights=right), desc)
    return results


def _swapped(tape: Tape, matrices: Value) -> Value:
    *batch, rows, columns = range(len(matrices.desc.dims))
    return tape.permuted(matrices, [*batch, columns, rows])


def _joined(tape: Tape, matrices: Value, shared: list[int], axis: int) -> Value:
    """Folds the batch axes `shared` into a matrix axis, so that the product itself sums over them."""
    if not shared:
        return matrices
    dims = list(matrices.desc.dims)
    order = [own for own in range(len(dims)) if own not in shared]
    order[axis:axis] = shared
    for own in shared:
        dims[own], dims[axis] = 1, dims[axis] * dims[own]
    return tape.apply(Reshape(dst={"dims": dims}), src=tape.permuted(matrices, order))
