"""Prometheus metrics. Counters start again with each worker."""

import socket
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from vsysfs.base.errors import Failure, describe
from vsysfs.daemon.audit_metrics import audit_metrics
from vsysfs.daemon.machine import Machine
from vsysfs.daemon.status import WorkerStatus
from vsysfs.fs.operations import Filesystem


@dataclass(eq=False)
class Metrics(Collector):
    _status: WorkerStatus
    _filesystem: Filesystem
    _machine: Machine
    _replacements: int

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("vsysfs_views", "Views that are being served", len(self._filesystem.views))
        yield GaugeMetricFamily(
            "vsysfs_problems", "Problems that `status` lists", len(self._status.problems.current())
        )
        yield CounterMetricFamily("vsysfs_requests", "Filesystem requests", self._filesystem.requests)
        yield CounterMetricFamily("vsysfs_scans", "Scans of the host", self._machine.scans)
        yield CounterMetricFamily(
            "vsysfs_worker_replacements", "Workers that died or hung", self._replacements
        )
        containers = CounterMetricFamily("vsysfs_containers", "Containers, by outcome", labels=["outcome"])
        for outcome in ("attached", "skipped", "refused", "failed", "missed", "detached", "audited"):
            containers.add_metric([outcome], self._status.records.counts[outcome])
        yield containers
        yield from audit_metrics(self._status)

    def serve(self, address: str) -> socket.socket:
        """Start serving in a thread, and return the socket that listens. Raises Failure."""
        host, _, port = address.rpartition(":")
        collectors = CollectorRegistry()
        collectors.register(self)
        ProcessCollector(registry=collectors)
        try:
            return start_http_server(int(port), host.strip("[]") or "127.0.0.1", collectors)[0].socket
        except OSError as error:
            raise Failure(f"cannot serve metrics on {address}: {describe(error)}") from None
