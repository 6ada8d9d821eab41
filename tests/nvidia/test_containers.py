"""NVIDIA's programs in containers, whose GPUs come from NVIDIA's container toolkit or from its stand-in."""

import json
import os
import shutil
import sys

import pytest

import vsysfs
from tests.nvidia.answers import answers_of, cuda_gpus, differences, running
from tests.support.containers import vsysfs_hooks
from tests.support.daemon import Daemon
from tests.support.mounted import on_host
from tests.support.needs import lab_dir
from tests.support.nvidia import load_driver, toolkit_hook
from tests.support.oci import Runtime
from tests.support.podman import Podman

GPUS = [2, 5]


@pytest.fixture
def image(sandbox):
    """A writable copy of this machine's root, with the test's folder and Python in it."""
    folder = sandbox.folder / "image"
    script = f"mkdir {folder}; cd {folder}; mount -t tmpfs image .; cd {folder}; mkdir upper work root; "
    sandbox.sh(script + "mount -t overlay -o lowerdir=/,upperdir=upper,workdir=work image root")
    return folder / "root"


def binds(env):
    folders = [sys.prefix, sys.base_prefix, os.path.dirname(os.path.dirname(vsysfs.__file__)), lab_dir()]
    return list(dict.fromkeys(map(str, [*folders, os.path.dirname(env["LD_PRELOAD"])])))


def nearest_rails(inventory, names=("mlx5_2", "mlx5_5")):
    return [adapter for adapter in inventory.adapters if adapter.name in names]


def assert_same_gpus_and_fewer_adapters(sandbox, inventory, env, viewed, plain):
    """`viewed` and `plain` are what goes before a command to run it in each container."""
    with running(sandbox, plain, env) as run:
        expected = answers_of(run, inventory)
    with running(sandbox, viewed, env) as run:
        found = answers_of(run, inventory)
        assert cuda_gpus(run, inventory) == GPUS
    assert differences(expected, found) == []
    devices = [*(inventory.gpus[index] for index in GPUS), *nearest_rails(inventory)]
    shown, every = ({name for question in facts for name in question.devices} for facts in (found, expected))
    assert {device.address for device in devices} == shown < every


@pytest.fixture
def node(sandbox, install):
    """The simulated h100, with its driver loaded and a daemon that has no policy."""
    host, inventory, env = install("h100")
    sandbox.make_nodes(inventory)
    load_driver(sandbox, host)
    with Daemon(sandbox, host=host):
        yield host, inventory, env


def rail_nodes(inventory):
    return [f"/dev/{adapter.uverbs.path}" for adapter in nearest_rails(inventory)]


def test_runc_under_the_toolkits_stand_in(sandbox, node, image):
    """The device cgroup denies every GPU but those for which the hook adds a rule."""
    host, inventory, env = node
    toolkit = {"prestart": [toolkit_hook(host / "proc/driver")]}
    spec = {"devices": rail_nodes(inventory), "env": {"NVIDIA_VISIBLE_DEVICES": "2,5"}, "rootfs": image}

    def without_sysfs(config):
        config["mounts"] = [mount for mount in config["mounts"] if mount["type"] not in ("sysfs", "cgroup")]

    def without_cgroups(config):
        config["mounts"] = [mount for mount in config["mounts"] if mount["type"] != "cgroup"]

    with Runtime(sandbox, hooks=toolkit | vsysfs_hooks()) as runc, Runtime(sandbox, hooks=toolkit) as bare:
        viewed = runc.start(without_cgroups, binds=binds(env), **spec)
        plain = bare.start(without_sysfs, binds=[*binds(env), f"{host}/sys:/sys"], **spec)
        prefixes = ([*runc.argv, "exec", container.id] for container in (viewed, plain))
        assert_same_gpus_and_fewer_adapters(sandbox, inventory, env, *prefixes)


@pytest.mark.on_request
def test_podman_with_the_real_toolkits_cdi_spec_and_hooks(sandbox, node, image):
    """The toolkit brings NVIDIA's libraries and nodes. Only the driver's stand-in comes from the test."""
    toolkit = shutil.which("nvidia-ctk") or pytest.skip("nvidia-ctk is not in PATH")
    host, inventory, env = node
    for folder in ("/usr/local/lib", "/usr/local/sbin", "/var/cache/ldconfig"):
        sandbox.sh(f"mount -t tmpfs driver {folder}")
    files = env["LD_LIBRARY_PATH"]
    sandbox.sh(f"cp -a {files}/lib* /usr/local/lib; cp {files}/nvidia-smi /usr/local/sbin; ldconfig -X -i")
    env = {name: value for name, value in env.items() if name not in ("PATH", "LD_LIBRARY_PATH")}
    hook = f"--nvidia-cdi-hook-path={os.path.dirname(toolkit)}/nvidia-cdi-hook"
    generate = [toolkit, "cdi", "generate", hook, "--output=/etc/cdi/nvidia.json"]
    sandbox.run([*on_host(host), *generate], env=env)
    spec = json.loads(sandbox.path("/etc/cdi/nvidia.json").read_text())
    assert "disable-device-node-modification" in str(spec["containerEdits"]["hooks"])

    devices = [*(f"nvidia.com/gpu={index}" for index in GPUS), *rail_nodes(inventory)]
    # On a real host, every procfs has the driver's folder.
    script = 'nsenter -m -t $(grep -o \'"pid": *[0-9]*\' | grep -o "[0-9]*$") mount --bind "$@"'
    words = ["sh", "-ec", script, "sh", f"{host}/proc/driver", f"{image}/proc/driver"]
    kernel = {"prestart": [{"path": "/bin/sh", "args": words}]}
    with (
        Podman(sandbox, new=True, hooks=kernel | vsysfs_hooks()) as podman,
        Podman(sandbox, new=True, hooks=kernel) as bare,
    ):
        viewed = podman.start(devices=devices, binds=binds(env), rootfs=image)
        plain = bare.start(devices=devices, binds=[*binds(env), f"{host}/sys:/sys"], rootfs=image)
        assert "/usr/local/lib/libcuda.so.1" in viewed.sh("/sbin/ldconfig -p")
        assert viewed.ls("/proc/driver/nvidia/gpus") == {inventory.gpus[index].address for index in GPUS}
        assert "ModifyDeviceFiles: 0" in viewed.sh("cat /proc/driver/nvidia/params")
        prefixes = ([*podman.argv, "exec", "-i", container.id] for container in (viewed, plain))
        assert_same_gpus_and_fewer_adapters(sandbox, inventory, env, *prefixes)
