"""Running containers keep their views through an upgrade from the last release, and to a later one."""

import ast
import json
import signal
import subprocess

import pytest

from tests.containers.rig import has_view
from tests.daemon.node import Inner, finish_reader, need_resend, start_reader
from tests.support.daemon import Daemon
from tests.support.mounted import write_policy
from tests.support.oci import Runtime
from tests.support.wait import wait_for
from tests.upgrade.installation import Installation, checkout_source
from vsysfs.host.load import loaded_host
from vsysfs.host.scan import scan
from vsysfs.host.sim import description as d
from vsysfs.host.sim.builder import build

POLICY = """
views:
  - {name: alone, match: {annotations: {alone: "*"}}, skip: true}
  - {name: near, match: {}, rdma: nearest}
"""
#: The classes that are saved, or passed from a keeper to the next release's.
SAVED_CLASSES = {"Record", "SavedView", "Assignment", "Settings", "Inheritance"}


class Jobs:
    """Containers that read all the time, each on a rail of its own."""

    def __init__(self, node):
        self.node, self.containers, self._readers = node, [], []

    def add(self):
        rail = len(self.containers)
        self.containers.append(self.node.start(rail))
        self._readers.append(self.node.read_in(self.containers[rail], rail, upgraded=True))

    def check(self, daemon):
        status = json.loads(daemon.cli("status", "--json").stdout)
        assert [problem for problem in status["problems"] if "failed to take over" not in problem] == []
        assert {view["id"] for view in status["views"]} == {container.id for container in self.containers}
        assert all(self.node.has_its_view(container, rail) for rail, container in enumerate(self.containers))

    def finish(self):
        assert min(finish_reader(reader) for reader in self._readers) > 1


def take_over(node, old, installed):
    new = node.serve("--take-over", "--policy", old.policy_file, program=installed.vsysfs)
    wait_for(lambda: "has taken over" in old.log, lambda: old.log + new.log)
    assert old.stop() == 0
    return new


def lists_of(daemon):
    status = daemon.status()
    return {key: status[key] for key in ("skipped", "detached")}


def test_a_take_over_from_the_release_fails_no_read_and_forgets_nobody(node, installed, sources):
    daemon, jobs = node.serve(policy=POLICY, program=installed.vsysfs), Jobs(node)
    jobs.add()
    node.runtime.start(annotations={"alone": "yes"})
    daemon.cli("detach", (detached := node.start(7)).id)
    before = lists_of(daemon)

    installed.install(sources["today"])
    daemon = take_over(node, daemon, installed)

    for _ in ("under the first worker", "and under the next"):
        jobs.add()
        jobs.check(daemon)
        assert (lists_of(daemon), has_view(detached)) == (before, False)
        daemon.cli("restart")
    jobs.finish()
    assert node.sandbox.sh("ls /run/vsysfs").split() == [
        "control.sock",
        "keeper.sock",
        "lock",
        "vsysfs.state",
    ]


def test_the_release_goes_on_if_the_new_daemon_fails_as_it_takes_over(node, release, sources, tmp_path):
    daemon, jobs = node.serve(policy=POLICY, program=release.vsysfs), Jobs(node)
    jobs.add()

    def fail_late(package):
        worker = package / "launch/worker.py"
        worker.write_text(worker.read_text().replace("gc.freeze()", "os._exit(3)"))

    broken = Installation(tmp_path / "broken", checkout_source(tmp_path / "source", fail_late))
    argv = [broken.vsysfs, "serve", "--take-over", "--host", node.host]
    assert "exit code 3" in node.sandbox.run(argv, check=False).stderr

    wait_for(lambda: "this one goes on" in daemon.log, lambda: daemon.log)
    jobs.add()
    jobs.check(daemon)
    jobs.finish()
    daemon.stop()
    assert len(node.serve().views()) == 2


@pytest.mark.parametrize("how", ["stopped", "killed"])
def test_the_containers_of_the_releases_dead_daemon_have_their_views_again(node, installed, sources, how):
    daemon = node.serve(program=installed.vsysfs)
    container = node.start(2)
    inner = Inner(container, "locked")
    if how == "killed":
        node.sandbox.kill(daemon.status()["keeper_pid"], signal.SIGKILL)
    daemon.stop()

    installed.install(sources["today"])
    daemon = node.serve(program=installed.vsysfs)

    assert (daemon.status()["problems"], inner.adapters()) == ([], "mlx5_2")
    assert node.has_its_view(container, 2)


def edited_source(tmp_path_factory, edit):
    return checkout_source(tmp_path_factory.mktemp("edited"), edit)


@pytest.fixture(scope="module")
def later(tmp_path_factory):
    """The source of a later release: today's, with one more field in each of the saved classes."""

    def add_fields(package):
        found = []
        for path in (
            path for part in ("daemon", "keeper", "policy") for path in (package / part).glob("*.py")
        ):
            tree = ast.parse(path.read_text())
            for saved in [n for n in tree.body if isinstance(n, ast.ClassDef) and n.name in SAVED_CLASSES]:
                saved.body += ast.parse("later: int = 7").body
                path.write_text(ast.unparse(tree))
                found.append(saved.name)
        assert sorted(found) == sorted(SAVED_CLASSES)

    return edited_source(tmp_path_factory, add_fields)


def test_restart_to_a_later_release_and_back_fails_no_read(node, installed, sources, later):
    installed.install(sources["today"])
    daemon, jobs = node.serve(policy=POLICY, program=installed.vsysfs), Jobs(node)
    jobs.add()
    for source in (later, sources["today"]):
        installed.install(source)
        daemon.cli("restart")
        jobs.add()
        jobs.check(daemon)
    assert node.sandbox.sh("grep -l '\"later\": 7' /run/vsysfs/vsysfs.state/*.json")
    jobs.finish()


def test_restart_finds_a_later_release_in_another_folder(node, installed, sources, later):
    """The package moves when its environment gets a later Python."""
    installed.install(sources["today"])
    daemon, jobs = node.serve(program=installed.vsysfs), Jobs(node)
    jobs.add()

    installed.install(later)
    (elsewhere := installed.folder / "elsewhere").mkdir()
    installed.package.rename(elsewhere / "vsysfs")
    (installed.package.parent / "elsewhere.pth").write_text(str(elsewhere))
    daemon.cli("restart")

    jobs.check(daemon)
    jobs.finish()


@pytest.mark.parametrize("command", ["mount", "run"])
def test_a_single_view_outlives_a_worker_that_dies_after_its_package_is_replaced(
    sandbox, h100, installed, sources, later, command
):
    need_resend()
    installed.install(sources["today"])
    folder = ["--runtime-dir", "/run/single"]
    argv = [
        installed.vsysfs,
        command,
        write_policy(sandbox, "gpus: [1], rdma: nearest"),
        "--host",
        h100,
        *folder,
    ]
    if command == "mount":
        assert sandbox.popen([*argv, "/run/view"], stdout=subprocess.PIPE).stdout.readline()
        reader = start_reader(sandbox, [], h100, "mlx5_1", "/run/view")
    else:
        reader = start_reader(sandbox, [*argv, "--"], h100, "mlx5_1", upgraded=True)

    def status():
        return json.loads(sandbox.run([installed.vsysfs, "status", "--json", *folder], check=False).stdout)

    installed.install(later)
    sandbox.kill(status()["pid"], signal.SIGKILL)
    after = wait_for(lambda: (found := status())["serving"] and found, status)
    assert (after["replacements"], after["problems"], after["views"][0]["rdma"]) == (1, [], ["mlx5_1:1"])
    assert finish_reader(reader) > 1


def test_a_container_keeps_the_devices_of_a_kind_that_is_new(sandbox, installed, sources, tmp_path_factory):
    def without_amd(package):
        kinds = package / "host/kinds/__init__.py"
        kinds.write_text(kinds.read_text().replace("    AmdGpus(),\n", ""))

    host = sandbox.folder / "host"
    build(d.Description((d.Root(0, (d.Gpu(), d.AmdGpu(), d.AmdGpu())),), cores=1, gids=4, pkeys=2), host)
    host.chmod(0o755)
    with loaded_host(str(host)) as loaded:
        sandbox.make_nodes(inventory := scan(loaded))
    own, other = inventory.gpus[1:]
    installed.install(edited_source(tmp_path_factory, without_amd))
    daemon = Daemon(sandbox, host=host, program=installed.vsysfs)
    with Runtime(sandbox, hooks=installed.hooks(sandbox.folder / "wired")) as runc:
        container = runc.start(devices=[node := f"/dev/{own.nodes[0].path}"])

        def found():
            return container.ls("/sys/bus/pci/devices") & {other.address, own.address}

        assert found() == {other.address, own.address}
        installed.install(sources["today"])
        daemon.cli("restart")
        wait_for(lambda: found() == {own.address}, found)
        container.sh(f"test -c {node}")
    assert daemon.stop() == 0 and "Traceback" not in daemon.log
