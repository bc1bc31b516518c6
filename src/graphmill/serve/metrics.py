"""What /metrics tells Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from graphmill.serve.model_source import ModelSource
from graphmill.serve.workers import Workers

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PREFIX = "graphmill_serve_"
_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


class Metrics:
    def __init__(self, source: ModelSource, workers: Workers) -> None:
        self._source, self._workers, self._registry = source, workers, CollectorRegistry()
        registry = self._registry
        self._requests = Counter(
            f"{_PREFIX}requests", "Requests that were answered", ["route", "status"], registry=registry
        )
        self._seconds = Histogram(
            f"{_PREFIX}request_seconds",
            "From a request's headers to its answer",
            ["route"],
            registry=registry,
            buckets=_BUCKETS,
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def observe(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        source, version = self._source, self._source.version
        yield GaugeMetricFamily(f"{_PREFIX}ready", "1 once there is a model", int(version is not None))
        yield GaugeMetricFamily(f"{_PREFIX}pending", "Requests that wait or are computed", self._workers.pending)
        yield CounterMetricFamily(f"{_PREFIX}swaps", "Changes to another version of the stream", source.swaps)
        yield CounterMetricFamily(
            f"{_PREFIX}follow_failures", "Times that the stream could not be read", source.failures
        )
        if isinstance(version, int) and source.published_at:
            yield GaugeMetricFamily(f"{_PREFIX}version", "The stream's version that is served", version)
            yield GaugeMetricFamily(
                f"{_PREFIX}published_timestamp_seconds", "When that was published", source.published_at
            )
        recall = GaugeMetricFamily(f"{_PREFIX}index_recall", "An index's measured recall at 10", labels=["index"])
        for facts in source.context.indexes.facts():
            if facts.recall is not None:
                recall.add_metric([facts.name], facts.recall)
        yield recall
