"""The packages that packaging/build makes, on a Debian 11 that has no Python, compiler or network."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.containers.rig import Devices, has_view
from tests.engines.machine import lab_program
from tests.release.machine import Machine
from tests.support.debian import debootstrap
from tests.support.needs import need_tool
from tests.support.oci import Runtime
from tests.support.wait import wait_for

pytestmark = [pytest.mark.on_request, pytest.mark.timeout(3600)]

CHECKOUT = Path(__file__).parents[2]
HOOKS = "/etc/vsysfs/podman/hooks.d"
# Debian's rpm knows of no installed glibc.
INSTALL = {"deb": "dpkg --install {}/*.deb", "rpm": "rpm --upgrade --nodeps {}/*.rpm"}
REMOVE = {"deb": "dpkg --purge vsysfs", "rpm": "rpm --erase vsysfs"}
# Packs the same files again as revision 2, with a worker that says so.
NEXT_RELEASE = """
import sys, formats
from pathlib import Path
root, output, version = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
with open(root / "opt/vsysfs/lib/packages/vsysfs/launch/worker.py", "a") as file:
    print("open('/run/next-release', 'w').close()", file=file)
for write in (formats.write_deb, formats.write_rpm):
    write(formats.Release(root, version, revision=2, compression=1), output)
"""
# Prints what each read gives, until it is told to stop.
READER = """
    while [ ! -e /tmp/stop ]; do cat /sys/class/infiniband/mlx5_2/ports/1/state 2>&1 || :; usleep 50000; done
"""


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """Holds `first`, which the script built, and `next`."""
    need_tool("rpmbuild")
    folder, root = tmp_path_factory.mktemp("dist"), tmp_path_factory.mktemp("next") / "root"
    subprocess.run([CHECKOUT / "packaging/build", "--quick", "--output", folder / "first"], check=True)
    (archive,) = folder.glob("first/*.tar.gz")
    for new in (root / "opt", folder / "next"):
        new.mkdir(parents=True)
    subprocess.run(["tar", "-xf", archive, "-C", root / "opt"], check=True)
    arguments = [root, folder / "next", archive.name.split("-")[1]]
    subprocess.run([sys.executable, "-c", NEXT_RELEASE, *arguments], cwd=CHECKOUT / "packaging", check=True)
    return folder


@pytest.fixture
def boot(sandbox, tmp_path_factory, dist, h100, h100_inventory):
    base = debootstrap(tmp_path_factory.mktemp("debootstrap"), "bullseye", "rpm", "runc", "systemd")
    sandbox.make_nodes(h100_inventory)

    def start(*, systemd=False):
        machine = Machine(sandbox, base, [dist, h100], systemd=systemd)
        assert machine.sh("find /usr -path '*bin/python*' -o -name cc -o -name 'libfuse*'") == ""
        return machine

    return start


def serve(machine, h100, program="vsysfs"):
    """Starts a daemon with no systemd."""
    daemon = machine.popen([*program.split(), "serve", "--host", h100])
    wait_for(lambda: not machine.run([*program.split(), "status"], check=False).returncode, "the daemon", 120)
    return daemon


def wired_runc(machine):
    """runc with the hooks that `install` gave Podman. It keeps them, as containerd does until it restarts."""
    files = [json.loads(path.read_text()) for path in machine.path(HOOKS).iterdir()]
    hooks = {file["stages"][0]: [file["hook"]] for file in files if file["stages"] != ["precreate"]}
    return Runtime(machine, hooks=hooks)


def status(machine):
    return json.loads(machine.sh("vsysfs status --json"))


@pytest.mark.parametrize(("kind", "systemd"), [("deb", True), ("rpm", True), ("deb", False)])
def test_a_container_reads_on_through_upgrade_rollback_and_removal(
    boot, dist, h100, h100_inventory, kind, systemd
):
    machine, devices = boot(systemd=systemd), Devices(h100_inventory)
    machine.sh(INSTALL[kind].format(dist / "first"), timeout=300)
    drop_in = machine.path("/etc/systemd/system/vsysfs.service.d/host.conf")
    drop_in.parent.mkdir()
    drop_in.write_text(f"[Service]\nExecStart=\nExecStart=/usr/bin/vsysfs serve --host {h100}\n")
    settings = machine.sh("find /etc -type f -exec cksum {} +")
    machine.sh("vsysfs install podman", timeout=300)
    daemon = None if systemd else serve(machine, h100)

    with wired_runc(machine) as runc:
        granted = devices.nodes([2], ["mlx5_2"])
        job = runc.start(devices=granted)
        assert devices.seen_by(job) == devices.only([2], ["mlx5_2"])
        reader = machine.popen([*runc.argv, "exec", job.id, "sh", "-c", READER], stdout=subprocess.PIPE)
        assert reader.stdout.readline() == "4: ACTIVE\n"

        before = status(machine)
        machine.sh(INSTALL[kind].format(dist / "next"), timeout=300)
        assert machine.path("/run/next-release").exists()
        after = status(machine)
        assert (after["keeper_pid"], after["replacements"]) == (before["keeper_pid"], 0)
        machine.sh(
            INSTALL[kind].replace("--nodeps", "--nodeps --oldpackage").format(dist / "first"), timeout=300
        )
        assert len({before["pid"], after["pid"], status(machine)["pid"]}) == 3
        job.sh("touch /tmp/stop")
        assert set(reader.communicate(timeout=60)[0].splitlines()) == {"4: ACTIVE"}
        assert devices.seen_by(job) == devices.only([2], ["mlx5_2"])
        assert devices.seen_by(runc.start(devices=devices.nodes([5]))) == devices.only([5])

        assert "unwired podman" in machine.sh(REMOVE[kind], timeout=300)
        assert not has_view(job)
        assert job.ls("/sys/class") == set(machine.sh("ls /sys/class").split())
        assert machine.sh("grep -ls '[/]opt/vsysfs' /proc/[0-9]*/cmdline || true") == ""
        assert systemd or daemon.wait(60) == 0
        assert machine.sh("find /etc -type f -exec cksum {} +") == settings
        assert machine.sh("find /opt /usr/bin -path '*vsysfs*' ! -type d") == "/opt/vsysfs/bin/python3\n"
        # Both still name the hook.
        assert not has_view(runc.start(devices=granted))
        assert runc.command("delete", "--force", job.id).stderr == ""

    machine.sh(INSTALL[kind].format(dist / "first"), timeout=300)
    assert machine.sh("vsysfs --version").startswith("vsysfs ")


def test_slurms_plugin_needs_no_compiler_and_goes_with_the_package(boot, dist):
    machine = boot()
    shutil.copy(lab_program("slurm", "sbin/slurmd-wlm"), machine.path("/usr/sbin/slurmd"))
    machine.sh(
        f"mkdir /etc/slurm; touch /etc/slurm/slurm.conf; {INSTALL['deb'].format(dist / 'first')}", timeout=300
    )
    machine.sh("vsysfs install slurm", timeout=300)
    plugin = machine.sh("grep -o '/[^ ]*so' /usr/local/lib/vsysfs/plugstack.conf").strip()
    assert "not found" not in machine.sh(f"ldd {plugin} 2>&1")
    assert "unwired slurm" in machine.sh(REMOVE["deb"], timeout=300)
    assert machine.sh("find /etc/slurm /usr/local/lib -type f") == "/etc/slurm/slurm.conf\n"


def test_the_package_leaves_another_installation_alone(boot, dist, h100, h100_inventory):
    """That one is the tar archive, in a folder of its own."""
    machine, devices = boot(), Devices(h100_inventory)
    machine.sh(f"tar -xf {dist}/first/*.tar.gz -C /srv")
    other = "/srv/vsysfs/bin/python3 -m vsysfs"
    machine.sh(f"{other} install podman")
    serve(machine, h100, other)
    with wired_runc(machine) as runc:
        job = runc.start(devices=devices.nodes([2]))
        worker = json.loads(machine.sh(f"{other} status --json"))["pid"]
        machine.sh(f"{INSTALL['deb'].format(dist / 'first')}; {REMOVE['deb']}", timeout=300)
        assert json.loads(machine.sh(f"{other} status --json"))["pid"] == worker
        assert devices.seen_by(job) == devices.only([2])
        assert machine.path(HOOKS).exists()


def test_the_readmes_install_works_as_typed_and_a_jobs_variables_change_nothing(boot, dist):
    machine = boot()
    machine.sh("mkdir /opt/vsysfs; echo 'home = /usr/bin' >/opt/vsysfs/pyvenv.cfg")  # of an install by pip
    [install] = re.findall(
        r"(?m)^sudo (apt-get install \./dist/.*?) *(?:#.*)?$", (CHECKOUT / "README.md").read_text()
    )
    machine.sh(f"cd /tmp; ln -s {dist}/first dist; {install}", timeout=300)

    machine.sh("mkdir /tmp/lib; echo 'raise SystemExit(3)' >/tmp/lib/trio.py; echo >/tmp/lib/libfuse3.so.4")
    env = dict.fromkeys(("PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH"), "/tmp/lib") | {
        "BASH_FUNC_f%%": "() { :; }"
    }
    run = ["vsysfs", "run", "/opt/vsysfs/share/vsysfs/policies/two-gpus.yaml", "--host", "h100", "--"]
    listing = machine.run([*run, "ls", "/sys/class/infiniband"], env=env, timeout=300).stdout
    assert listing.split() == ["mlx5_2", "mlx5_3"]
    given = machine.run([*run, "env"], env=env, timeout=300).stdout.splitlines()
    assert {f"{name}={value}" for name, value in env.items()} <= set(given)


def test_every_module_loads_and_each_library_has_its_licence(boot, dist):
    machine = boot()
    machine.sh(f"tar -xf {dist}/first/*.tar.gz -C /opt")
    load = """if True:
        import importlib, pkgutil, pyudev, vsysfs
        for module in pkgutil.walk_packages(vsysfs.__path__, "vsysfs."):
            if module.name != "vsysfs.__main__":
                importlib.import_module(module.name)
        pyudev.Monitor.from_netlink(pyudev.Context(), source="kernel")
        print(open("/proc/self/maps").read())
    """
    maps = machine.run(["/opt/vsysfs/bin/python3", "-c", load]).stdout
    libraries = set(re.findall(r"/\S+\.so\S*", maps))
    assert {"/opt/vsysfs/lib/libudev.so.1", "/opt/vsysfs/lib/libfuse3.so.4"} <= libraries
    foreign = [f"*/{Path(path).name}" for path in libraries if not path.startswith("/opt/vsysfs/")]
    assert {line.partition(":")[0] for line in machine.run(["dpkg", "-S", *foreign]).stdout.splitlines()} == {
        "libc6"
    }

    licences = machine.path("/opt/vsysfs/share/licenses")
    names = [line.split()[0] for line in (licences / "INDEX").read_text().splitlines()]
    assert {"python", "libfuse3", "libudev1", "openssl", "libstdcxx", "pyfuse3", "trio", "vsysfs"} <= set(
        names
    )
    assert [name for name in names if not any((licences / name).iterdir())] == []
