"""Pods under real containerd, through CRI, on the simulated 8-GPU host."""

import signal

import pytest

from tests.support.containerd import CONFIG, SERIES, Containerd
from tests.support.containers import program
from tests.support.cri import CriError
from tests.support.cri_views import (
    LOOK,
    has_view,
    nodes_for,
    nri_daemon,
    seen_at_start,
    seen_by,
    view_of,
    wait_for_nri,
)
from tests.support.daemon import Daemon
from tests.support.sandbox import VSYSFS
from tests.support.wait import wait_for

POLICY = """\
version: 1
views:
  - name: operators
    match: {namespace: monitoring}
    skip: true
  - name: unfiltered
    match: {labels: {view: "off"}}
    skip: true
  - name: lent
    match: {namespace: lent}
    grant: true
    gpus: [nvidia3]
    rdma: nearest
    imex_channels: [1]
  - name: broken
    match: {labels: {app: typo}}
    rdma: [mlx5_99]
  - name: near
    match: {namespace: "ml-*", labels: {app: train}}
    rdma: nearest
  - name: quiet
    match: {annotations: {example.org/rdma: "no"}}
    rdma: none
"""


def install_hook(runtime):
    runtime.sandbox.run([VSYSFS, "install", "containerd", "--root", "/"], env=runtime.env)


def problems(daemon):
    return "\n".join(daemon.status()["problems"])


@pytest.mark.parametrize("series", SERIES)
@pytest.mark.parametrize("way", ["nri", "base_runtime_spec"])
def test_pods_get_their_own_views_and_keep_them_through_restarts(node, h100, series, way):
    by_nri = way == "nri"
    runtime = Containerd(node, series, nri=by_nri)
    if not by_nri:
        install_hook(runtime)
    runtime.start()
    serve = nri_daemon if by_nri else Daemon
    daemon = serve(node, host=h100)
    pods = {}

    def add(minors, adapters):
        container = runtime.run(devices=nodes_for(minors, adapters), first=LOOK)
        pods[container] = view_of(minors, adapters)
        assert seen_at_start(container) == pods[container]

    def all_keep_their_views():
        assert {container: seen_by(container) for container in pods} == pods
        assert set(daemon.views()) == {container.id for container in pods}
        assert problems(daemon) == ""

    add([1, 3], [0, 1])
    add([6], [7])
    first = next(iter(pods))
    assert first.sh("echo $SYSTEMD_DEVICE_VERIFY_SYSFS") == "0\n"
    assert first.ls("/sys/class/net") == {"lo", "eth0", "ibp12s0", "ibp42s0"}
    assert first.ls("/sys/firmware") == set()
    all_keep_their_views()

    runtime.stop()
    runtime.start()
    if by_nri:
        wait_for_nri(daemon, 2)
    add([], [2])
    all_keep_their_views()

    node.kill(daemon.status()["pid"], signal.SIGKILL)
    assert seen_by(first) == pods[first]
    if by_nri:
        wait_for_nri(daemon, 3)
    all_keep_their_views()

    daemon.stop()
    daemon = serve(node, host=h100)
    add([0], [])
    all_keep_their_views()

    first.remove()
    del pods[first]
    wait_for(lambda: first.id not in daemon.views(), "the view to be released")
    all_keep_their_views()


def assert_only_the_broken_view_is_a_problem(daemon):
    [problem] = daemon.status()["problems"]
    assert problem.startswith("view 'broken' refuses its containers")


@pytest.mark.parametrize("series", SERIES)
def test_policy_matches_grants_and_refuses_through_nri(node, h100, series):
    runtime = Containerd(node, series).start()
    daemon = nri_daemon(node, host=h100, policy=POLICY)
    shared = {"devices": nodes_for([5], range(8)), "first": LOOK}

    near = runtime.run(namespace="ml-vision", labels={"app": "train"}, **shared)
    assert seen_at_start(near) == view_of([5], [2])
    assert daemon.views()[near.id]["name"] == f"ml-vision/{near.pod.name}/main"
    assert seen_at_start(runtime.run(labels={"app": "train"}, **shared)) == view_of([5], range(8))
    assert seen_at_start(runtime.run(annotations={"example.org/rdma": "no"}, **shared)) == view_of([5])

    for alone in (runtime.run(namespace="monitoring"), runtime.run(privileged=True)):
        assert not has_view(alone)
        assert "SYSTEMD_DEVICE_VERIFY_SYSFS" not in alone.sh("env")

    lent = runtime.run(namespace="lent", first=LOOK)
    assert seen_at_start(lent) == view_of([3], [1])
    assert lent.ls("/dev/nvidia-caps-imex-channels") == {"channel1"}
    # No driver is behind the nodes. The device cgroup would answer first, with "not permitted".
    lent.sh("mknod /tmp/other c 195 5")
    assert "No such device" in lent.exec(["cat", "/dev/nvidia3"], check=False).stderr
    assert "not permitted" in lent.exec(["cat", "/tmp/other"], check=False).stderr

    # kubelet tries a failed creation again whatever the pod's restart policy, and a failed start not.
    with pytest.raises(CriError, match=r"vsysfs: .*mlx5_99"):
        runtime.pod(labels={"app": "typo"}).create(devices=nodes_for([5]))
    assert_only_the_broken_view_is_a_problem(daemon)


def test_has_devices_puts_off_only_the_decisions_that_it_could_change(node, h100):
    """The chart's policy has such a view by default."""
    view = "  - {name: idle, match: {namespace: kube-system, has_devices: false}, skip: true}\n"
    runtime = Containerd(node).start()
    nri_daemon(node, host=h100, policy=POLICY.replace("views:\n", f"views:\n{view}"))

    with pytest.raises(CriError, match=r"vsysfs: .*mlx5_99"):
        runtime.pod(labels={"app": "typo"}).create(devices=nodes_for([5]))
    for alone in (runtime.run(namespace="monitoring"), runtime.run(privileged=True)):
        assert "SYSTEMD_DEVICE_VERIFY_SYSFS" not in alone.sh("env")
    # A hook may yet give these a device, and so a view.
    for unsure in (runtime.run(namespace="kube-system"), runtime.run(binds=["/dev/infiniband"])):
        assert "SYSTEMD_DEVICE_VERIFY_SYSFS" in unsure.sh("env")


def test_a_new_policy_does_not_reach_a_container_that_was_left_alone(node, h100):
    runtime = Containerd(node, SERIES[-1]).start()
    daemon = nri_daemon(node, host=h100, policy=POLICY)
    alone = runtime.run(namespace="monitoring")
    daemon.reload("version: 1\n")
    daemon.cli("restart")
    wait_for_nri(daemon, 2)
    assert has_view(runtime.run(namespace="monitoring"))
    assert (has_view(alone), problems(daemon)) == (False, "")


def test_a_container_that_cannot_have_its_view_does_not_start(node, h100):
    runtime = Containerd(node).start()
    daemon = nri_daemon(node, host=h100, policy="version: 1\n")
    container = runtime.pod().create(binds=[f"{node.folder}:/out"], first="touch /out/ran")
    daemon.reload("version: 1\nunmatched: refuse\n")
    with pytest.raises(CriError, match=r"vsysfs: .*`unmatched` is refuse"):
        container.start()
    assert not (node.folder / "ran").exists()


@pytest.mark.parametrize("series", SERIES)
def test_containers_that_were_missed_are_attached_late_and_reported(node, h100, series):
    runtime = Containerd(node, series).start()
    early = runtime.run(devices=nodes_for([7], [3]))
    unlent = runtime.run(namespace="lent")
    broken = runtime.run(labels={"app": "typo"}, devices=nodes_for([5]))
    skipped = runtime.run(namespace="monitoring")
    waiting = runtime.pod().create(devices=nodes_for([2]), first=LOOK)
    assert not has_view(early)

    daemon = nri_daemon(node, host=h100, policy=POLICY)
    wait_for(lambda: len(daemon.status()["problems"]) == 4, lambda: daemon.log)
    assert seen_by(early) == view_of([7], [3])
    assert early.ls("/sys/firmware") == set()
    assert seen_at_start(waiting.start()) == view_of([2])
    assert not has_view(skipped)
    for container, words in ((early, "late"), (unlent, "/dev/nvidia3"), (broken, "mlx5_99")):
        [line] = [line for line in daemon.status()["problems"] if container.id[:12] in line]
        assert words in line
        assert line in daemon.log
    assert broken.sh("echo running") == "running\n"
    daemon.cli("status")  # a probe must not restart the daemon for these

    for container in (early, unlent, broken):
        container.remove()
    wait_for(lambda: len(daemon.status()["problems"]) == 1, lambda: problems(daemon))
    assert_only_the_broken_view_is_a_problem(daemon)


@pytest.mark.parametrize("policy", ["version: 1", "views: [{name: typo, match: {}, rdma: [mlx5_99]}]"])
def test_was_missed_ends_with_its_container_also_under_a_daemon_without_nri(node, h100, policy):
    runtime = Containerd(node).start()
    early = runtime.run(devices=nodes_for([7], [3]))
    old = nri_daemon(node, host=h100, policy=policy)
    wait_for(lambda: "was missed" in problems(old), lambda: old.log)
    new = Daemon(node, "--take-over", host=h100)
    wait_for(lambda: "has taken over" in old.log, lambda: old.log)
    assert "was missed" in problems(new)

    early.remove()

    wait_for(lambda: problems(new) == "", lambda: problems(new))


def test_a_pod_with_no_device_that_ran_first_is_no_problem(node, h100):
    """As CoreDNS and the network's pods do, at each install and each boot."""
    runtime = Containerd(node).start()
    dns = runtime.run()
    daemon = nri_daemon(node, "--metrics", "127.0.0.1:9479", host=h100)
    wait_for(lambda: f"({dns.id[:12]}): attached" in daemon.log, lambda: daemon.log)
    assert seen_by(dns) == view_of()
    assert problems(daemon) == ""
    metrics = node.run(["busybox", "wget", "-Yoff", "-qO-", "http://127.0.0.1:9479/metrics"]).stdout
    assert 'vsysfs_containers_total{outcome="missed"} 0' in metrics


def test_an_agent_that_ran_before_its_limit_was_missed(node, h100):
    """It has no device, but may have offered some that are beyond the limit."""
    runtime = Containerd(node).start()
    plugin = runtime.run(binds=["/dev/infiniband"])
    daemon = nri_daemon(node, host=h100, policy="limit: {rdma: [mlx5_4]}")
    wait_for(lambda: f"({plugin.id[:12]}) was missed" in problems(daemon), lambda: daemon.log)


def test_the_next_daemon_gives_back_the_views_that_a_deleted_one_took(node, h100):
    runtime = Containerd(node).start()
    old = nri_daemon(node, "--on-stop", "detach", host=h100)
    pod, detached = (runtime.run(devices=nodes_for([minor], [2])) for minor in (5, 7))
    old.cli("detach", detached.id)
    assert old.stop() == 0
    assert not has_view(pod)

    new = nri_daemon(node, "--on-stop", "detach", host=h100)

    assert seen_by(pod) == view_of([5], [2])
    assert pod.ls("/sys/firmware") == set()
    assert f"({pod.id[:12]}): was detached as the last daemon stopped" in new.log
    assert (set(new.views()), problems(new)) == ({pod.id}, "")
    assert not has_view(detached)


def test_a_stalled_daemon_is_dropped_and_catches_up(node, h100):
    runtime = Containerd(node, nri_timeout="2s").start()
    daemon = nri_daemon(node, host=h100)
    pod, status = runtime.pod(), daemon.status()
    for pid in (status["keeper_pid"], status["pid"]):
        node.kill(pid, signal.SIGSTOP)
    container = pod.create(devices=nodes_for([4], [6])).start()
    assert not has_view(container)
    for pid in (status["pid"], status["keeper_pid"]):
        node.kill(pid, signal.SIGCONT)
    wait_for(lambda: f"({container.id[:12]}) was missed" in problems(daemon), lambda: daemon.log)
    assert seen_by(container) == view_of([4], [6])


def test_a_hook_decides_with_the_labels_and_grants_of_nri(node, h100):
    runtime = Containerd(node)
    install_hook(runtime)
    runtime.start()
    daemon = nri_daemon(node, host=h100, policy=POLICY + "unmatched: refuse\n")
    shared = {"devices": nodes_for([5], range(8)), "first": LOOK}
    near = runtime.run(namespace="ml-vision", labels={"app": "train"}, **shared)
    assert seen_at_start(near) == view_of([5], [2])
    assert near.ls("/sys/firmware") == set()
    assert not has_view(runtime.run(labels={"view": "off"}))
    lent = runtime.run(namespace="lent", first=LOOK)
    assert seen_at_start(lent) == view_of([3], [1])
    assert set(daemon.views()) == {near.id, lent.id}
    assert_only_the_broken_view_is_a_problem(daemon)


def test_a_successor_is_left_the_whole_host_and_takes_over(node, h100):
    policy = "version: 1\nlimit: {gpus: [nvidia0], rdma: [mlx5_4]}\n"
    runtime = Containerd(node).start()
    old = nri_daemon(node, host=h100, policy=policy)
    ours = {"app.kubernetes.io/name": "vsysfs"}
    assert not has_view(runtime.run(privileged=True, labels=ours))
    assert has_view(runtime.run(labels=ours))
    plugin = runtime.run(privileged=True)
    assert seen_by(plugin)[:2] == view_of([0], [4])[:2]

    new = nri_daemon(node, "--take-over", host=h100, policy=policy)
    assert seen_at_start(runtime.run(devices=nodes_for([0, 1]), first=LOOK)) == view_of([0])
    old.stop()
    assert seen_by(plugin)[:2] == view_of([0], [4])[:2]
    assert len(new.views()) == 3
    assert problems(new) == ""


def test_cruns_folder_masks_stay_under_nri(node, h100):
    """From 1.24 on, crun masks a folder with a bind of an empty one."""
    runtime = Containerd(node)
    runc = 'plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc'
    crun = program("crun", new=True)
    # It refuses a machine that has both versions of cgroups.
    node.sh("! mountpoint -q /sys/fs/cgroup/unified || umount -l /sys/fs/cgroup/unified")
    with node.path(CONFIG).open("a") as config:
        config.write(f'[{runc}]\nruntime_type = "io.containerd.runc.v2"\noptions.BinaryName = "{crun}"\n')
    runtime.start()
    nri_daemon(node, host=h100)
    container = runtime.run(devices=nodes_for([5], [2]), masked=["/sys/kernel/irq"])
    assert ".empty-directory" in container.sh("cat /proc/self/mountinfo")
    assert container.ls("/sys/class/infiniband") == {"mlx5_2"}
    assert container.ls("/sys/kernel/irq") == set()


def test_a_device_plugin_that_is_not_privileged_is_left_alone(node, h100):
    runtime = Containerd(node).start()
    daemon = nri_daemon(node, host=h100)
    plugin = runtime.run(namespace="aws", binds=["/dev/infiniband"])
    assert not has_view(plugin)
    assert len([name for name in plugin.ls("/dev/infiniband") if name.startswith("uverbs")]) == 18
    assert "left alone: a node agent" in daemon.log
