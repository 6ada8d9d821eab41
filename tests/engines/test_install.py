"""What `install` and `uninstall` promise for every engine."""

import errno
import json
import os
import shlex
import subprocess
import sys

import pytest

from tests.support.needs import need_root, need_tool
from tests.support.sandbox import VSYSFS
from vsysfs.base.errors import BadInput, Failure
from vsysfs.report.doctor.service import engine_states

UNIT = "/etc/systemd/system/vsysfs.service"
#: Each engine's main file as an operator left it, and a line that they add later.
SITES = {
    "podman": (
        "/etc/containers/containers.conf",
        '[engine]\r\n# kept\r\nhooks_dir = [\r\n  "/opt/hooks", # ours\r\n]\r\n',
        ("[engine]", '[network]\ndefault_subnet = "10.9.0.0/16"\n[engine]'),
    ),
    "crio": (
        "/etc/crio/crio.conf",
        '# kept\n[crio.runtime]\nhooks_dir = ["/opt/hooks"]\ndefault_env = ["A=b"]',
        ("# kept", "# kept\n# 10.9.0.0/16"),
    ),
    "containerd": (
        "/etc/containerd/config.toml",
        'version = 2 # kept\n[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]\n'
        '  runtime_type = "io.containerd.runc.v2"\n',
        ("version = 2", "# 10.9.0.0/16\nversion = 2"),
    ),
    "docker": (
        "/etc/docker/daemon.json",
        '\ufeff{ "labels": ["kept"],\n\t"runtimes": {"nvidia": {"path": "nvidia-container-runtime"}} }',
        ('"labels"', '"bip": "10.9.0.0/16", "labels"'),
    ),
}


@pytest.fixture(params=SITES)
def engine(request):
    """Each engine in turn."""
    if request.param == "containerd":
        request.getfixturevalue("ctr")
    return request.param


def wired(machine):
    return {wiring.engine: wiring.problem for wiring in engine_states(machine.root) if wiring.wired}


@pytest.mark.parametrize("configured", [False, True])
def test_install_repeats_and_uninstall_restores_every_byte(machine, engine, configured):
    path, text, _ = SITES[engine]
    if configured:
        machine.write({path: text})
        (machine / path).chmod(0o640)
    before = machine.snapshot()

    assert machine.install(engine).changes
    installed = machine.snapshot()
    assert machine.install(engine).changes == []
    assert machine.snapshot() == installed
    if configured:
        assert "kept" in (machine / path).read_text()
        assert (machine / path).stat().st_mode & 0o777 == 0o640

    assert machine.uninstall(engine).changes
    assert machine.snapshot() == before
    assert machine.uninstall(engine).changes == []


@pytest.mark.parametrize("again", [False, True], ids=["directly", "after another install"])
def test_uninstall_keeps_what_was_added_since(machine, engine, again):
    path, text, later = SITES[engine]
    machine.write({path: text})
    machine.install(engine)
    machine.write({path: (machine / path).read_bytes().decode().replace(*later)})
    if again:
        machine.install(engine)
    machine.uninstall(engine)

    left = (machine / path).read_text()
    assert "kept" in left and "10.9.0.0/16" in left
    assert "vsysfs" not in left.lower() and "SYSTEMD_DEVICE" not in left
    assert [name for name, (mode, _, _) in machine.snapshot().items() if mode[0] == "-"] == [path[1:]]


def test_uninstall_works_without_its_record(machine, engine):
    need_root()
    machine.install(engine)
    (machine / "/var/lib/vsysfs/installed.json").unlink()
    assert wired(machine) == {engine: None}
    machine.uninstall(engine)
    assert wired(machine) == {}
    assert not (machine / UNIT).exists()


def test_a_dry_run_shows_the_changes_and_makes_none(machine, engine):
    planned = machine.install(engine, dry_run=True)
    assert machine.snapshot() == {}
    assert planned == machine.install(engine)
    installed = machine.snapshot()
    planned = machine.uninstall(engine, dry_run=True)
    assert machine.snapshot() == installed
    assert planned == machine.uninstall(engine)


@pytest.mark.parametrize(
    ("engine", "text", "cause"),
    [
        ("podman", "[engine\n", "not valid TOML"),
        ("podman", '[engine]\nhooks_dir = "/opt"', "engine.hooks_dir must be a list"),
        ("crio", "crio = 3", "crio must be a table"),
        ("crio", b"# caf\xe9", "not UTF-8"),
        ("crio", "#" * 2**21, "at most 1 MiB"),
        ("containerd", '[plugins.cri]\nsandbox_image = "x"', "no `version = 2`"),
        ("containerd", 'disabled_plugins = ["cri"]', "vsysfs install docker"),
        ("docker", '{"debug": true,}', "line 1 column 16"),
        ("docker", '{"debug": true, "debug": false}', "'debug' is repeated"),
        ("docker", "[]", "expected a table"),
        ("docker", "[" * 100_000, "not valid JSON"),
        ("docker", '{"runtimes": {"x": "runc"}}', "runtimes.x must be a table"),
        ("docker", '{"default-runtime": "g", "runtimes": {"g": {"path": "runsc"}}}', "not of runc's kind"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else None,
)
def test_a_file_that_cannot_be_edited_is_refused_and_nothing_changes(machine, engine, text, cause):
    path = SITES[engine][0]
    machine.write({path: text})
    before = machine.snapshot()
    with pytest.raises(BadInput, match=cause) as refusal:
        machine.install(engine)
    assert str(refusal.value).startswith(f"{machine / path}: ") and "\n" not in str(refusal.value)
    assert machine.snapshot() == before


def test_a_full_disk_at_any_file_leaves_all_as_it_was(machine, engine, monkeypatch):
    path, text, _ = SITES[engine]
    machine.write({path: text})
    before = machine.snapshot()
    for failing in range(len(machine.install(engine, dry_run=True).changes) + 1):
        calls = iter(range(100))

        def fsync(_, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(os, "fsync", fsync)
        with pytest.raises(OSError, match="No space left"):
            machine.install(engine)
        assert machine.snapshot() == before


def test_links_are_followed_inside_the_root_and_stay_links(machine, tmp_path):
    (tmp_path / "outside").mkdir()
    machine.write({f"{tmp_path}/outside/daemon.json": "{}", "/etc/docker/key.json": ""})
    (machine / "/etc/docker/daemon.json").symlink_to(tmp_path / "outside/daemon.json")
    (machine / "/usr").symlink_to("../../outside")
    machine.install("docker")
    assert (machine / "/etc/docker/daemon.json").is_symlink()
    assert machine.json(f"{tmp_path}/outside/daemon.json")["default-runtime"] == "vsysfs"
    assert (machine / "/outside/local/libexec/vsysfs/docker-vsysfs").exists()
    assert list((tmp_path / "outside").iterdir()) == []


def test_engines_share_one_daemon_and_its_options(machine, tmp_path):
    policy = tmp_path / "policy.yaml"
    policy.write_text("version: 1\n")
    machine.install("crio", policy=str(policy), on_error="skip")
    outcome = machine.install("docker", runtime_dir="/run/elsewhere")

    assert f"--runtime-dir /run/elsewhere --policy {policy}\n" in (machine / UNIT).read_text()
    hook = machine.json("/etc/vsysfs/crio/hooks.d/zz-vsysfs-createRuntime.json")["hook"]
    assert hook["args"][-4:] == ["--runtime-dir", "/run/elsewhere", "--on-error", "skip"]
    assert outcome.steps[1:] == ["systemctl reload docker", "systemctl restart crio"]
    machine.uninstall("crio")
    assert (machine / UNIT).exists()
    machine.uninstall("docker")
    assert machine.snapshot() == {}


def test_an_operators_own_unit_stays(machine):
    machine.write({UNIT: "[Service]\nExecStart=/opt/vsysfs serve\n"})
    before = machine.snapshot()
    assert any("is your own" in note for note in machine.install("crio").notes)
    machine.uninstall("crio")
    assert machine.snapshot() == before


@pytest.mark.parametrize("user", [False, True])
def test_systemd_reads_the_unit_as_we_mean_it(machine, tmp_path, monkeypatch, user):
    policy = tmp_path / '50% of "$HOME" \\ it\'s.yaml'
    policy.write_text("version: 1\n")
    monkeypatch.setenv("XDG_CONFIG_HOME", "/home/a/.config")
    machine.install("podman", rootless=user, policy=str(policy))
    unit = machine / ("/home/a/.config/systemd/user/vsysfs.service" if user else UNIT)

    verify = [need_tool("systemd-analyze"), "verify", "--man=no", *(["--user"] if user else []), unit]
    env = {"XDG_RUNTIME_DIR": str(tmp_path), "HOME": str(tmp_path), "SYSTEMD_LOG_TARGET": "console"}
    result = subprocess.run(verify, env=env, capture_output=True, text=True)
    assert (result.returncode, [line for line in result.stderr.splitlines() if "vsysfs" in line]) == (0, [])

    dump = subprocess.run(
        verify, env=env | {"SYSTEMD_LOG_LEVEL": "debug"}, capture_output=True, text=True
    ).stdout
    for setting in ("Type: notify", "NotifyAccess: all", "Restart: always", "Before: containerd.service"):
        assert setting in dump
    line = next(line for line in dump.splitlines() if "Command Line:" in line and " serve " in line)
    # The dump quotes as a shell does, and shows $$ as it is before the start turns it into $.
    words = [word.replace("\\$\\$", "$") for word in shlex.split(line.partition("Command Line:")[2])]
    assert words[-1] == str(policy)
    assert words[: words.index("-P")][-3:] == [
        *([need_tool("podman"), "unshare"] if user else []),
        sys.executable,
    ]


class TestWithSystemd:
    """`systemctl` is a script here. It notes each call, and whether the hooks were there at the time."""

    @pytest.fixture(autouse=True)
    def systemctl(self, machine, tmp_path, monkeypatch):
        script = tmp_path / "systemctl"
        script.write_text(
            f"#!/bin/sh\ncd {tmp_path}\n"
            f'echo "$1$([ -d {machine.root}/etc/vsysfs ] && echo +hooks)" >>calls\n'
            "case $1 in is-active) [ -e active ] ;;\n"
            "start) [ ! -e broken ] && touch active || { echo 'Job failed.' >&2; exit 1; } ;; esac\n"
        )
        script.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    def test_the_daemon_starts_before_any_hook_and_nothing_is_restarted(self, machine, tmp_path):
        assert machine.install("podman", systemd=True).steps == []
        assert (tmp_path / "calls").read_text().split() == [
            "is-active",
            "daemon-reload",
            "start",
            "enable+hooks",
        ]
        outcome = machine.install("crio", systemd=True, runtime_dir="/run/other")
        assert outcome.steps == ["systemctl restart vsysfs.service", "systemctl restart crio"]
        machine.uninstall("crio", systemd=True)
        assert "systemctl stop vsysfs.service" in machine.uninstall("podman", systemd=True).steps[0]
        calls = (tmp_path / "calls").read_text()
        assert calls.split()[-2:] == ["disable", "daemon-reload"]
        assert "restart" not in calls and "stop" not in calls

    def test_a_daemon_that_does_not_start_leaves_the_engine_alone(self, machine, tmp_path):
        (tmp_path / "broken").touch()
        with pytest.raises(Failure, match=r"Job failed.*journalctl -u vsysfs.service"):
            machine.install("podman", systemd=True)
        assert machine.snapshot() == {}


def test_the_command(machine):
    def vsysfs(*args):
        argv = [VSYSFS, *args, "--root", machine.root]
        return subprocess.run(argv, capture_output=True, text=True, umask=0o077)

    planned = vsysfs("install", "crio", "--dry-run").stdout
    assert f"would create {machine / UNIT}\n" in planned and "    +Type=notify\n" in planned
    report = json.loads(vsysfs("install", "crio", "--json").stdout)
    assert {"path": str(machine / UNIT), "action": "create"}.items() <= report["changes"][-1].items()
    assert report["steps"][0].startswith("systemctl enable --now vsysfs.service")
    modes = {name: mode for name, (mode, _, _) in machine.snapshot().items()}
    assert modes.pop("var/lib/vsysfs/installed.json") == "-rw-------"
    assert set(modes.values()) == {"drwxr-xr-x", "-rw-r--r--"}

    machine.write({"/policy.yaml": "vews: []\n"})
    refused = vsysfs("install", "crio", "--policy", "/policy.yaml")
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1) and "vews" in refused.stderr
    assert f"removed {machine / UNIT}\n" in vsysfs("uninstall", "crio").stdout


def test_doctor_finds_wiring_that_has_decayed(machine, ctr):
    need_root()
    machine.write({"/usr/bin/dockerd": ""})
    assert [wiring.engine for wiring in engine_states(machine.root)] == ["docker"]
    for engine in SITES:
        machine.install(engine)
    assert wired(machine) == dict.fromkeys(SITES)

    hook = machine / "/etc/vsysfs/podman/hooks.d/zz-vsysfs-createRuntime.json"
    hook.write_text(hook.read_text().replace(sys.executable, "/gone/python"))
    machine.write({"/etc/crio/crio.conf.d/99-site": "[crio.runtime]\nhooks_dir = []", "/usr/bin/crio": ""})
    with (machine / "/etc/containerd/config.toml").open("a") as config:
        config.write('[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia]\n')
        config.write('runtime_type = "io.containerd.runc.v2"\n')
    machine.write({"/etc/docker/daemon.json": "{"})
    problems = {wiring.engine: wiring.problem for wiring in engine_states(machine.root)}
    assert problems["podman"] == "its hook runs /gone/python, which is missing"
    assert "hooks_dir no longer names" in problems["crio"]
    assert problems["containerd"] == "its runtime nvidia has no vsysfs hook"
    assert "not valid JSON" in problems["docker"]
