"""A pytest plugin that runs the `cpu` engine's AVX-512 code on any x86-64 with AVX2: `pytest -p tests.drivers.avx512`.

The engine plans and writes its loops for a Sapphire Rapids. LLVM compiles each loop for that processor, and then for
this one, with plain arithmetic in place of the dot products. A server in another process is not affected.
"""

import llvmlite.binding as llvm
import pytest

from tensorwire_engine.backends.cpu.loops import library
from tensorwire_engine.backends.cpu.loops.code import F32, I8, I16, I32, Code

FEATURES = ("avx512f", "avx512bw", "avx512vnni", "avx512bf16")


def places(words, element):
    """The first elements of all the 32-bit words, then the second ones, and so on."""
    elements, group = words.repacked(element), 32 // element.width
    return [elements.shuffled(range(place, elements.lanes, group)) for place in range(group)]


def vpmaddwd(a, b):
    low, high = (x.to(I32) * y.to(I32) for x, y in zip(places(a, I16), places(b, I16), strict=True))
    return low + high


def vpdpbusd(total, unsigned, signed):
    for x, y in zip(places(unsigned, I8), places(signed, I8), strict=True):
        total += x.to(I32, signed=False) * y.to(I32)
    return total


def vdpbf16ps(total, a, b):
    """It adds the odd elements' product first, and takes subnormal numbers as 0."""

    def flushed(x):
        return (abs(x) < 2**-126).select(x * 0, x)

    for pair in reversed(list(zip(places(a, I16), places(b, I16), strict=True))):
        x, y = (flushed((bits.to(I32) << 16).reinterpreted(F32)) for bits in pair)
        total = flushed(x.times_plus(y, flushed(total)))
    return total


STAND_INS = {
    "llvm.x86.avx512.pmaddw.d.512": vpmaddwd,
    "llvm.x86.avx512.vpdpbusd.512": vpdpbusd,
    "llvm.x86.avx512bf16.dpbf16ps.512": vdpbf16ps,
}


class EmulatingCode(Code):
    def call(self, name, type, *operands):
        return STAND_INS[name](*operands) if name in STAND_INS else super().call(name, type, *operands)


class EmulatingLibrary(library.Library):
    def __init__(self, folder):
        # The engine looks for each feature's plus sign, and LLVM obeys the last sign.
        host = library.host()
        features = [host.features, *(f"{sign}{feature}" for sign in "+-" for feature in FEATURES)]
        super().__init__(folder, host._replace(features=",".join(features)))
        self._real = llvm.Target.from_triple(host.triple).create_target_machine("sapphirerapids", opt=3, jit=True)

    def _loaded(self, write, variant):
        def emulated(code, *variant):
            real = Code("real", self.processor)
            assert self._real.emit_object(llvm.parse_assembly(real.finish(write(real, *variant))))
            code.__class__ = EmulatingCode
            return write(code, *variant)

        emulated.__name__ = f"{write.__module__}.{write.__name__}"
        return super()._loaded(emulated, variant)


@pytest.fixture(scope="session", autouse=True)
def avx512():
    own = EmulatingLibrary(library.FOLDER)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "_host_library", lambda: own)
        yield
