"""The models that requests name: a generator, an adapter over one, or an embedder."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import ClassVar, Self

from tensorwire_engine.core.errors import InvalidArguments, TensorwireError
from tensorwire_engine.engines import Engines
from tensorwire_engine.huggingface.families import read_family
from tensorwire_engine.huggingface.family import Decoder, Encoder

from .chat_template import ChatTemplate
from .decoder import LoadedDecoder
from .defaults import Defaults
from .embedding_queue import EmbeddingQueue
from .encoder import LoadedEncoder
from .loop import Loop
from .options import OPTIONS_FILE, Options
from .runner import Runner
from .sequence import LoadedAdapter
from .tokenizer import Tokenizer


class Served:
    """A context manager for each request. The model frees its memory once it is retired and its requests have ended."""

    task: ClassVar[str]

    def __init__(self, tokenizer: Tokenizer, loaded: LoadedDecoder | LoadedEncoder, free: Callable[[], None]) -> None:
        self.tokenizer = tokenizer
        self.context_length, self.vocabulary = loaded.context_length, loaded.family.vocab_size
        self.created = int(time.time())
        self._free = free
        self._holders = 1

    def __enter__(self) -> Self:
        self._holders += 1
        return self

    def __exit__(self, *_: object) -> None:
        self.retire()

    def retire(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._free()


class Embedder(Served):
    task = "embeddings"

    def __init__(self, tokenizer: Tokenizer, encoder: LoadedEncoder) -> None:
        super().__init__(tokenizer, encoder, encoder.runner.close)
        self.encoder, self.queue = encoder, EmbeddingQueue(encoder)


class Generator(Served):
    """An adapter shares the weights, the cache and the loop of its base."""

    task = "generation"

    def __init__(
        self, folder: Path, tokenizer: Tokenizer, decoder: LoadedDecoder, loop: Loop, base: Generator | None = None
    ) -> None:
        self.decoder, self.loop, self.base = decoder, loop, base
        self.template: ChatTemplate | None = ChatTemplate.read(folder, tokenizer, base.template if base else None)
        self.defaults: Defaults = Defaults.read(folder, base.defaults if base else None)
        self.adapter: LoadedAdapter | None = decoder.load_adapter(folder) if base else None
        super().__init__(tokenizer, decoder, self._free_adapter if base else decoder.runner.close)
        if self.adapter:
            self.vocabulary = self.adapter.family.vocab_size

    def __enter__(self) -> Self:
        """A request for an adapter also keeps its base loaded."""
        if self.base:
            self.base.__enter__()
        return super().__enter__()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        if self.base:
            self.base.__exit__()

    def _free_adapter(self) -> None:
        assert self.adapter
        with suppress(TensorwireError):  # the base is gone, and has taken the adapter's tensors with it
            self.decoder.runner.free(self.adapter.prefix)


def load_model(folder: Path, engines: Engines, is_verbose: bool) -> Served:
    """Blocks."""
    options, family, tokenizer = Options.read(folder), read_family(folder), Tokenizer(folder)
    if options.base:
        raise InvalidArguments(f"{OPTIONS_FILE}: only an adapter has a base")
    if (options.context_length or 0) > family.context_length:
        raise InvalidArguments(f"{OPTIONS_FILE}: context_length is above the model's {family.context_length:,}")
    engine = engines.get(options.engine)
    engine.is_verbose = is_verbose
    with ExitStack() as on_failure:
        runner = Runner(engine)
        on_failure.callback(runner.close)
        model: Served
        if isinstance(family, Encoder):
            model = Embedder(tokenizer, LoadedEncoder(folder, family, options, runner, tokenizer.max_length))
        else:
            assert isinstance(family, Decoder)
            decoder = LoadedDecoder(folder, family, options, runner)
            model = Generator(folder, tokenizer, decoder, Loop(decoder, options))
        on_failure.pop_all()
    return model


def load_adapter(folder: Path, base: Served) -> Generator:
    """Blocks."""
    if not isinstance(base, Generator) or base.base:
        raise InvalidArguments("an adapter's base must be a model that generates text, and no adapter itself")
    if others := sorted(Options.read(folder).model_fields_set - {"base"}):
        raise InvalidArguments(f"{OPTIONS_FILE}: an adapter takes {', '.join(others)} from its base")
    tokenizer = Tokenizer(folder) if (folder / "tokenizer.json").exists() else base.tokenizer
    return Generator(folder, tokenizer, base.decoder, base.loop, base)
