"""Shares the tasks of a kernel among threads, with no help from Python and its lock.

The thread that launches a kernel puts the call on its board. Helpers watch that board, and stay for a moment after the
kernel, so that the next one need not wake them.

The tasks are cut into contiguous shares. A thread starts on the share of its seat, so from kernel to kernel it meets
the part of a tensor that is in its own cache. It then helps with the other shares.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from ...numpy.device import CACHE_LINE
from .code import I32, Code, Value, Variable
from .interpreter import WORD, Words, Workplace, run_routine
from .library import YIELD

NO_ROW = -1
_PATIENCE = 300  # looks at an empty board, each a system call


class Board(IntEnum):
    """Its words."""

    WORKER = 0
    """The address of `work`."""
    CALL = 1
    IS_OPEN = 2
    HELPERS_INSIDE = 3


def work(code: Code) -> Value:
    """Takes a call and the thread's memory, and does tasks until none is left.

    A call holds the addresses of the shares, of a kernel, and of its buffers. The shares are cache lines: the first has
    their number, and each later one how many of a share's tasks were taken. The first line of `memory` has the seat.

    A task is a part of a tile. It runs the first routines at each of its steps, and then the last routine. A kernel
    holds the number of tasks, the parts and the steps of a tile, the steps of a part, where the frame starts in the
    thread's memory, the address of the last routine, the number of the first ones, and their addresses.
    """
    call, memory = code.arguments
    kernel = Words((call + WORD).load())
    tasks, parts, steps, part_steps, frame, last, first_routines = (kernel.next() for _ in range(7))
    workplace = Workplace(call + 2 * WORD, memory + CACHE_LINE, memory + CACHE_LINE + frame)
    with _taken_tasks(code, call.load(), memory.load(), tasks) as task:
        start = task % parts * part_steps
        with code.count((steps - start).at_most(part_steps)) as turn, code.count(first_routines) as index:
            workplace.frame.store(turn)
            routine = (kernel.address + index * WORD).load()
            run_routine(code, routine, task / parts * steps + start + turn, workplace)
        run_routine(code, last, task, workplace)
    return call


@contextmanager
def _taken_tasks(code: Code, shares: Value, seat: Value, tasks: Value) -> Iterator[Value]:
    count = shares.load()
    with code.count(count) as visited:
        share = (seat + visited) % count
        first, stop, taken = tasks * share / count, tasks * (share + 1) / count, shares + (share + 1) * CACHE_LINE
        going = Variable(first + taken.load_atomically() < stop)
        with code.when(going.get()), code.repeat_while(going):
            task = first + taken.update_atomically("add", 1)
            going.set(task < stop)
            with code.when(going.get()):
                yield task


def replay(code: Code) -> Value:
    """Runs a range of launches, and returns the index of the first that it did not run.

    It takes a list of words and the thread's memory. The words are the range's start and stop, and the addresses of:
    the flag that halts it, each launch's start among the rows (or `NO_ROW`), the rows, the buffers' addresses, room for
    a call, the board, `lead`, and room for the shares. A row holds a kernel's address, its threads, the number of its
    tensors, and for each tensor a buffer's slot and an offset.
    """
    words, memory = code.arguments
    header = Words(words)
    start, stop, halt, starts, rows, addresses, call, board, leader, shares = (header.next() for _ in range(10))
    call.store(shares)
    (board + Board.CALL * WORD).store(call)
    index, going = Variable(start), Variable(start < stop)
    with code.repeat_while(going):
        row_start = (starts + index.get() * WORD).load()
        going.set((row_start >= 0) & halt.load_atomically().equals(0))
        with code.when(going.get()):
            row = Words(rows + row_start * WORD)
            kernel, threads, tensors = (row.next() for _ in range(3))
            shares.store(threads)
            with code.count(threads) as share:
                (shares + (share + 1) * CACHE_LINE).store(code.constant(0))
            (call + WORD).store(kernel)
            with code.count(tensors) as tensor:
                place = row.address + tensor * (2 * WORD)
                (call + (tensor + 2) * WORD).store((addresses + place.load() * WORD).load() + (place + WORD).load())
            with code.either(threads > 1) as (shared, alone):
                with shared:
                    leader(board, memory)
                with alone:
                    (board + Board.WORKER * WORD).load()(call, memory)
            index.set(index.get() + 1)
            going.set(index.get() < stop)
    return index.get()


def lead(code: Code) -> Value:
    """Works with the board open, and returns when the last helper has let go of the kernel."""
    board, _ = code.arguments
    (board + Board.IS_OPEN * WORD).update_atomically("xchg", 1)
    _work_and_close(code)
    is_waiting = Variable(_is_set(board, Board.HELPERS_INSIDE))
    with code.when(is_waiting.get()), code.repeat_while(is_waiting):
        code.call(YIELD, I32)
        is_waiting.set(_is_set(board, Board.HELPERS_INSIDE))
    return board


def assist(code: Code) -> Value:
    """Returns when the board has been closed for a while."""
    board, _ = code.arguments
    looks, is_patient = Variable(code.constant(0)), Variable(code.constant(0).equals(0))
    with code.repeat_while(is_patient):
        with code.when(_is_set(board, Board.IS_OPEN)):
            (board + Board.HELPERS_INSIDE * WORD).update_atomically("add", 1)
            with code.when(_is_set(board, Board.IS_OPEN)):  # only now is the leader sure to wait
                _work_and_close(code)
            (board + Board.HELPERS_INSIDE * WORD).update_atomically("add", -1)
            looks.set(code.constant(0))
        code.call(YIELD, I32)
        looks.set(looks.get() + 1)
        is_patient.set(looks.get() < _PATIENCE)
    return board


def _work_and_close(code: Code) -> None:
    board, memory = code.arguments
    (board + Board.WORKER * WORD).load()((board + Board.CALL * WORD).load(), memory)
    (board + Board.IS_OPEN * WORD).update_atomically("xchg", 0)


def _is_set(board: Value, word: Board) -> Value:
    return ~(board + word * WORD).load_atomically().equals(0)
