"""What the hosts of every kind of device must pass."""

from tests.support.audit import audit, snapshot_of_view
from tests.support.policies import Machine
from vsysfs.host.capture.collect import collect
from vsysfs.host.capture.identifiers import anonymize
from vsysfs.host.capture.output import write_archive
from vsysfs.host.load import loaded_host
from vsysfs.host.scan import scan
from vsysfs.policy.selection.grants import nodes_of
from vsysfs.report.devices import held_devices
from vsysfs.report.variables import variables_for
from vsysfs.view.view import View


def view_of(machine, assignment):
    return View(machine.host, machine.inventory, assignment)


def rdevs(machine, *paths):
    """The device numbers of these paths below /dev."""
    known = {node.path: node.rdev for node in machine.inventory.nodes}
    return {known[path] for path in paths}


def variables(machine, assignment):
    """What `env` sets, and its warnings."""
    return variables_for(machine.host, held_devices(assignment, machine.inventory))


def check_views(machine, decide, tmp_path, extra_gpus=frozenset()):
    """Audits the views that `decide(machine)` gives. A capture must give the same, with the same nodes."""
    archive = tmp_path / "host.tar"
    write_archive(anonymize(collect(machine.host)), archive)
    with loaded_host(str(archive)) as host:
        replayed = Machine(host, scan(host, extra_gpus))
        assert decide(replayed) == decide(machine)
        for assignment in decide(machine):
            assert nodes_of(assignment, replayed.inventory) == nodes_of(assignment, machine.inventory)
            for each in (machine, replayed):
                seen = snapshot_of_view(view_of(each, assignment))
                assert audit(seen, each.inventory, assignment, each.host.addressed()) == []
        for node in machine.inventory.nodes:
            folder, _, name = node.path.rpartition("/")
            assert host.dev_nodes(folder)[name] == node.rdev
    return archive
