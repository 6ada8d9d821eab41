"""Nothing that an image or a workload holds gets it more than its own view."""

import contextlib
import json
import os

import pytest

from tests.containers.rig import CRUN, RUNC, on
from tests.support.containers import StartFailed, make_rootfs


def test_a_container_reaches_neither_another_view_nor_the_socket(sandbox, engine, serve, devices):
    serve()
    engine.start(devices=devices.nodes([7], ["mlx5_7"]))
    container = engine.start(devices=devices.nodes([0], ["mlx5_0"]))

    assert (
        container.sh("cd -P /sys/class/../..; pwd; cd -P /sys/class/infiniband/mlx5_0/../../..; ls -d .")
        == "/\n.\n"
    )
    paths = container.sh("find / -path /proc -prune -o -print 2>/dev/null || true")
    assert "mlx5_0" in paths
    for name in ("mlx5_7", "ibp213s0", devices.gpus[7].address, devices.adapters["mlx5_7"].address):
        assert name not in paths
    assert container.sh("find /bin /dev /etc /tmp -type s; ls /proc/1/fd") == "0\n1\n2\n"


def test_the_socket_checks_its_peer(sandbox, serve):
    """Even where an administrator has opened the way to it."""
    daemon = serve()
    as_user = ["vsysfs", "status", "--runtime-dir", daemon.runtime_dir]
    assert sandbox.run(as_user, user=True, check=False).returncode == 1

    sandbox.sh(f"chmod -R a+rwX {daemon.runtime_dir}")

    refused = sandbox.run([*as_user, "--json"], user=True, check=False)
    assert refused.returncode == 1
    report = json.loads(refused.stdout)
    assert report["keeper_pid"] is None
    assert "neither root nor the daemon's user" in report["problems"][0]
    assert "Traceback" not in refused.stderr
    assert daemon.status()["healthy"]


@on(RUNC, CRUN)
@pytest.mark.parametrize("link", ["sys", "dev", "dev/infiniband", "proc"])
def test_a_link_in_the_image_leads_nowhere_on_the_host(sandbox, engine, make_engine, serve, devices, link):
    daemon = serve()

    def use_the_images_dev(config):
        if link == "dev/infiniband":
            config["mounts"] = [mount for mount in config["mounts"] if mount["destination"] != "/dev"]

    def try_with(engine, target):
        """The container, unless the image is refused, and the state of the host afterwards."""
        sandbox.sh("""
            rm -rf /run/target
            mkdir -p /run/target/class /run/target/bus/pci
            cp -a /dev/infiniband /dev/nvidia? /run/target
        """)
        rootfs = make_rootfs(sandbox.folder)
        (rootfs / "run/target").mkdir(parents=True)
        with contextlib.suppress(FileNotFoundError):
            (rootfs / link).rmdir()
        (rootfs / link).symlink_to(target)
        container = None
        with contextlib.suppress(StartFailed):
            container = engine.start(
                use_the_images_dev, rootfs=rootfs, devices=devices.nodes(rdma=["mlx5_0"])
            )
        files = sandbox.sh("find /run/target /dev/infiniband -printf '%p %M\\n' | sort")
        return container, (files.splitlines(), sandbox.mounts())

    for target in ("/run/target", "../" * 12 + "run/target"):
        # Old runtimes follow a /dev that is a link, and fill it. So the measure is a start without the hook.
        plain, state_without = try_with(make_engine({}), target)
        wired, state_with = try_with(engine, target)

        assert state_with == state_without
        assert bool(wired) == bool(plain)
        if wired:
            assert devices.seen_by(wired) == devices.only(rdma=["mlx5_0"])
    assert daemon.status()["healthy"]


@on(RUNC, CRUN)
def test_the_hook_takes_no_code_from_the_image(sandbox, engine, serve, devices):
    serve()
    rootfs = make_rootfs(sandbox.folder)
    witness = sandbox.folder / "witness"
    for name in ("sitecustomize", "json", "socket", "vsysfs"):
        (rootfs / f"{name}.py").write_text(f"open({os.fspath(witness)!r}, 'w')")
    variables = {
        "PYTHONPATH": f"{rootfs}:.",
        "PYTHONHOME": str(rootfs),
        "LD_PRELOAD": f"{rootfs}/library.so",
        "LD_DEBUG": "libs",  # any dynamic loader that got these variables would leave a file
        "LD_DEBUG_OUTPUT": str(witness),
    }

    container = engine.start(rootfs=rootfs, env=variables, devices=devices.nodes([1]))

    assert not list(sandbox.folder.glob("witness*"))
    assert devices.seen_by(container) == devices.only([1])


def test_a_names_odd_characters_stay_text(engine, serve):
    daemon = serve()
    name = "[bold]a\nERROR forged\x1b[2J"
    keys = ("sandbox-namespace", "sandbox-name", "container-name")
    engine.start(annotations={f"io.kubernetes.cri.{key}": name for key in keys})

    for text in (daemon.cli("status").stdout, daemon.log):
        assert "[bold]a" in text
        assert "\x1b" not in text
        assert "\nERROR forged" not in text
