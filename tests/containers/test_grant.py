"""`grant: true`: the runtime adds a view's nodes and their cgroup rules, told by CDI or by `precreate`."""

from tests.containers.rig import PODMAN, ROOTLESS_PODMAN, Engine, has_view, on
from tests.support.containers import vsysfs_hooks
from tests.support.sandbox import runtime_dir_of

PODMANS = [PODMAN, ROOTLESS_PODMAN, Engine("runc", True, new=True), Engine("crun", True, user=True, new=True)]
RAILS = """
    version: 1
    views:
      - {name: rail-2, grant: true, gpus: [2], rdma: nearest}
      - {name: rail-6, grant: true, gpus: [6], rdma: nearest}
"""


def error_on_opening(container, node):
    """No driver is behind a simulated node: an open that the cgroup allows fails with ENXIO, not EPERM."""
    return container.exec(["sh", "-c", f"exec 3<>{node}"], check=False).stderr


@on(*PODMANS)
def test_cdi_devices_need_no_other_hook(sandbox, kind, make_engine, serve, devices, h100):
    daemon = serve(RAILS)
    sandbox.run(
        [
            *("vsysfs", "cdi", daemon.policy_file, "--host", h100),
            *("--runtime-dir", runtime_dir_of(kind.user), "--output", "/etc/cdi/vsysfs.json"),
        ]
    )
    unwired = make_engine({})

    one = unwired.start("--device=vsysfs.io/view=rail-2")
    both = unwired.start("--device=vsysfs.io/view=rail-2", "--device=vsysfs.io/view=rail-6")

    assert devices.seen_by(one) == devices.only([2], ["mlx5_2"])
    assert devices.seen_by(both) == devices.only([2, 6], ["mlx5_2", "mlx5_6"])
    assert "nvidiactl" in one.ls("/dev")
    assert "not permitted" not in error_on_opening(one, devices.nodes([2])[0])
    assert daemon.views()[one.id]["view"] == "rail-2"
    one.remove()
    assert set(daemon.views()) == {both.id}


@on(PODMAN)
def test_a_cdi_hook_and_the_engines_hook_agree(sandbox, engine, serve, devices, h100):
    daemon = serve(RAILS)
    sandbox.run(["vsysfs", "cdi", daemon.policy_file, "--host", h100, "--output", "/etc/cdi/vsysfs.json"])

    container = engine.start("--device=vsysfs.io/view=rail-6")

    assert devices.seen_by(container) == devices.only([6], ["mlx5_6"])
    assert [view["view"] for view in daemon.status()["views"]] == ["rail-6"]


@on(*PODMANS)
def test_precreate_grants_the_view_that_matches(kind, make_engine, serve, devices):
    serve("version: 1\nviews: [{name: rail-5, match: {}, grant: true, gpus: [5], rdma: nearest}]")
    podman = make_engine(vsysfs_hooks(user=kind.user, stages=("precreate", "createRuntime", "poststop")))

    container = podman.start()

    assert devices.seen_by(container) == devices.only([5], ["mlx5_5"])
    assert "SYSTEMD_DEVICE_VERIFY_SYSFS=0" in container.sh("cat /proc/1/environ").split("\0")
    for node in devices.nodes([5], ["mlx5_5"]):
        assert "not permitted" not in error_on_opening(container, node)
    assert not has_view(podman.start(privileged=True))


@on(PODMAN)
def test_the_cgroup_still_forbids_what_was_not_granted(make_engine, serve, devices):
    serve("version: 1\nviews: [{name: rail-5, match: {}, grant: true, gpus: [5]}]")
    podman = make_engine(vsysfs_hooks(stages=("precreate", "createRuntime", "poststop")))

    container = podman.start(binds=[f"{devices.nodes([4])[0]}:/other"])

    assert "not permitted" not in error_on_opening(container, devices.nodes([5])[0])
    assert "not permitted" in error_on_opening(container, "/other")


def test_a_plain_hook_grants_nothing(engine, serve, devices):
    """It comes too late for the cgroup, and a device that shows but will not open breaks a job."""
    serve("version: 1\nviews: [{name: rail-5, match: {}, grant: true, gpus: [5], rdma: nearest}]")
    assert devices.seen_by(engine.start()) == devices.only()
