"""Prometheus metrics. No label holds text that a client chose."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from tensorwire_engine.runtime.activity import SECONDS, Durations
from tensorwire_engine.runtime.engine import Engine
from tensorwire_engine.runtime.session import Session

from .sessions.leases import Leases

_BOUNDS = [*map(floatToGoString, SECONDS), "+Inf"]


class Metrics(Collector):
    """Not thread-safe: only the event loop uses it."""

    def __init__(self, engines: Callable[[], list[Engine]], leases: Leases, *others: Collector) -> None:
        self._engines = engines
        self._leases = leases
        self._received_bytes = self._sent_bytes = 0
        self._registry = registry = CollectorRegistry()
        self._requests = Counter[tuple[str, int]]()
        self._seconds = defaultdict[str, Durations](Durations)
        for collector in (self, *others):
            registry.register(collector)

    def record(self, route: str, status: int, seconds: float, received_bytes: int, sent_bytes: int) -> None:
        self._requests[route, status] += 1
        self._seconds[route].add(seconds)
        self._received_bytes += received_bytes
        self._sent_bytes += sent_bytes

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        gauge, counter, by_engine = GaugeMetricFamily, CounterMetricFamily, self._by_engine
        yield from self._by_route()
        yield counter("tensorwire_received_bytes", "Bytes in request bodies.", self._received_bytes)
        yield counter("tensorwire_sent_bytes", "Bytes in response bodies.", self._sent_bytes)
        yield by_engine(gauge, "sessions", "Open sessions.", lambda engine: len(self._sessions_on(engine)))
        yield by_engine(gauge, "queued_requests", "Unfinished requests.", lambda engine: engine.activity.queued)
        yield self._durations("queue_wait", "Time that requests wait to start.", lambda it: it.activity.waits)
        yield self._device_seconds()
        yield by_engine(gauge, "memory_used_bytes", "Memory in use.", lambda engine: engine.pool.used_bytes)
        yield by_engine(gauge, "memory_idle_bytes", "Memory kept for reuse.", lambda engine: engine.pool.idle_bytes)
        yield by_engine(gauge, "memory_limit_bytes", "The memory limit.", lambda engine: engine.pool.limit)
        yield by_engine(counter, "memory_allocations", "Device allocations.", lambda engine: engine.pool.allocations)
        yield by_engine(gauge, "scratchpad_bytes", "The scratchpads of all streams.", self._scratchpad_bytes)
        yield by_engine(gauge, "cache_size", "Primitives in the cache.", _cache("size"))
        for event in ("hits", "misses", "evictions"):
            yield by_engine(counter, f"cache_{event}", f"The primitive cache's {event}.", _cache(event))
        yield self._durations("build", "Time to compile a primitive.", lambda engine: engine.activity.builds)

    def _by_route(self) -> Iterator[Metric]:
        requests = CounterMetricFamily("tensorwire_requests", "Requests answered.", labels=["route", "status"])
        for (route, status), count in self._requests.items():
            requests.add_metric([route, str(status)], count)
        help = "Time from a request to its last byte."
        seconds = HistogramMetricFamily("tensorwire_request_seconds", help, labels=["route"])
        for route, durations in self._seconds.items():
            add_durations(seconds, [route], durations)
        yield from (requests, seconds)

    def _by_engine(
        self, family: type[GaugeMetricFamily | CounterMetricFamily], name: str, help: str, read: Callable[[Engine], int]
    ) -> Metric:
        metric = family(f"tensorwire_{name}", help, labels=["engine"])
        for engine in self._engines():
            metric.add_metric([engine.id], read(engine))
        return metric

    def _durations(self, name: str, help: str, of: Callable[[Engine], Durations]) -> Metric:
        metric = HistogramMetricFamily(f"tensorwire_{name}_seconds", help, labels=["engine"])
        for engine in self._engines():
            add_durations(metric, [engine.id], of(engine))
        return metric

    def _device_seconds(self) -> Metric:
        metric = CounterMetricFamily("tensorwire_device_seconds", "Time in primitives.", labels=["engine", "kind"])
        for engine in self._engines():
            for kind, seconds in engine.activity.device_seconds().items():
                metric.add_metric([engine.id, kind], seconds)
        return metric

    def _sessions_on(self, engine: Engine) -> list[Session]:
        return [lease.session for lease in self._leases if lease.session.engine is engine]

    def _scratchpad_bytes(self, engine: Engine) -> int:
        streams = (stream for session in self._sessions_on(engine) for stream in session.streams().values())
        return sum(stream.scratchpad_bytes for stream in streams)


def add_durations(metric: HistogramMetricFamily, labels: list[str], durations: Durations) -> None:
    counts, total = durations.read()
    metric.add_metric(labels, list(zip(_BOUNDS, counts, strict=True)), total)


def _cache(statistic: str) -> Callable[[Engine], int]:
    return lambda engine: engine.cache.statistics()[statistic]
