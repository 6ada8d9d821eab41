"""examples/usernetes on a whole rootless cluster: kubeadm, the scheduler, DRA claims and RDMA traffic."""

import json
import re
import shlex

import pytest

from tests.kubernetes.cluster import DEADLINE
from tests.kubernetes.examples import objects
from tests.usernetes.cluster import CHANNELS, JOBS_ADAPTERS, batch_job

pytestmark = [pytest.mark.guest, pytest.mark.on_request, pytest.mark.timeout(7200)]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The cluster is up, and its DRA driver has published its devices."""
    with batch_job(tmp_path_factory.mktemp("usernetes")) as job:
        script = job.start(f"{job.example}/job.sh sh -c 'echo the cluster is up; sleep infinity'")
        script.wait_for_output("the cluster is up", 4 * DEADLINE)
        job.sh("until kubectl get serviceaccount default; do sleep 2; done; kubectl apply -f driver.yaml")
        job.sh("until kubectl get resourceslice dra.net compute-domain.nvidia.com; do sleep 5; done")
        yield job


def status_of(job):
    return json.loads(job.in_node("vsysfs status --json"))


def allocated_to(job, pod):
    [claim] = job.get(f"pod {pod}")["status"]["resourceClaimStatuses"]
    allocation = job.get(f"resourceclaim {claim['resourceClaimName']}")["status"]["allocation"]
    [result] = allocation["devices"]["results"]
    return result["device"]


def test_the_driver_offers_only_the_jobs_adapters(job):
    assert set(job.sh("ls /sys/class/infiniband").split()) == JOBS_ADAPTERS | {"rxe1"}
    assert {device["name"] for device in job.get("resourceslice dra.net")["spec"]["devices"]} == JOBS_ADAPTERS


def test_each_pod_has_its_claimed_adapter_and_traffic_passes_also_after_a_crash(job):
    def pingpong():
        output = job.sh(f"GID_INDEX=1 {job.example}/pingpong.sh")
        print(output)
        assert re.search(r"^100 iters in", output, re.MULTILINE)
        return dict(re.findall(r"^(\w+) sees (.*)", output, re.MULTILINE))

    seen = pingpong()
    assert seen == {pod: allocated_to(job, pod) for pod in ("ping", "pong")}
    assert set(seen.values()) == JOBS_ADAPTERS

    worker = status_of(job)["pid"]
    job.in_node(f"kill -KILL {worker}")
    assert pingpong() == seen
    status = status_of(job)
    assert status["pid"] != worker and status["healthy"]
    job.sh("kubectl delete pod ping pong")


def test_a_pod_has_its_claimed_imex_channel_and_no_other(job):
    job.sh("kubectl apply -f channel.yaml; kubectl wait --for=condition=Ready --timeout=15m pod/channel")
    assert job.in_node(f"ls {CHANNELS}").split() == ["channel0", "channel1", "channel2"]
    assert job.sh(f"kubectl exec channel -- ls {CHANNELS}").split() == ["channel1"]
    assert job.sh("kubectl exec channel -- ls /sys/class/infiniband").split() == []


def test_the_dranet_example_gets_an_adapter_that_has_no_netdev(job):
    example = objects("dranet/rdma.yaml")
    example["Pod"]["spec"]["containers"][0]["image"] = "debian:12"  # the one that the node has
    listing = {"apiVersion": "v1", "kind": "List", "items": list(example.values())}
    job.sh(f"echo {shlex.quote(json.dumps(listing))} | kubectl apply -f -")
    job.sh("kubectl wait '--for=jsonpath={.status.phase}=Succeeded' --timeout=15m pod/one-adapter")
    assert len(JOBS_ADAPTERS.intersection(job.sh("kubectl logs one-adapter").split())) == 1
