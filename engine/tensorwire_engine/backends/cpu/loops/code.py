"""Builds an LLVM IR function through Python's operators. LLVM maps its vectors onto the processor's registers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from llvmlite import ir

LANES = 16
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
VOID, _POINTER = ir.VoidType(), ir.PointerType()


class _BFloat(ir.Type):  # type: ignore[misc]
    """llvmlite lacks this type. It serves only to pass bits to an intrinsic."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return self is other

    __hash__ = object.__hash__


BF16 = _BFloat()

Scalar = Any
"""One of the LLVM types above."""


class Processor(NamedTuple):
    """The target, as LLVM names it."""

    triple: str
    name: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def lanes(self) -> int:
        """The floats in one register."""
        return 16 if self.has("avx512f") else 8 if self.has("avx") else 4

    @property
    def registers(self) -> int:
        return 32 if self.has("avx512f") or self.triple.startswith(("aarch64", "arm64")) else 16


def size_of(scalar: Scalar) -> int:
    return {F16: 2, BF16: 2, F32: 4, F64: 8}.get(scalar) or int(scalar.width // 8)


def _type(scalar: Scalar, lanes: int) -> Any:
    return scalar if lanes == 1 else ir.VectorType(scalar, lanes)


def _mangled(type: Any) -> str:
    return f"v{type.count}{type.element.intrinsic_name}" if isinstance(type, ir.VectorType) else type.intrinsic_name


class _Splat(ir.Constant):  # type: ignore[misc]
    """A vector of equal lanes. llvmlite would spell out each of them, which is slow."""

    def __init__(self, number: Any, lanes: int) -> None:
        self.type, self.constant = ir.VectorType(number.type, lanes), [number]

    def _get_reference(self) -> str:
        return f"splat ({self.constant[0]})"


class Value:
    """An IR scalar or vector. Integers are signed, and arithmetic is never reordered or fused implicitly."""

    def __init__(self, code: Code, raw: Any) -> None:
        self.code, self.raw = code, raw
        self.lanes: int = getattr(raw.type, "count", 1)
        self.scalar: Scalar = getattr(raw.type, "element", raw.type)
        self.is_real = not isinstance(self.scalar, ir.IntType)
        self.is_truth: bool = self.scalar == I1

    def like(self, other: Operand) -> Value:
        return other if isinstance(other, Value) else self.code.constant(other, self.scalar, self.lanes)

    def _arithmetic(self, name: str, other: Operand) -> Value:
        return self.code.emit("f" * self.is_real + name, self, self.like(other))

    def _compare(self, relation: str, other: Operand) -> Value:
        return self.code.emit("fcmp_ordered" if self.is_real else "icmp_signed", relation, self, self.like(other))

    def __add__(self, other: Operand) -> Value:
        return self._arithmetic("add", other)

    def __sub__(self, other: Operand) -> Value:
        return self._arithmetic("sub", other)

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Value:
        return self._arithmetic("mul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self.code.emit("fdiv" if self.is_real else "sdiv", self, self.like(other))

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __mod__(self, other: Operand) -> Value:
        """C's remainder, which has the sign of the dividend."""
        return self.code.emit("frem" if self.is_real else "srem", self, self.like(other))

    def __neg__(self) -> Value:
        return self.code.emit("fneg" if self.is_real else "neg", self)

    def __abs__(self) -> Value:
        return self.through("fabs") if self.is_real else (self < 0).select(-self, self)

    def __and__(self, other: Operand) -> Value:
        return self._arithmetic("and_", other)

    def __or__(self, other: Operand) -> Value:
        return self._arithmetic("or_", other)

    def __xor__(self, other: Operand) -> Value:
        return self._arithmetic("xor", other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, bits: int) -> Value:
        return self._arithmetic("shl", bits)

    def __rshift__(self, bits: int) -> Value:
        """A logical shift, which fills with zeros."""
        return self._arithmetic("lshr", bits)

    def __lt__(self, other: Operand) -> Value:
        return self._compare("<", other)

    def __le__(self, other: Operand) -> Value:
        return self._compare("<=", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare(">", other)

    def __ge__(self, other: Operand) -> Value:
        return self._compare(">=", other)

    def equals(self, other: Operand) -> Value:
        return self._compare("==", other)

    def is_nan(self) -> Value:
        return ~self.equals(self)

    def at_least(self, bound: Operand) -> Value:
        """Clamps from below. NaN stays NaN."""
        return (self < bound).select(bound, self)

    def at_most(self, bound: Operand) -> Value:
        return (self > bound).select(bound, self)

    def select(self, chosen: Operand, otherwise: Operand) -> Value:
        model = chosen if isinstance(chosen, Value) else otherwise
        assert isinstance(model, Value)
        return self.code.emit("select", self, model.like(chosen), model.like(otherwise))

    def times_plus(self, factor: Operand, term: Operand) -> Value:
        """`self * factor + term`, as a fused multiply-add if the processor has one."""
        return self.through("fmuladd", factor, term)

    def through(self, intrinsic: str, *others: Operand) -> Value:
        type = self.raw.type
        return self.code.call(f"llvm.{intrinsic}.{_mangled(type)}", type, self, *map(self.like, others))

    def to(self, scalar: Scalar, *, signed: bool = True) -> Value:
        """Converts the value, like a cast in C."""
        if scalar == self.scalar:
            return self
        if isinstance(scalar, ir.IntType) == self.is_real:
            name = "fptosi" if self.is_real else "sitofp" if signed else "uitofp"
        elif size_of(scalar) < size_of(self.scalar):
            name = "fptrunc" if self.is_real else "trunc"
        else:
            name = "fpext" if self.is_real else "sext" if signed else "zext"
        return self.code.emit(name, self, _type(scalar, self.lanes))

    def reinterpreted(self, scalar: Scalar) -> Value:
        return self.code.emit("bitcast", self, _type(scalar, self.lanes))

    def repacked(self, scalar: Scalar) -> Value:
        """The same bytes, as lanes of another width."""
        return self.code.emit("bitcast", self, _type(scalar, self.lanes * size_of(self.scalar) // size_of(scalar)))

    def shuffled(self, lanes: Iterable[int], other: Value | None = None) -> Value:
        """Selects lanes by index. The lanes of `other` are numbered after this vector's."""
        return self.code.emit("shuffle_vector", self, other or self, self.code.vector(lanes, I32))

    def __getitem__(self, lane: int) -> Value:
        return self.code.emit("extract_element", self, self.code.constant(lane)) if self.lanes > 1 else self

    def spread(self, lanes: int = LANES) -> Value:
        """Broadcasts this scalar to every lane. A vector stays as it is."""
        if self.lanes == lanes:
            return self
        first = self.code.joined([self], lanes)
        return self.code.emit("shuffle_vector", first, first, self.code.constant(0, I32, lanes))

    def all(self) -> Value:
        return self.code.emit("bitcast", self, ir.IntType(self.lanes)).equals(-1)

    def any(self) -> Value:
        return ~self.code.emit("bitcast", self, ir.IntType(self.lanes)).equals(0)

    def load(self, scalar: Scalar = I64, lanes: int = 1, offset: Operand = 0) -> Value:
        """Loads from this address. A separate `offset` lets LLVM fold it into the addressing mode."""
        return Value(self.code, self.code.builder.load(self._pointer(offset), typ=_type(scalar, lanes), align=1))

    def store(self, value: Value, offset: Operand = 0) -> None:
        self.code.builder.store(value.raw, self._pointer(offset), align=1)

    def store_nontemporal(self, value: Value, offset: Operand, alignment: int) -> None:
        store = self.code.builder.store(value.raw, self._pointer(offset), align=alignment)
        store.set_metadata("nontemporal", self.code.function.module.add_metadata([I32(1)]))

    def load_masked(self, scalar: Scalar, mask: Value, offset: Operand = 0) -> Value:
        """The lanes outside the mask read no memory, and are 0."""
        zeros = self.code.constant(0, scalar, mask.lanes)
        name = f"llvm.masked.load.{_mangled(zeros.raw.type)}.p0"
        return self.code.call(name, zeros.raw.type, self._pointer(offset), I32(1), mask, zeros)

    def store_masked(self, value: Value, mask: Value, offset: Operand = 0) -> None:
        name = f"llvm.masked.store.{_mangled(value.raw.type)}.p0"
        self.code.call(name, VOID, value, self._pointer(offset), I32(1), mask)

    def prefetch(self, offset: Operand = 0, level: int = 1) -> None:
        """Into the cache of this level."""
        self.code.call("llvm.prefetch.p0", VOID, self._pointer(offset), I32(0), I32(4 - level), I32(1))

    def load_atomically(self) -> Value:
        return Value(self.code, self.code.builder.load_atomic(self._pointer(), "seq_cst", 8, typ=I64))

    def update_atomically(self, operation: str, number: int) -> Value:
        """Applies `add` or `xchg` atomically to the word at this address, and returns its old value."""
        return self.code.emit("atomic_rmw", operation, self._pointer(), I64(number), "seq_cst")

    def __call__(self, *addresses: Value) -> Value:
        """Calls the function at this address."""
        pointer = self.code.builder.inttoptr(self.raw, self.code.function.ftype.as_pointer())
        return self.code.emit("call", pointer, [address.raw for address in addresses])

    def _pointer(self, offset: Operand = 0) -> Any:
        pointer = self.code.builder.inttoptr(self.raw, _POINTER)
        return self.code.builder.gep(pointer, [self.like(offset).raw], source_etype=I8) if offset else pointer


Operand = Value | float


class Variable:
    def __init__(self, initial: Value) -> None:
        self._code = initial.code
        self._place = self._code.local(initial.raw.type)
        self.set(initial)

    @property
    def address(self) -> Value:
        return self._code.emit("ptrtoint", self._place, I64)

    def get(self) -> Value:
        return self._code.emit("load", self._place)

    def set(self, value: Value) -> None:
        self._code.emit("store", value, self._place)


class Code:
    """An IR function under construction. It takes two addresses and returns one."""

    def __init__(self, name: str, processor: Processor) -> None:
        self.processor = processor
        self.function = ir.Function(ir.Module(), ir.FunctionType(I64, [I64, I64]), name)
        self.function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self.arguments = [Value(self, argument) for argument in self.function.args]

    def finish(self, result: Value) -> str:
        self.builder.ret(result.raw)
        return str(self.function.module)

    def emit(self, instruction: str, *operands: Any) -> Value:
        return Value(self, getattr(self.builder, instruction)(*map(_raw, operands)))

    def call(self, name: str, type: Any, *operands: Any) -> Value:
        module, raws = self.function.module, list(map(_raw, operands))
        if name not in module.globals:
            ir.Function(module, ir.FunctionType(type, [raw.type for raw in raws]), name)
        return self.emit("call", module.globals[name], raws)

    def constant(self, number: float, scalar: Scalar = I64, lanes: int = 1) -> Value:
        return Value(self, scalar(number) if lanes == 1 else _Splat(scalar(number), lanes))

    def vector(self, numbers: Iterable[float], scalar: Scalar) -> Value:
        elements = list(map(scalar, numbers))
        return Value(self, ir.VectorType(scalar, len(elements))(elements))

    def joined(self, numbers: list[Value], lanes: int = LANES) -> Value:
        """A vector whose first lanes are these scalars, and whose other lanes are 0."""
        vector = self.constant(0, numbers[0].scalar, lanes)
        for lane, number in enumerate(numbers):
            vector = self.emit("insert_element", vector, number, I32(lane))
        return vector

    def lanes_below(self, count: Value) -> Value:
        return self.vector(range(LANES), I32) < count.to(I32).spread()

    def local(self, type: Any) -> Any:
        """Allocates a variable on the stack."""
        entry, current = self.function.entry_basic_block, self.builder.block
        self.builder.position_at_start(entry)
        place = self.builder.alloca(type)
        self.builder.position_at_end(current)
        return place

    def when(self, condition: Value) -> AbstractContextManager[None]:
        return self.builder.if_then(condition.raw)  # type: ignore[no-any-return]

    def rarely(self, condition: Value) -> AbstractContextManager[None]:
        return self.builder.if_then(condition.raw, likely=False)  # type: ignore[no-any-return]

    def either(self, condition: Value) -> AbstractContextManager[tuple[Any, Any]]:
        """An if/else. Yields a context for the true branch, which is marked as likely, and one for the false branch."""
        return self.builder.if_else(condition.raw, likely=True)  # type: ignore[no-any-return]

    @contextmanager
    def repeat_while(self, going: Variable) -> Iterator[None]:
        """A do-while loop: the body runs at least once."""
        body, after = (self.function.append_basic_block() for _ in range(2))
        self.builder.branch(body)
        self.builder.position_at_end(body)
        yield
        self.builder.cbranch(going.get().raw, body, after)
        self.builder.position_at_end(after)

    @contextmanager
    def count(self, stop: Value, step: int = 1, start: Operand = 0) -> Iterator[Value]:
        """A loop over `range(start, stop, step)`."""
        index, going = Variable(stop.like(start)), Variable(stop > start)
        with self.when(going.get()), self.repeat_while(going):
            yield index.get()
            index.set(index.get() + step)
            going.set(index.get() < stop)

    @contextmanager
    def cover(self, stop: Value, width: int) -> Iterator[Value]:
        """A loop over chunks of `width` that end within `stop`. The last chunk may overlap the one before it."""
        with self.count(stop, width) as start:
            yield start.at_most(stop - width) if width > 1 else start


def concatenated(vectors: list[Value]) -> Value:
    """Joins vectors of one type, whose number is a power of two."""
    while len(vectors) > 1:
        vectors = [low.shuffled(range(2 * low.lanes), high) for low, high in zip(vectors[::2], vectors[1::2])]  # noqa: B905
    return vectors[0]


def _raw(operand: Any) -> Any:
    return operand.raw if isinstance(operand, Value) else operand
