"""The metrics of `audit: true`."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from vsysfs.base.text import printable
from vsysfs.daemon.status import WorkerStatus
from vsysfs.policy.summary import devices_in


def audit_metrics(status: WorkerStatus) -> Iterator[Metric]:
    yield GaugeMetricFamily("vsysfs_audit", "1 if the policy only audits", status.about()["audit"])
    audited = CounterMetricFamily(
        "vsysfs_audited", "Containers, by what the policy would do", labels=["would"]
    )
    for would in ("keep", "lose", "break", "refuse"):
        audited.add_metric([would], status.records.counts[f"would {would}"])
    yield audited
    devices = GaugeMetricFamily(
        "vsysfs_audit_device",
        "A device that a running container would get, or was granted and would lose",
        labels=["id", "name", "device", "would"],
    )
    for container in status.containers(status.records)["audited"]:
        if not container["refusal"]:
            lost = [loss["device"] for loss in container["lost"]]
            who = [printable(container["id"]), printable(container["name"])]
            for would, names in (("get", devices_in(container)), ("lose", lost)):
                for name in names:
                    devices.add_metric([*who, name, would], 1)
    yield devices
