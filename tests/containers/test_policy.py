"""A policy narrows what the runtime granted, and chooses which containers it applies to."""

import shutil

import pytest

from tests.containers.rig import CRUN, PODMAN, ROOTLESS_PODMAN, ROOTLESS_RUNC, RUNC, has_view, on
from tests.support.containers import StartFailed, vsysfs_hooks
from tests.support.daemon import Daemon

RAILS = [f"mlx5_{number}" for number in range(8)]
NAMESPACE = "io.kubernetes.cri.sandbox-namespace"
NEAREST = "version: 1\nviews: [{name: near, match: {}, rdma: nearest}]"


@on(RUNC, CRUN, ROOTLESS_RUNC, PODMAN, ROOTLESS_PODMAN)
def test_nearest_leaves_the_adapters_of_the_granted_gpus(engine, serve, devices):
    serve(NEAREST)

    container = engine.start(devices=devices.nodes([2, 3], RAILS))

    assert devices.seen_by(container) == devices.only([2, 3], ["mlx5_2", "mlx5_3"])
    dropped, _ = devices.nodes(rdma=["mlx5_4"])
    assert "No such file" in container.exec(["cat", dropped], check=False).stderr


def test_nearest_keeps_a_far_adapter_that_is_the_only_one(engine, serve, devices):
    serve(NEAREST)
    container = engine.start(devices=devices.nodes([2, 3], ["mlx5_7"]))
    assert devices.seen_by(container) == devices.only([2, 3], ["mlx5_7"])


def test_variables_and_annotations_only_narrow(engine, serve, devices):
    serve("""
        version: 1
        views:
          - {name: all, match: {annotations: {want: all}}, gpus: all, rdma: all}
          - {name: named, match: {annotations: {want: named}}, gpus: [0, 1], rdma: [mlx5_0, mlx5_1]}
          - {name: nhd, match: {annotations: {want: nhd}}, gpus: {from: nhd}}
          - {name: env, match: {}, gpus: {from: env}}
    """)

    def seen(gpus, **spec):
        return devices.seen_by(engine.start(devices=devices.nodes(gpus, ["mlx5_1"]), **spec))

    granted = devices.only([1], ["mlx5_1"])
    assert seen([1], annotations={"want": "all"}) == granted
    assert seen([1], annotations={"want": "named"}) == granted
    claims = {f"sigproc.viasat.io/nhd_gpu_devices.nvidia{minor}": str(minor) for minor in range(8)}
    assert seen([1], annotations={"want": "nhd", **claims}) == granted
    assert seen([1], env={"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_MOFED": "enabled"}) == granted
    assert (
        seen([1, 2], env={"NVIDIA_VISIBLE_DEVICES": f"{devices.gpus[1].uuid},{devices.gpus[6].uuid}"})
        == granted
    )


def test_the_first_view_that_matches_wins(engine, serve, devices):
    daemon = serve("""
        version: 1
        views:
          - {name: operators, match: {namespace: [gpu-operator, monitoring]}, skip: true}
          - {name: training, match: {annotations: {team: "ml-*"}}, rdma: nearest}
          - {name: teams, match: {annotations: {team: "*"}}, rdma: none}
    """)

    def start(**annotations):
        return engine.start(devices=devices.nodes([0], RAILS[:2]), annotations=annotations)

    skipped = start(team="ml-vision", **{NAMESPACE: "monitoring"})
    training, web, unmatched = start(team="ml-vision"), start(team="web"), start()

    assert not has_view(skipped)
    assert devices.seen_by(skipped).rdma_nodes == devices.only(rdma=RAILS[:2]).rdma_nodes
    assert devices.seen_by(training) == devices.only([0], ["mlx5_0"])
    assert devices.seen_by(web) == devices.only([0])
    assert devices.seen_by(unmatched) == devices.only([0], RAILS[:2])
    names = {id: view["view"] for id, view in daemon.views().items()}
    assert names == {training.id: "training", web.id: "teams", unmatched.id: None}


def test_unmatched_containers_can_be_skipped_or_refused(engine, serve, devices):
    policy = "version: 1\nviews: [{name: ml, match: {namespace: ml}}]\nunmatched: "
    daemon = serve(policy + "skip")
    assert not has_view(engine.start(devices=devices.nodes([0])))

    daemon.reload(policy + "refuse")
    with pytest.raises(StartFailed, match=r"yaml:3.*no view matches"):
        engine.start(devices=devices.nodes([0]))
    assert has_view(engine.start(annotations={NAMESPACE: "ml"}))
    assert not has_view(engine.start(privileged=True))
    assert len(daemon.views()) == 1


def test_on_error_skip_does_not_get_round_a_refusal(make_engine, serve, devices):
    serve("version: 1\nunmatched: refuse")
    with pytest.raises(StartFailed, match="no view matches"):
        make_engine(vsysfs_hooks("--on-error", "skip")).start(devices=devices.nodes([0]))


@on(RUNC, PODMAN)
def test_privileged_containers_are_left_alone_unless_limited(engine, serve, devices):
    daemon = serve("version: 1")
    assert not has_view(engine.start(privileged=True))

    daemon.reload("version: 1\nlimit: {gpus: [0, 1], rdma: [mlx5_0]}")
    seen = devices.seen_by(engine.start(privileged=True))
    assert seen.functions == devices.only([0, 1], ["mlx5_0"]).functions
    assert seen.ibdevs == {"mlx5_0"}
    ordinary = engine.start(devices=devices.nodes([1, 2], RAILS[:2]))
    assert devices.seen_by(ordinary) == devices.only([1], ["mlx5_0"])


def test_pause_containers_are_left_alone(engine, serve):
    serve()
    for key in ("io.kubernetes.cri.container-type", "io.kubernetes.cri-o.ContainerType"):
        assert not has_view(engine.start(annotations={key: "sandbox"}))


def test_a_name_that_the_host_lacks_fails_only_that_views_containers(engine, serve, devices):
    serve("version: 1\nviews: [{name: other-nodes, match: {namespace: a}, rdma: mlx4_0}]")
    nodes = devices.nodes(rdma=["mlx5_0"])

    with pytest.raises(StartFailed, match=r"mlx4_0.*mlx5_0"):
        engine.start(devices=nodes, annotations={NAMESPACE: "a"})
    assert devices.seen_by(engine.start(devices=nodes)) == devices.only(rdma=["mlx5_0"])


def test_sighup_applies_a_good_policy_to_new_containers_and_rejects_a_bad_one(engine, serve, devices):
    daemon = serve("version: 1")
    nodes = devices.nodes([0], RAILS[:2])
    old = engine.start(devices=nodes)

    daemon.reload(NEAREST)
    assert devices.seen_by(engine.start(devices=nodes)) == devices.only([0], ["mlx5_0"])
    assert devices.seen_by(old) == devices.only([0], RAILS[:2])

    complaint = daemon.reload("version: 1\nviews: [{name: a, match: {}, rmda: none}]")
    assert f"{daemon.policy_file}:2" in complaint
    assert "rmda" in complaint
    assert any("rmda" in str(problem) for problem in daemon.status()["problems"])
    assert devices.seen_by(engine.start(devices=nodes)) == devices.only([0], ["mlx5_0"])

    daemon.reload("version: 1")
    assert daemon.status()["problems"] == []
    assert devices.seen_by(engine.start(devices=nodes)) == devices.only([0], RAILS[:2])


@pytest.mark.parametrize(
    "policy", ["views: [{name: up, match: {}, rdma: {state: ACTIVE}}]", "limit: {rdma: {state: ACTIVE}}"]
)
def test_a_filter_goes_by_the_state_at_the_containers_start(sandbox, engine, serve, devices, h100, policy):
    host = shutil.copytree(h100, sandbox.folder / "host", symlinks=True)
    serve(f"version: 1\n{policy}\n", host=host)
    nodes = devices.nodes(rdma=["mlx5_0", "mlx5_1"])
    assert engine.start(devices=nodes).ls("/sys/class/infiniband") == {"mlx5_0", "mlx5_1"}
    (host / "sys/class/infiniband/mlx5_0/ports/1/state").write_text("1: DOWN\n")
    assert engine.start(devices=nodes).ls("/sys/class/infiniband") == {"mlx5_1"}


def test_a_limit_whose_source_finds_no_job_is_a_problem(sandbox, h100):
    policy = "limit: {gpus: {from: slurm}, rdma: nearest}"
    with Daemon(sandbox, host=h100, policy=policy, env={"SLURM_JOB_GPUS": "0"}) as in_a_job:
        assert in_a_job.status()["problems"] == []
    daemon = Daemon(sandbox, host=h100, policy=policy)
    status = daemon.cli("status", check=False).stdout
    assert "`from: slurm` finds no job" in status
    assert status.startswith("degraded")
    daemon.reload("limit: {gpus: [0]}")
    assert daemon.status()["problems"] == []
