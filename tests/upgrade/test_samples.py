"""Each stored format opens whole. Never write samples/ again: it is what releases left on users' nodes."""

import json
import shutil
from pathlib import Path

import pytest

from tests.engines.machine import Machine
from vsysfs.base.channel import close_all
from vsysfs.base.memory_files import MemoryFiles
from vsysfs.base.typed_json import to_json
from vsysfs.daemon.migration import Migration
from vsysfs.daemon.policies import Policies
from vsysfs.daemon.problems import Problems
from vsysfs.daemon.record import new_key
from vsysfs.daemon.records import read_records
from vsysfs.fs.inodes import InodeTable
from vsysfs.host.load import loaded_host

SAMPLES = Path(__file__).with_name("samples")
#: The fields of a view of version 1 that are still fields of one.
KEPT = ("born", "masked", "mount_points", "own_dev", "renumbered", "dev_nodes", "kinds", "read_only")


@pytest.fixture
def files():
    files = MemoryFiles()
    yield files
    close_all(files.fds.values())


def migrated(release, files, tmp_path):
    folder = shutil.copytree(SAMPLES / release / "runtime", tmp_path / "runtime")
    migration = Migration(str(folder), files, lambda: new_key(9, ""))
    migration.convert({})
    migration.finish()
    assert list(folder.iterdir()) == []
    return {record.id: record for record in read_records(files, str(folder))}, migration


def saved_in(release, pattern):
    paths = sorted((SAMPLES / release / "runtime").glob(pattern))
    assert paths
    return [json.loads(path.read_text()) for path in paths]


def as_json(value):
    return json.loads(json.dumps(to_json(value)))


@pytest.mark.parametrize("release", ["first", "0.1.0"])
def test_views_and_the_policy(release, files, tmp_path):
    records, _ = migrated(release, files, tmp_path)
    for saved in saved_in(release, "views/*.json"):
        content, added = saved["content"], saved.get("added", {})
        record, old = records[content["id"]], content | added
        view = as_json(record.view)
        assert (record.key, record.process) == (f"{old['slot']}-{old['token']}", (old["pid"], old["started"]))
        assert {name: view[name] for name in KEPT if name in old} == {n: old[n] for n in KEPT if n in old}
        assert view["assignment"].items() >= (content["assignment"] | added.get("assignment", {})).items()
        assert (view["origin"], view["mounted"]) == ("container", True)

    policies = Policies("/etc/vsysfs/policy.yaml", files, Problems(files))
    assert [view.name for view in policies.current.views] == {"first": ["all"]}.get(
        release, ["alone", "near"]
    )


@pytest.mark.parametrize("release", ["first", "0.1.0"])
def test_an_inode_journal(release, files):
    files.replace("journal", min((SAMPLES / release).glob("runtime/views/*.inodes")).read_bytes())
    link = InodeTable("journal", files).by_path["sys/class/infiniband/mlx5_2"]
    assert link.entry.data.endswith(b"0000:41:00.0/infiniband/mlx5_2")


def test_the_roster_and_the_problems(files, tmp_path):
    records, migration = migrated("0.1.0", files, tmp_path)
    for old in (saved["content"] for saved in saved_in("0.1.0", "roster/*")):
        record = records[old["id"]]
        assert (record.outcome, record.reason) == (old["outcome"], old["reason"])
        assert record.process == (old["pid"], old["started"])
        assert (as_json(record.would_get) or {}).items() >= (old["assignment"] or {}).items()
    assert records["cd" * 32].outcome == "skipped"

    [problems] = (saved["content"] for saved in saved_in("0.1.0", "problems.json"))
    assert {id: record.problem.text for id, record in records.items() if record.problem} == problems["missed"]
    assert migration.mended == problems["incidents"]


def test_a_captures_manifest(tmp_path):
    (tmp_path / "sys/devices").mkdir(parents=True)
    shutil.copy(SAMPLES / "0.1.0/vsysfs-host.json", tmp_path)
    with loaded_host(str(tmp_path)) as host:
        assert host.true_modes


def test_installed_json(tmp_path):
    machine = Machine(tmp_path / "root")
    shutil.copytree(SAMPLES / "0.1.0/installed", machine.root, dirs_exist_ok=True)
    for engine in ("docker", "podman"):
        machine.uninstall(engine)
    left = {
        str(path.relative_to(machine.root)): path.read_text()
        for path in machine.root.rglob("*")
        if path.is_file()
    }
    assert left == {"etc/docker/daemon.json": '{ "labels":["kept"] }\n'}
