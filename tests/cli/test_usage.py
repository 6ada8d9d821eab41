"""Mistakes on the command line, and what `mount` and `run` say before they start."""

import pytest

from tests.support.mounted import Mounted, run_argv
from vsysfs.host.files import open_host


@pytest.mark.parametrize(
    ("words", "end"),
    [
        ("bogus", "see `vsysfs --help`"),
        ("--bogus", "see `vsysfs --help`"),
        ("install", "usage: vsysfs install [OPTIONS] ENGINE"),
        ("env a b", "usage: vsysfs env [OPTIONS] [POLICY]"),
        ("env a --policy b", "give the policy once: as POLICY, or with --policy"),
        ("run a.yaml", "usage: vsysfs run [OPTIONS] POLICY -- CMD..."),
        ("run a.yaml --bogus -- ls", "usage: vsysfs run [OPTIONS] POLICY -- CMD..."),
        ("run a.yaml ls -l", "put -- before the command: vsysfs run [OPTIONS] POLICY -- CMD..."),
        ("serve ls -l", "put -- before the command: vsysfs serve [OPTIONS] [-- CMD...]"),
    ],
)
def test_a_usage_error_is_one_line(vsysfs, words, end):
    assert vsysfs(*words.split(), code=2).err.endswith(f"{end}\n")


def test_env_and_topo_take_the_policy_as_an_option(vsysfs, h100, policy, tmp_path):
    path, file = policy("name: a, gpus: [4], rdma: [mlx5_4]"), tmp_path / "t.xml"
    assert "=mlx5_4:1'" in vsysfs("env", "--policy", path, "--host", h100).out
    file.write_text('<system><cpu><pci busid="0000:0f:00.0"/><pci busid="0000:89:00.0"/></cpu></system>')
    found = vsysfs("topo", "--nccl", file, "--policy", path, "--host", h100, "--json").json
    assert found["kept"] == ["0000:89:00.0"]


def test_a_picture_replaces_only_a_picture(vsysfs, h100, policy, tmp_path):
    path, picture = policy("name: a"), tmp_path / "a.svg"
    before = path.read_text()
    assert "is not an SVG" in vsysfs("check", path, "--host", h100, "--svg", path, code=2).err
    assert path.read_text() == before
    picture.write_text('<?xml version="1.0"?>\n<svg xmlns="http://www.w3.org/2000/svg"/>')
    vsysfs("devices", "--host", h100, "--svg", picture)
    assert "GPU7" in picture.read_text()


@pytest.mark.parametrize("words", ["run {} --runtime-dir {}/run -- true", "env {}", "cdi {}"])
def test_a_machine_with_no_gpu_points_to_the_simulator(vsysfs, policy, tmp_path, monkeypatch, words):
    (tmp_path / "sys").mkdir()
    for module in ("files", "load"):
        monkeypatch.setattr(f"vsysfs.host.{module}.open_host", lambda _: open_host(str(tmp_path)))
    argv = words.format(policy("name: a, gpus: [0], grant: true"), tmp_path).split()
    assert vsysfs(*argv, code=2).err.endswith("add --host h100\n")


def test_explain_says_that_nearest_with_no_gpu_gives_none(vsysfs, h100, policy):
    path = policy("name: a, match: {}, rdma: {link_layer: InfiniBand, nearest: 1}")
    words = vsysfs("explain", "/sys/class/infiniband/mlx5_4", "--policy", path, "--host", h100).words
    assert "with no GPU, `nearest` means `granted`, which outside a container is none" in words


def test_run_warns_of_a_gpu_that_it_drops(sandbox, h100):
    argv = [*run_argv(sandbox, "gpus: [1, 2]", host=h100), "printenv", "CUDA_VISIBLE_DEVICES"]
    result = sandbox.run(argv, env={"CUDA_VISIBLE_DEVICES": "0,1"})
    warning = "vsysfs: warning: CUDA_VISIBLE_DEVICES=0,1 becomes 0, because the view lacks GPU 0\n"
    assert (result.stdout, result.stderr) == ("0\n", warning)


def test_mount_warns_of_a_view_with_no_device(sandbox, h100):
    view = Mounted(sandbox, "rdma: nearest", host=h100)
    view.process.terminate()
    [line] = view.process.stderr.read().splitlines()
    assert line.startswith("vsysfs: warning: view 'v' gets no device")
    assert "gpus: granted, which outside a container is none" in line
