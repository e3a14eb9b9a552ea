"""Prometheus metrics for each model that generates. The labels are names from the folder, which no client chose."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from ..metrics import add_durations
from .catalog import Catalog
from .loop import Loop
from .models import Generator
from .pages import PAGE_TOKENS

_PREFIX = "tensorwire_generation_"


class GenerationMetrics(Collector):
    """An adapter's requests count under its base."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def collect(self) -> Iterator[Metric]:
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        loops = {name: own.loop for name, own in self._catalog if isinstance(own, Generator) and not own.base}

        def by_model(
            family: type[GaugeMetricFamily | CounterMetricFamily], name: str, help: str, read: Callable[[Loop], int]
        ) -> Metric:
            metric = family(_PREFIX + name, help, labels=["model"])
            for model, loop in loops.items():
                metric.add_metric([model], read(loop))
            return metric

        yield by_model(counter, "tokens", "Tokens generated.", lambda it: it.statistics.generated_tokens)
        yield by_model(counter, "prompt_tokens", "Tokens of prompts.", lambda it: it.statistics.prompt_tokens)
        yield by_model(counter, "reused_tokens", "Those found in the cache.", lambda it: it.statistics.reused_tokens)
        yield by_model(counter, "steps", "Batches that have run.", lambda it: it.statistics.steps)
        yield by_model(counter, "preemptions", "Sequences that lost their pages.", lambda it: it.scheduler.preemptions)
        yield by_model(gauge, "running_sequences", "Sequences with pages.", lambda it: len(it.scheduler.running))
        yield by_model(gauge, "waiting_sequences", "Sequences without.", lambda it: it.scheduler.waiting_count)
        yield by_model(gauge, "cache_tokens", "The cache's size.", lambda it: it.scheduler.pages.count * PAGE_TOKENS)
        yield by_model(gauge, "cache_used_tokens", "The part of it that sequences hold.", _used_tokens)
        waits = HistogramMetricFamily(f"{_PREFIX}first_token_seconds", "Time to the first token.", labels=["model"])
        for model, loop in loops.items():
            add_durations(waits, [model], loop.statistics.first_tokens)
        yield waits


def _used_tokens(loop: Loop) -> int:
    pages = loop.scheduler.pages
    return (pages.count - pages.available) * PAGE_TOKENS
