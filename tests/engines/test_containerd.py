"""What containerd itself makes of the files that `install` leaves."""

import json
import subprocess
import tomllib

import pytest

from tests.engines.machine import lab_program
from vsysfs.base.errors import BadInput, Failure
from vsysfs.engines.containerd import CONFIG, OWN_SPEC
from vsysfs.oci.hook_entry import is_ours

pytestmark = pytest.mark.usefixtures("ctr")

RELEASES = {"1.6": "engines", "1.7": "containerd/1.7", "2": "containerd/2"}
CRI = 'plugins."io.containerd.grpc.v1.cri"'
RUNC = 'runtime_type = "io.containerd.runc.v2"'
every_release = pytest.mark.parametrize("release", RELEASES)


def containerd(release, *args):
    argv = [lab_program(RELEASES[release], "containerd"), *args]
    return subprocess.run(argv, capture_output=True, text=True, check=True).stdout


def runtimes(machine, release):
    plugins = tomllib.loads(containerd(release, "--config", machine / CONFIG, "config", "dump"))["plugins"]
    cri = plugins.get("io.containerd.cri.v1.runtime") or plugins["io.containerd.grpc.v1.cri"]
    return cri["containerd"]["runtimes"]


@every_release
@pytest.mark.parametrize(
    "text",
    [
        "",
        None,
        f'version = 2\n[plugins]\n  [{CRI}]\n    [{CRI}.cni]\n      bin_dir = "/usr/lib/cni"\n',
        f"version = 2\n[{CRI}.containerd.runtimes.runc.options]\nSystemdCgroup = true\n"
        f"[debug]\n[{CRI}.containerd.runtimes.runc]\n{RUNC}\n",
        f"version = 2\n[{CRI}.containerd.runtimes]\nrunc = {{ {RUNC} }}\n",
        f"version = 2\n[{CRI}]\ncontainerd.runtimes.runc.{RUNC}\n",
    ],
    ids=["empty", "its own default", "Debian's", "out of order", "inline", "dotted"],
)
def test_only_the_base_spec_changes(machine, release, text):
    machine.write({CONFIG: containerd(release, "config", "default") if text is None else text})
    before = runtimes(machine, release)["runc"]
    machine.install("containerd")
    after = runtimes(machine, release)["runc"]

    def what_is_set(runtime):
        return {key: value for key, value in runtime.items() if value} | {
            "options": {key: value for key, value in runtime["options"].items() if value},
            "sandbox_mode": runtime.get("sandbox_mode") or "podsandbox",  # what 1.7 takes an empty one for
        }

    assert what_is_set(after) == what_is_set(before) | {"base_runtime_spec": OWN_SPEC}
    spec = machine.json(OWN_SPEC)
    assert [stage for stage, hooks in spec["hooks"].items() if is_ours(*hooks)] == ["createRuntime"]
    assert "rlimits" not in spec["process"]
    assert spec["linux"]["resources"]["devices"] == [{"allow": False, "access": "rwm"}]


@pytest.mark.parametrize("release", ["1.7", "2"])  # 1.6 expands no relative pattern
def test_imported_runtimes_are_wired_and_a_sites_base_spec_is_kept(machine, release, tmp_path):
    theirs = {
        "process": {"rlimits": [{"type": "RLIMIT_MEMLOCK"}]},
        "hooks": {"createRuntime": [{"path": "/x"}]},
    }
    nvidia = f"{CRI}.containerd.runtimes.nvidia"
    machine.write(
        {
            CONFIG: f'version = 2\nimports = ["conf.d/*.toml"]\n[{CRI}]\nsandbox_image = "pause"\n',
            "/etc/containerd/conf.d/99-nvidia.toml": (
                f'version = 2\n[{nvidia}]\n{RUNC}\nbase_runtime_spec = "/etc/site.json"\n'
                f'pod_annotations = ["site/*"]\n'
                f'[{CRI}.containerd.runtimes.kata]\nruntime_type = "io.containerd.kata.v2"\n'
            ),
            "/etc/site.json": json.dumps(theirs),
            "/policy.yaml": "views: [{name: a, match: {annotations: {team: ml}}, gpus: {from: nhd}}]",
        }
    )
    outcome = machine.install("containerd", policy="/policy.yaml")

    found = runtimes(machine, release)
    assert {name: runtime["base_runtime_spec"] for name, runtime in found.items()} == {
        "runc": OWN_SPEC,
        "nvidia": "/etc/site.json",
        "kata": "",
    }
    assert found["nvidia"]["pod_annotations"] == ["site/*", "sigproc.viasat.io/nhd_gpu_devices.*", "team"]
    assert any("kata" in note for note in outcome.notes)
    spec = machine.json("/etc/site.json")
    assert [is_ours(hook) for hook in spec["hooks"]["createRuntime"]] == [False, True]
    assert spec["process"]["rlimits"] == theirs["process"]["rlimits"]

    for path in ("/etc/site.json", "/etc/containerd/conf.d/99-nvidia.toml"):
        machine.write({path: (machine / path).read_text() + "\n"})
    machine.uninstall("containerd")
    assert machine.json("/etc/site.json") == theirs
    assert runtimes(machine, release)["nvidia"]["pod_annotations"] == ["site/*"]


def test_uninstall_leaves_no_runtime_that_names_a_missing_spec(machine):
    machine.install("containerd")
    text = (machine / CONFIG).read_text()
    machine.write({CONFIG: text + text.partition("\n")[2].replace("runtimes.runc", "runtimes.nvidia")})
    machine.uninstall("containerd")
    assert [runtime["base_runtime_spec"] for runtime in runtimes(machine, "2").values()] == ["", ""]


def test_our_base_spec_is_the_operators_once_they_edit_it(machine):
    machine.install("containerd")
    spec = machine.json(OWN_SPEC)
    spec["process"]["rlimits"] = [{"type": "RLIMIT_MEMLOCK"}]
    machine.write({OWN_SPEC: json.dumps(spec)})
    machine.install("containerd")
    assert machine.json(OWN_SPEC) == spec


def test_a_table_that_cannot_take_another_key_is_refused(machine):
    machine.write({CONFIG: f"version = 2\n[{CRI}]\ncontainerd = {{ snapshotter = 'native' }}\n"})
    with pytest.raises(BadInput, match=r"give it a \[table\] header"):
        machine.install("containerd")


def test_a_missing_ctr_is_named(machine, monkeypatch):
    monkeypatch.setenv("PATH", "/nonexistent")
    with pytest.raises(Failure, match="`ctr` must be on PATH"):
        machine.install("containerd")
    assert machine.snapshot() == {}
