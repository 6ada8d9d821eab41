"""What Helm makes of the chart. test_kubelet.py runs it."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tests.kubernetes.chart import CHART, chart_tool
from tests.kubernetes.examples import objects
from tests.support.needs import topologies_dir
from vsysfs.oci.container import Container
from vsysfs.policy.file.load import load_policy
from vsysfs.policy.selection.matching import first_match

SAMPLES = sorted(Path(__file__).parents[2].glob("policies/*.yaml"))
EVERYTHING = "--set=podMonitor.enabled=true,alerts.enabled=true,audit=true"
NO_SKIPS = "--set=skipNamespaces=null,skipNamespacesWithoutDevices=null"


def helm(*args):
    options = ["--namespace=kube-system", "--set=image.repository=vsysfs"]
    return subprocess.run([chart_tool("helm"), args[0], *options, *args[1:]], capture_output=True, text=True)


def render(*args):
    """The chart's objects, by kind."""
    result = helm("template", "vsysfs", CHART, *args)
    assert result.returncode == 0, result.stderr
    assert all("policy.schema.json" in line for line in result.stderr.splitlines())  # Helm reports each link
    return {document["kind"]: document for document in YAML(typ="safe").load_all(result.stdout)}


def policy_of(rendered, folder):
    """The policy as the daemon reads it from its volume."""
    for name, text in rendered["ConfigMap"]["data"].items():
        (folder / name).write_text(text)
    return load_policy(folder / "policy.yaml")


def pod_of(rendered):
    return rendered["DaemonSet"]["spec"]["template"]


def test_helm_lint_passes():
    result = helm("lint", "--strict", CHART, EVERYTHING)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_example_manifest_is_the_chart_on_every_node_with_no_metrics():
    chart, example = render("--set=affinity=null,metrics.enabled=false"), objects("kubernetes/vsysfs.yaml")
    pod = pod_of(chart)
    del pod["metadata"]["annotations"], pod["spec"]["containers"][0]["imagePullPolicy"]
    for labels in (pod["metadata"]["labels"], chart["DaemonSet"]["spec"]["selector"]["matchLabels"]):
        del labels["app.kubernetes.io/instance"]
    for data in (chart["ConfigMap"]["data"], example["ConfigMap"]["data"]):
        data["policy.yaml"] = YAML(typ="safe").load(data["policy.yaml"])
    assert chart == example


@pytest.mark.parametrize(
    "given", [[], ['--set-json=policy={"views": [{"name": "all", "match": {"privileged": true}}]}']]
)
def test_the_operators_are_skipped_whatever_the_policy(tmp_path, given):
    policy = policy_of(render(*given), tmp_path)
    for namespace, skipped in {
        "gpu-operator": True,
        "nvidia-network-operator": True,
        "default": False,
    }.items():
        view = first_match(policy, Container("id", namespace=namespace, privileged=True))
        assert bool(view and view.skip) == skipped


def test_kube_systems_pods_are_skipped_if_they_have_no_device_and_there_is_no_limit(tmp_path):
    def is_skipped(*values, **facts):
        view = first_match(policy_of(render(*values), tmp_path), Container("id", **facts))
        return bool(view and view.skip)

    assert is_skipped(namespace="kube-system")
    assert not is_skipped(namespace="kube-system", has_devices=True)
    assert not is_skipped("--set=policy.limit.gpus=0", namespace="kube-system")


def test_a_misspelled_key_in_a_file_is_refused(tmp_path):
    (tmp_path / "site.yaml").write_bytes(
        b"\xef\xbb\xbfversion: 1\r\nviews:\r\n  - name: a\r\n    gpu: all\r\n"
    )
    result = helm("template", "vsysfs", CHART, f"--set-file=policy={tmp_path}/site.yaml")
    assert result.returncode and "policy.views[0].gpu: unknown key" in result.stderr


def test_the_usual_values_reach_the_daemon_set():
    rendered = render(
        "--set=podLabels.team=hpc,image.digest=sha256:abc,serviceAccount.create=true",
        "--set=extraArgs={--nri-socket,/var/run/nri/other.sock},updateStrategy.type=OnDelete",
    )
    pod = pod_of(rendered)
    [container] = pod["spec"]["containers"]
    assert pod["metadata"]["labels"]["team"] == "hpc"
    assert container["image"] == "vsysfs@sha256:abc"
    assert container["args"][2:] == ["--nri-socket", "/var/run/nri/other.sock"]
    assert pod["spec"]["serviceAccountName"] == rendered["ServiceAccount"]["metadata"]["name"] == "vsysfs"
    assert rendered["DaemonSet"]["spec"]["updateStrategy"] == {"type": "OnDelete"}


def test_null_takes_the_pods_labels_back():
    assert render("--set=podLabels=null,podAnnotations=null,extraArgs=null") == render()


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_a_policy_file_comes_through_unchanged(tmp_path, sample):
    policy = policy_of(render(f"--set-file=policy={sample}", NO_SKIPS), tmp_path)
    assert dict(policy) == dict(load_policy(sample))


def test_audit_and_topology_reach_the_policy_and_roll_the_pods(tmp_path):
    topology = topologies_dir() / "oci-H100-topology.xml"
    plain, audit, guided = render(), render("--set=audit=true"), render(f"--set-file=topology={topology}")
    assert (policy_of(plain, tmp_path).audit, policy_of(audit, tmp_path).audit) == (False, True)
    assert policy_of(guided, tmp_path).topology.path.read_text() == topology.read_text()
    assert len({str(pod_of(each)["metadata"]) for each in (plain, audit, guided)}) == 3


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("--set=image.repository=", "set image.repository"),
        ("--set=adit=true", "adit"),
        ("--set=podMonitor.enabled=true,metrics.enabled=false", "needs metrics.enabled"),
        ("--set-literal=policy=views: [", "policy: "),
        ("--set-literal=policy=views: [{name: a, match: {labels: {v: 1.10}}}]", "reads as 1.1 in quotes"),
        ("--set=policy.unmached=skip", "policy.unmached: unknown key; allowed: audit, "),
        ("--set=policy.views[0].name=a,policy.views[0].rdma.neerest=1", "views[0].rdma.neerest: unknown key"),
        ("--set-literal=policy=views: [{name: a, mach: {}}]", "policy.views[0].mach: unknown key"),
        (
            "--set-literal=policy=limit: {gpus: {from: slrum}}",
            'policy.limit.gpus.from: "slrum" is not allowed',
        ),
        ("--set-literal=policy=views: [{match: {}}]", "policy.views[0].name: is missing"),
        ("--set=image.digest=latest", "digest"),
        ("--set=serviceAccount=null", "missing property 'serviceAccount'"),
        ("--set=updateStrategy=null", "missing property 'updateStrategy'"),
    ],
)
def test_a_mistake_is_named(argument, words):
    result = helm("template", "vsysfs", CHART, argument)
    assert result.returncode and words in result.stderr


@pytest.mark.parametrize(
    ("ip", "address"), [("192.0.2.1", "192.0.2.1:9000"), ("2001:db8::1", "[2001:db8::1]:9000")]
)
def test_the_pod_monitor_finds_the_port_that_the_pod_cannot_declare(ip, address):
    rendered = render(EVERYTHING, "--set=metrics.port=9000")
    [container] = pod_of(rendered)["spec"]["containers"]
    assert "ports" not in container and container["args"][-1].endswith(":9000")
    monitor = rendered["PodMonitor"]["spec"]
    assert monitor["selector"]["matchLabels"] == pod_of(rendered)["metadata"]["labels"]
    rules = [rule for rule in monitor["podMetricsEndpoints"][0]["relabelings"] if "regex" in rule]
    assert [r["replacement"].replace("${1}", ip) for r in rules if re.fullmatch(r["regex"], ip)] == [address]


def test_each_alert_fires_for_its_own_node_alone(tmp_path):
    rules = render(EVERYTHING)["PrometheusRule"]["spec"]
    # For each node, a series with a value every minute. The last node's pod was replaced by an update.
    series = [
        ("VsysfsDown", "up{", "0x20"),
        ("VsysfsProblems", "vsysfs_problems{", "1x20"),
        ("VsysfsContainersWithoutView", 'vsysfs_containers_total{outcome="missed",', "0x10 1x10"),
        ("VsysfsWorkerReplaced", "vsysfs_worker_replacements_total{", "0x10 1x10"),
        ("well", "up{", "1x20"),
        ("well", 'up{pod="old",', "0x20"),
        ("well", "vsysfs_problems{", "0x17 1x3"),
        ("well", 'vsysfs_containers_total{outcome="attached",', "0+1x20"),
    ]
    firing = [
        {"labels": f'{{alertname="{name}",node="{name}"}}', "value": 1}
        for name, _, _ in series
        if name != "well"
    ]
    test = {
        "interval": "1m",
        "input_series": [
            {"series": f'{start}job="kube-system/vsysfs",node="{node}"}}', "values": values}
            for node, start, values in series
        ],
        "promql_expr_test": [
            {
                "expr": 'sum by (alertname, node) (ALERTS{alertstate="firing"})',
                "eval_time": "20m",
                "exp_samples": firing,
            }
        ],
    }
    (tmp_path / "rules.yaml").write_text(json.dumps(rules))
    (tmp_path / "test.yaml").write_text(json.dumps({"rule_files": ["rules.yaml"], "tests": [test]}))
    command = [chart_tool("promtool"), "test", "rules", tmp_path / "test.yaml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
