"""Prometheus metrics for each version of each model. The labels are names from the folder, which no client chose."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from ..metrics import add_durations
from .repository import UNLOADED, Repository
from .served import Served

_LABELS = ["model", "version"]


class ModelMetrics(Collector):
    def __init__(self, models: Repository, others: Callable[[], Mapping[str, bool]]) -> None:
        """`others` says whether each model that another API serves has loaded."""
        self._models, self._others = models, others

    def collect(self) -> Iterator[Metric]:
        gauge, counter, histogram = GaugeMetricFamily, CounterMetricFamily, HistogramMetricFamily
        failed = gauge("tensorwire_model_load_failed", "1 if the model's files failed to load.", labels=["model"])
        pending = gauge("tensorwire_model_pending_requests", "Requests in flight.", labels=_LABELS)
        requests = counter("tensorwire_model_requests", "Requests that ended.", labels=[*_LABELS, "outcome"])
        rows = counter("tensorwire_model_inferences", "Rows that have run.", labels=_LABELS)
        batches = counter("tensorwire_model_executions", "Batches that have run.", labels=_LABELS)
        seconds = histogram("tensorwire_model_request_seconds", "Time from the queue to the outputs.", labels=_LABELS)
        waits = histogram("tensorwire_model_queue_seconds", "Time that requests wait for a batch.", labels=_LABELS)
        has_failed = {name: not is_loaded for name, is_loaded in self._others().items()}
        for model in self._models:
            is_failure = not isinstance(model, Served) and model.reason != UNLOADED
            has_failed[model.name] = has_failed.get(model.name) or is_failure
            if isinstance(model, Served):
                labels, statistics = [model.name, model.version], model.statistics
                pending.add_metric(labels, statistics.pending)
                for outcome, durations in (("success", statistics.successes), ("failure", statistics.failures)):
                    requests.add_metric([*labels, outcome], durations.read()[0][-1])
                rows.add_metric(labels, statistics.inferences)
                batches.add_metric(labels, statistics.executions)
                add_durations(seconds, labels, statistics.successes)
                add_durations(waits, labels, statistics.waits)
        for name, is_failure in has_failed.items():
            failed.add_metric([name], is_failure)
        yield from (failed, pending, requests, rows, batches, seconds, waits)
