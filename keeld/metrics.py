"""Metrics, gathered at scrape time from each component's `statistics()`.

No label names a tenant, session or run, so the number of series stays fixed.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

_BUCKETS = (0.005, 0.025, 0.1, 0.5, 2.5, 10, 60)


def counter(help: str, label: str | None = None) -> Any:
    """A field of a statistics dataclass. With `label`, its value maps label values to numbers."""
    return dataclasses.field(metadata={"family": CounterMetricFamily, "help": help, "label": label})


def gauge(help: str, label: str | None = None) -> Any:
    return dataclasses.field(metadata={"family": GaugeMetricFamily, "help": help, "label": label})


class Metrics:
    def __init__(self) -> None:
        self._sources: dict[str, Callable[[], Any]] = {}
        self._registry = prometheus_client.CollectorRegistry()
        self._registry.register(self)
        prometheus_client.ProcessCollector(registry=self._registry)
        self._latency = prometheus_client.Histogram(
            "keeld_http_response_seconds",
            "Time until the head of the reply, by route and status class",
            ["route", "status"],
            buckets=_BUCKETS,
            registry=self._registry,
        )
        self._series: dict[tuple[str, int], prometheus_client.Histogram] = {}

    def add(self, name: str, statistics: Callable[[], Any]) -> None:
        self._sources[name] = statistics

    def observe(self, route: str, status: int, seconds: float) -> None:
        if (route, status) not in self._series:  # looking a series up by its labels is slow
            self._series[route, status] = self._latency.labels(route, f"{status // 100}xx")
        self._series[route, status].observe(seconds)

    def snapshot(self) -> dict[str, dict[str, Any]]:
        return {name: dataclasses.asdict(source()) for name, source in self._sources.items()}

    def text(self) -> bytes:
        """The Prometheus text format, version 0.0.4."""
        return prometheus_client.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        for name, source in self._sources.items():
            statistics = source()
            for field in dataclasses.fields(statistics):
                value, label = getattr(statistics, field.name), field.metadata["label"]
                family = field.metadata["family"](
                    f"keeld_{name}_{field.name}",
                    field.metadata["help"],
                    labels=[label] * bool(label),
                )
                for key, number in value.items() if label else [(None, value)]:
                    family.add_metric([key] * bool(label), float(number))
                yield family
