"""`/metrics`, in Prometheus's format."""

from collections.abc import Iterator

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from modelbay.server.catalog import Catalog

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600)


class Metrics(Collector):
    """The front process's own counters, and a collector of those that the workers report."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._registry = registry = prometheus.CollectorRegistry()
        registry.register(self)
        prometheus.ProcessCollector(registry=registry)
        self._requests = prometheus.Counter(
            "modelbay_requests",
            "Finished requests, by how they ended; 499 means that the client left.",
            ["model", "route", "status"],
            registry=registry,
        )
        self._duration = prometheus.Histogram(
            "modelbay_request_seconds",
            "From a successful request's arrival to the end of its reply.",
            ["model", "route"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.first_chunk = prometheus.Histogram(
            "modelbay_first_chunk_seconds",
            "From a streamed request's arrival to its first chunk.",
            ["model"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.refused_keys = prometheus.Counter(
            "modelbay_refused_keys", "Requests with a missing or wrong API key.", registry=registry
        )
        self.refused_connections = prometheus.Counter(
            "modelbay_refused_connections", "Connections past the limit.", registry=registry
        )
        self.reloads = prometheus.Counter(
            "modelbay_reloads", "Reloads after SIGHUP.", ["outcome"], registry=registry
        )
        for outcome in ("done", "failed"):
            self.reloads.labels(outcome)

    def count(self, model: str, route: str, status: int, seconds: float) -> None:
        self._requests.labels(model, route, status).inc()
        if status == 200:
            self._duration.labels(model, route).observe(seconds)

    def text(self) -> bytes:
        return prometheus.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        values = {model.model.name: model.metrics() for model in self._catalog.models}
        for name in sorted({name for own in values.values() for name in own}):
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"modelbay_{name}", name.replace("_", " "), labels=["model"])
            for model, own in values.items():
                if name in own:
                    family.add_metric([model], own[name])
            yield family
        yield GaugeMetricFamily(
            "modelbay_buffered_bytes",
            "Large bodies and unread replies that the front process holds.",
            self._catalog.quota.used,
        )
        routed = CounterMetricFamily(
            "modelbay_replica_requests", "Requests sent to a replica.", labels=["model", "replica"]
        )
        for served in self._catalog.models:
            for number, replica in enumerate(served.supervisors, 1):
                routed.add_metric([served.model.name, str(number)], replica.requests)
        yield routed
