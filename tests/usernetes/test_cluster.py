"""examples/usernetes on a whole rootless cluster: kubeadm, the scheduler, DRA claims and RDMA traffic."""

import json
import re
import shlex

import pytest

from tests.kubernetes.cluster import DEADLINE
from tests.kubernetes.examples import objects
from tests.support.guides import examples
from tests.usernetes.cluster import CHANNELS, JOBS_ADAPTERS, batch_job

pytestmark = [pytest.mark.guest, pytest.mark.on_request, pytest.mark.timeout(7200)]


SBATCH, RESULT = examples("usernetes.md", "Run a cluster, and check it")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The guide's job has run its command. Its cluster stays up until the tests are done."""
    with batch_job(tmp_path_factory.mktemp("usernetes")) as job:
        _, _, _, program, *shell, command = shlex.split(SBATCH.command.replace("$example", str(job.example)))
        command = f"({command}) >result && echo the job waits && until [ -e done ]; do sleep 2; done"
        script = job.start(shlex.join([program, *shell, command]))
        script.wait_for_output("the job waits", 4 * DEADLINE)
        yield job
        job.sh("touch done")
        script.wait(DEADLINE)
        assert job.sh("podman ps --all --quiet") == ""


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
    def adapters_in(output):
        print(output)
        assert re.search(r"^100 iters in", output, re.MULTILINE)
        return dict(re.findall(r"^(\w+) sees (.*)", output, re.MULTILINE))

    seen = adapters_in(job.sh(RESULT.command))
    assert seen == {pod: allocated_to(job, pod) for pod in ("ping", "pong")}
    assert set(seen.values()) == JOBS_ADAPTERS

    worker = status_of(job)["pid"]
    job.in_node(f"kill -KILL {worker}")
    assert adapters_in(job.sh(f"{job.example}/pingpong.sh")) == seen
    status = status_of(job)
    assert status["pid"] != worker and status["healthy"]
    job.sh("kubectl delete pod ping pong")


def test_a_pod_has_its_claimed_imex_channel_and_no_other(job):
    job.sh("kubectl apply -f channel.yaml; kubectl wait --for=condition=Ready --timeout=15m pod/channel")
    assert job.in_node(f"ls {CHANNELS}").split() == ["channel0", "channel1", "channel2"]
    assert job.sh(f"kubectl exec channel -- ls {CHANNELS}").split() == ["channel1"]
    assert job.sh("kubectl exec channel -- ls /sys/class/infiniband").split() == []
    [view] = [view for view in status_of(job)["views"] if view["name"] == "default/channel/main"]
    assert view["imex_channels"] == [1]


def test_the_dranet_example_gets_an_adapter_that_has_no_netdev(job):
    example = objects("dranet/rdma.yaml")
    # The node has only this image. Our driver works by CDI, so the container must name the claim.
    example["Pod"]["spec"]["containers"][0].update(
        image="debian:12", resources={"claims": [{"name": "adapter"}]}
    )
    listing = {"apiVersion": "v1", "kind": "List", "items": list(example.values())}
    job.sh(f"echo {shlex.quote(json.dumps(listing))} | kubectl apply -f -")
    job.sh("kubectl wait '--for=jsonpath={.status.phase}=Succeeded' --timeout=15m pod/one-adapter")
    assert len(JOBS_ADAPTERS.intersection(job.sh("kubectl logs one-adapter").split())) == 1
