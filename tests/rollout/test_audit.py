"""With `audit: true` the daemon says what it would do, and a container is like one that never met it."""

import json

import pytest

from tests.containers.rig import PODMAN, ROOTLESS_PODMAN, RUNC, has_view, on
from tests.daemon.test_health import SCRAPE
from tests.rollout.looks import look, on_request, status_of
from tests.support.containerd import Containerd
from tests.support.containers import StartFailed, vsysfs_hooks
from tests.support.cri_views import nodes_for, nri_daemon, seen_by, view_of, wait_for_nri
from tests.support.daemon import Daemon
from tests.support.sandbox import VSYSFS

POLICY = """\
views:
  - {name: idle, match: {has_devices: false}, skip: true}
  - {name: typo, match: {annotations: {typo: "*"}}, rdma: [mlx5_99]}
  - {name: near, match: {}, gpus: [2], rdma: nearest}
"""
AUDIT = POLICY + "audit: true\n"
GRANT = "views: [{name: lent, match: {}, grant: true, gpus: [5], rdma: nearest}]\naudit: true"


def everything(container):
    """All that a view changes: what shows, the mounts, and the variables."""
    names = container.sh("tr '\\0' '\\n' </proc/1/environ | cut -d= -f1 | sort")
    return look(container), sorted(container.sh("cut -d ' ' -f 5 /proc/1/mountinfo").split()), names


def audited(daemon):
    return {container["id"]: container for container in status_of(daemon)["audited"]}


@on(RUNC, PODMAN, on_request(ROOTLESS_PODMAN))
def test_it_changes_nothing_and_tells_what_would_be_lost(sandbox, engine, make_engine, devices, h100):
    options = {"user": engine.user, "prefix": engine.daemon_prefix}
    daemon = Daemon(sandbox, "--metrics", "9479", host=h100, policy=AUDIT, **options)
    nodes, file = devices.nodes([2, 3], ["mlx5_2", "mlx5_7"]), daemon.policy_file
    job, plain = engine.start(devices=nodes), make_engine({}).start(devices=nodes)
    typo, idle = engine.start(devices=nodes, annotations={"typo": "yes"}), engine.start()

    assert everything(job) == everything(typo) == everything(plain)
    gpu, port = f"{file}:4: gpus: not in the list [2]", f"{file}:4: rdma: not among the nearest to its GPUs"
    assert f"audit: would get GPU2 mlx5_2; would lose GPU3 ({gpu}); would lose mlx5_7 ({port})" in daemon.log
    metrics = sandbox.run(["python3", "-c", SCRAPE]).stdout.splitlines()
    status = status_of(daemon)
    would, refused = status["audited"]
    assert {
        "vsysfs_audit 1.0",
        'vsysfs_containers_total{outcome="audited"} 2.0',
        'vsysfs_containers_total{outcome="refused"} 0.0',
        'vsysfs_audited_total{would="lose"} 1.0',
        'vsysfs_audited_total{would="refuse"} 1.0',
        f'vsysfs_audit_device{{device="mlx5_7",id="{job.id}",name="{would["name"]}",would="lose"}} 1.0',
        f'vsysfs_audit_device{{device="GPU2",id="{job.id}",name="{would["name"]}",would="get"}} 1.0',
    } <= set(metrics)
    assert (status["audit"], status["views"]) == (True, [])
    assert (would["id"], would["gpu_names"], would["adapters"]) == (job.id, ["GPU2"], ["mlx5_2"])
    assert would["lost"] == [{"device": "GPU3", "reason": gpu}, {"device": "mlx5_7", "reason": port}]
    assert refused["id"] == typo.id and "mlx5_99" in refused["refusal"]
    assert [container["id"] for container in status["skipped"]] == [idle.id]
    explained = json.loads(daemon.cli("explain", "mlx5_7", "--container", job.id, "--json").stdout)
    assert explained["reason"].startswith("audit only: ") and port in explained["reason"]

    daemon.reload(POLICY)

    assert devices.seen_by(engine.start(devices=nodes)) == devices.only([2], ["mlx5_2"])
    with pytest.raises(StartFailed, match=r"mlx5_99|hook"):
        engine.start(devices=nodes, annotations={"typo": "yes"})
    assert not has_view(job)


@on(PODMAN)
def test_podman_gets_no_grant(kind, make_engine, serve):
    daemon = serve(GRANT)
    job = make_engine(vsysfs_hooks(stages=("precreate", "createRuntime", "poststop"))).start()

    assert everything(job) == everything(make_engine({}).start())
    assert [audited(daemon)[job.id][key] for key in ("gpu_names", "adapters")] == [["GPU5"], ["mlx5_5"]]


@pytest.mark.on_request
def test_what_the_daemon_cannot_read_starts_too(engine, serve, devices):
    daemon = serve(AUDIT)

    container = engine.start(lambda config: config.update(pad=[0] * 600_000), devices=devices.nodes([2]))

    assert not has_view(container) and "commas and brackets" in daemon.log


def test_pods_under_nri(node, h100):
    runtime, nodes = Containerd(node).start(), nodes_for([5, 7], [2, 7])
    plain = runtime.run(devices=nodes)
    lent = "  - {name: lent, match: {namespace: lent}, grant: true, gpus: [5]}\n"
    daemon = nri_daemon(node, host=h100, policy=AUDIT.replace("views:\n", f"views:\n{lent}"))
    job, typo = runtime.run(devices=nodes), runtime.run(devices=nodes, annotations={"typo": "yes"})
    borrower = runtime.run(namespace="lent")

    assert everything(job) == everything(typo) == everything(plain)
    assert not {name for name in borrower.ls("/dev") if name.startswith("nvidia")}
    found = audited(daemon)
    for pod in (plain, job):  # the first ran before the daemon did
        assert [loss["device"] for loss in found[pod.id]["lost"]] == ["GPU3", "mlx5_7"]
    assert "mlx5_99" in found[typo.id]["refusal"] and found[borrower.id]["gpu_names"] == ["GPU5"]

    daemon.reload(POLICY)
    daemon.cli("restart")
    wait_for_nri(daemon, 2)

    enforced, idle = runtime.run(devices=nodes), runtime.run()
    assert seen_by(enforced) == view_of([5], [2])
    assert enforced.sh("echo $SYSTEMD_DEVICE_VERIFY_SYSFS") == "0\n"
    status = status_of(daemon)
    listed = [{container["id"] for container in status[key]} for key in ("views", "audited", "skipped")]
    assert listed == [{enforced.id}, set(found), {idle.id}]
    assert [problem for problem in status["problems"] if "view 'typo'" not in problem] == []


def test_run_gives_no_view(sandbox, h100):
    policy = sandbox.folder / "policy.yaml"
    policy.write_text("views: [{name: a, gpus: [2], rdma: nearest}]\naudit: true")

    result = sandbox.run([VSYSFS, "run", policy, "--host", h100, "--", "cat", "/proc/self/mountinfo"])

    assert result.stdout.splitlines() == sandbox.sh("cat /proc/self/mountinfo").splitlines()
    assert "would get GPU2 mlx5_2" in result.stderr


@on(RUNC)
def test_a_variable_that_names_only_hidden_adapters_is_reported(sandbox, engine, devices, h100):
    text, env = "views: [{name: a, match: {}, gpus: [2], rdma: [mlx5_2]}]", {"NCCL_IB_HCA": "mlx5_7"}
    warning = "NCCL_IB_HCA='mlx5_7' selects only adapters that the view lacks"
    daemon = Daemon(sandbox, host=h100, policy=text)
    engine.start(devices=devices.nodes([2], ["mlx5_2", "mlx5_7"]), env=env)
    assert warning in daemon.log and warning in daemon.cli("status").stdout

    run = [VSYSFS, "run", daemon.policy_file, "--host", h100, "--", "true"]
    assert sandbox.run(run, env=env).stderr.count("NCCL_IB_HCA") == 1
    daemon.policy_file.write_text(f"{text}\naudit: true")
    assert "it would break: NCCL_IB_HCA" in " ".join(sandbox.run(run, env=env).stderr.split())


def test_install_warns_that_a_dead_daemon_would_stop_containers(sandbox):
    policy = sandbox.folder / "policy.yaml"
    policy.write_text(AUDIT)
    argv = [VSYSFS, "install", "crio", "--dry-run", "--policy", policy]
    assert "add --on-error skip" in sandbox.run(argv).stdout
    assert "add --on-error skip" not in sandbox.run([*argv, "--on-error", "skip"]).stdout
