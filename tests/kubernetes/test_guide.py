"""Runs the commands of docs/kubernetes.md that need no cluster. test_kubelet.py installs the chart in one."""

import shlex
import subprocess
import sys

from tests.kubernetes import dranet
from tests.kubernetes.chart import chart_tool
from tests.kubernetes.examples import command_of
from tests.support.containerd import NRI_SOCKET, Containerd
from tests.support.cri_views import nodes_for, nri_daemon
from tests.support.guides import ROOT, examples


def render(command):
    """Run a Helm command as `helm template`, which takes the same arguments and asks no cluster."""
    _, _, *args = shlex.split(command.replace("--reuse-values", "--set image.repository=vsysfs"))
    return subprocess.run([chart_tool("helm"), "template", *args], cwd=ROOT, capture_output=True, text=True)


def test_the_chart_installs_the_image_that_was_pushed():
    commands = [e.command.replace("$REGISTRY", "example.org") for e in examples("kubernetes.md", "Install")]
    build, push, install, _ = commands
    image = shlex.split(push)[-1]
    assert image in shlex.split(build)
    assert f'image: "{image}"' in render(install).stdout


def test_a_misspelled_policy_is_refused():
    [example] = examples("kubernetes.md", "Change the settings")
    result = render(example.command)
    assert result.returncode
    example._replace(shown=f"...{example.shown}...").check(result.stderr)


def test_the_pod_that_checks_the_result(node, h100):
    apply, logs = examples("kubernetes.md", "Check the result")
    runtime = Containerd(node).start()
    nri_daemon(node, host=h100)
    plugin = node.popen([sys.executable, dranet.PROGRAM, NRI_SOCKET, h100 / "sys"], stdout=subprocess.PIPE)
    assert "Synchronize\n" in iter(plugin.stdout.readline, "")
    pod = runtime.pod(annotations={dranet.CLAIM: "mlx5_3"})
    logs.check(pod.create(first=command_of(apply.command.partition("examples/")[2])).start().first_output())


def test_finding_why_a_pod_lacks_an_adapter(node, h100):
    runtime = Containerd(node).start()
    daemon = nri_daemon(node, "--policy", ROOT / "policies/kubernetes-shared-rdma.yaml", host=h100)
    runtime.pod(name="train").create(devices=nodes_for([5], [2, 3])).start()
    _, *questions = examples("kubernetes.md", "Find why a pod lacks an adapter")
    for example in questions:
        example.check(daemon.cli(*example.command.partition(" -- vsysfs ")[2].split()).stdout)
