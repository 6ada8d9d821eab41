"""What containerd needs to run pods with no registry and no cluster: a config, a network and an image."""

import hashlib
import io
import json
import tarfile
from pathlib import Path

from tests.support.containers import make_rootfs
from tests.support.needs import lab_dir, need

IMAGE = "localhost/busybox:test"
CNI_PLUGINS = "/usr/lib/cni"

NETWORK = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "plugins": [{"type": "ptp", "ipam": {"type": "host-local", "subnet": "198.51.100.0/24"}}],
}


def config(*, nri=True, nri_timeout="30s"):
    """Version 2 is the one that both series read. NRI's usual 2 s would make a test depend on the load."""
    return f"""\
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{IMAGE}"
restrict_oom_score_adj = true  # lowering the score takes a capability that a test may lack
disable_apparmor = true
enable_cdi = true

[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{CNI_PLUGINS}"

[plugins."io.containerd.nri.v1.nri"]
disable = {json.dumps(not nri)}
plugin_request_timeout = "{nri_timeout}"
"""


def binaries(series):
    folder = lab_dir() / "containerd" / series
    need(folder.is_dir(), f"{folder} is missing: run .ci/setup-kubernetes")
    need(Path(CNI_PLUGINS, "ptp").exists(), "containernetworking-plugins is not installed")
    return folder


def write_image(archive, names=(IMAGE,), rootfs=None, **settings):
    """A docker-archive of `rootfs` (default: static busybox). By default it idles, as a pause image does."""
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as tar:
        tar.add(rootfs or make_rootfs(archive.parent), ".")
    digest = hashlib.sha256(layer.getvalue()).hexdigest()
    description = {
        "architecture": "amd64",
        "os": "linux",
        "config": {"Cmd": ["sleep", "86400"], "Env": ["PATH=/bin"]} | settings,
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": list(names), "Layers": ["layer.tar"]}]
    with tarfile.open(archive, "w") as tar:
        for file, data in {
            "layer.tar": layer.getvalue(),
            "config.json": json.dumps(description).encode(),
            "manifest.json": json.dumps(manifest).encode(),
        }.items():
            entry = tarfile.TarInfo(file)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
    return archive
