import pytest

from tensorwire_engine.backends.cpu import kernel
from tensorwire_engine.backends.cpu.loops import library

from ...harness import poisoned_engine


@pytest.fixture
def compiling(monkeypatch):
    """An engine that compiles a loop nest for every sweep, however small."""
    monkeypatch.setattr(kernel, "COMPILED_FROM", 0)
    return poisoned_engine("cpu", purpose="compiles every sweep")


@pytest.fixture
def engine_with(monkeypatch):
    def engine(folder, processor):
        own = library.Library(folder, processor)
        monkeypatch.setattr(library, "_host_library", lambda: own)
        return poisoned_engine("cpu", purpose=own)  # which keeps the library alive, as launches hold its addresses

    return engine


@pytest.fixture
def compiled(monkeypatch):
    """The source of each function that LLVM compiles during the test."""
    sources, compile = [], library.Library._compiled
    monkeypatch.setattr(library.Library, "_compiled", lambda self, text: sources.append(text) or compile(self, text))
    return sources
