"""What must stay beside a hidden adapter or port: its disks, and the tables that verbs leads a library to."""

import shutil

import pytest

from tests.kinds.checks import check_views, view_of
from tests.support.mounted import run_argv
from vsysfs.host.sim import description as d


@pytest.fixture(scope="module")
def with_disks(machine):
    return machine(d.Root(0x10, (d.Gpu(),)), d.Root(0x40, (d.Switch((d.Nic(disks=2),)),)))


def test_a_disk_stays_and_its_adapter_does_not(serve, with_disks, tmp_path):
    check_views(with_disks, lambda host: [host.view("gpus: [0]")], tmp_path)
    container = serve(with_disks).start(devices=["/dev/nvidia0"])
    script = "cd /sys; cat block/sda/size class/block/sdb/size class/scsi_host/host0/proc_name"
    assert container.sh(script).split() == ["7501476528", "7501476528", "iscsi_iser"]
    assert container.ls("/sys/class/infiniband") == set()
    assert with_disks.adapter("mlx5_0").address not in container.ls("/sys/bus/pci/devices")


def test_a_scsi_host_stays_before_it_has_a_disk(machine):
    def log_out(folder):
        for path in ("block/sda", "class/block/sda", "dev/block/8:0", "bus/scsi/devices/0:0:0:1"):
            (folder / "sys" / path).unlink()
        shutil.rmtree(folder / "sys/bus/scsi/devices/host0/session1")

    host = machine(d.Root(0, (d.Nic(disks=1),)), edit=log_out)
    view = view_of(host, host.view("rdma: none"))
    assert list(view.listing("sys/class/scsi_host")) == ["host0"]
    assert "the kernel puts disks below it" in view.explain(f"sys/{host.inventory.disk_folders[0]}").reason


def test_a_hidden_ports_tables_open_by_name(sandbox, machine):
    host = machine(d.Root(0, (d.Nic("Ethernet", driver="mlx4_core", ports=2),)))
    script = """
        cd /sys/class/infiniband/mlx4_0/ports
        cat 1/gid_attrs/types/1 1/pkeys/0; ls; ls 1; ibstat | grep -c 'Port [0-9]'
        lstopo-no-graphics --whole-io --disallowed --of xml | grep -c Port2State
    """
    found = sandbox.run([*run_argv(sandbox, "rdma: 'mlx4_0:2'", host=host.host.folder), "sh", "-ec", script])
    assert found.stdout.split() == [
        "RoCE",
        "v2",
        "0xffff",
        "2",
        "gid_attrs",
        "gids",
        "pkeys",
        "state",
        "1",
        "1",
    ]
