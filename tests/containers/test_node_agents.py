"""Device plugins and DRA drivers that are not privileged. They must find the devices to offer."""

from tests.containers.rig import PODMAN, ROOTLESS_PODMAN, RUNC, has_view, on

PLUGINS = "/var/lib/kubelet/device-plugins"


@on(RUNC, PODMAN)
def test_an_agent_is_left_alone(sandbox, engine, serve):
    daemon = serve()
    folders = [PLUGINS, "/var/lib/k0s/kubelet/plugins", "/var/lib/k8s/plugins_registry", "/run/nri"]
    sandbox.sh(f"mkdir -p {' '.join(folders)}")
    for folder in ["/dev/infiniband", *folders]:
        assert not has_view(engine.start(binds=[folder]))
        assert f"left alone: a node agent: it mounts {folder}," in daemon.log


def test_a_workload_is_no_agent(sandbox, engine, serve, devices):
    serve()
    volume = "/var/lib/kubelet/pods/1/volumes/kubernetes.io~empty-dir/device-plugins"
    sandbox.sh(f"mkdir -p {volume}")
    assert devices.seen_by(engine.start(binds=[f"{volume}:{PLUGINS}"])) == devices.only()
    granted = engine.start(binds=["/dev/infiniband"], devices=devices.nodes([1]))
    assert devices.seen_by(granted) == devices.only([1])


@on(RUNC, ROOTLESS_PODMAN)
def test_an_agent_sees_what_the_limit_allows(sandbox, engine, serve, devices):
    serve("limit: {gpus: [2], rdma: nearest}\nunmatched: refuse")
    sandbox.sh("mkdir /run/nri")
    for binds in [["/run/nri"]] if engine.user else [["/run/nri"], ["/dev/infiniband"]]:
        seen = devices.seen_by(engine.start(binds=binds))
        assert seen.functions == devices.only([2], ["mlx5_2"]).functions
        assert seen.ibdevs == {"mlx5_2"}


def test_a_view_that_matches_an_agent_applies_with_a_warning(engine, serve, devices):
    daemon = serve("views: [{name: all, match: {}}]")
    assert devices.seen_by(engine.start(binds=["/dev/infiniband"])) == devices.only()
    assert "it mounts /dev/infiniband as a device plugin does" in daemon.log
