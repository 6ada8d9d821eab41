"""The guest's disk: an ordinary user's home, with a node's image in Podman and the pods' image in containerd.

The node's image is made of kind's own entrypoint, units and settings, on Debian. Everything is unpacked here,
because the guest would take many minutes.
"""

import hashlib
import json
import shutil
import subprocess
from pathlib import Path

from tests.kubernetes.cluster import DEADLINE, kubernetes_binaries
from tests.support import containerd_config
from tests.support.containerd import Containerd, node_sandbox
from tests.support.debian import PROXIES, debootstrap
from tests.support.needs import SYSTEM_PATH, lab_dir, need, need_tool
from tests.support.sandbox import UID, Sandbox

NODE_IMAGE = "localhost/usernetes_node"
CONTROL_PLANE = ["kube-apiserver", "kube-controller-manager", "kube-scheduler"]
_PACKAGES = [
    *("systemd", "iptables", "iproute2", "kmod", "jq", "procps", "ca-certificates"),
    *("containernetworking-plugins", "runc", "ibverbs-utils", "ibverbs-providers", "python3-grpcio"),
]
#: One image under all the names that kubeadm, containerd and the example ask for.
_POD_IMAGES = [
    *(f"localhost/{name}:v1.34.0" for name in CONTROL_PLANE),
    *("localhost/etcd:3.4.16", "localhost/pause:test", "debian:12"),
]
_MAKE_IT_A_NODE = f"""
    chmod 755 /usr/local/bin/* /kind/bin/*
    ln -s /lib/systemd/systemd /sbin/init
    rm /etc/systemd/system/*.wants/* /lib/systemd/system/multi-user.target.wants/*
    systemctl enable containerd kubelet
    systemctl mask systemd-binfmt
    echo ReadKMsg=no >>/etc/systemd/journald.conf
    mkdir -p /etc/kubernetes/manifests /etc/cni/net.d /opt/cni
    ln -s {containerd_config.CNI_PLUGINS} /opt/cni/bin
    echo '{json.dumps(containerd_config.NETWORK)}' >/etc/cni/net.d/pods.conflist
    sed -i 's|sandbox_image = .*|sandbox_image = "localhost/pause:test"|' /etc/containerd/config.toml
    ctr oci spec | jq 'del(.process.rlimits) | .hooks.createContainer = [{{path: $hook}}]' \
        --arg hook /kind/bin/mount-product-files.sh >/etc/containerd/cri-base.json
"""


def usernetes_parts():
    folder = lab_dir() / "usernetes"
    need(folder.is_dir(), f"{folder} is missing: run .ci/setup-kubernetes --kubelet")
    return folder


def home_disk(folder, checkout):
    """The disk for a checkout in which vsysfs is installed. The lab keeps it until its recipe changes."""
    recipe = hashlib.sha256((checkout / "Dockerfile").read_bytes() + Path(__file__).read_bytes())
    disk = usernetes_parts() / f"home-{recipe.hexdigest()[:12]}.img"
    if not disk.exists():
        base, home = debootstrap(folder, "bookworm", *_PACKAGES), folder / "home"
        home.mkdir()
        shutil.chown(home, UID, UID)
        _build_node_image(folder, base, checkout, home)
        _unpack_pod_image(folder, base, home)
        for old in disk.parent.glob("home-*"):
            old.unlink()
        subprocess.run([need_tool("mkfs.ext4"), "-q", "-d", home, f"{disk}.new", "4G"], check=True)
        Path(f"{disk}.new").rename(disk)
        shutil.rmtree(home)
    return disk


def _copy_with_programs(base, rootfs, folder, *names):
    subprocess.run(["cp", "-a", base, rootfs], check=True)
    for name in names:
        shutil.copy(kubernetes_binaries() / name, rootfs / folder)
    return rootfs


def _build_node_image(folder, base, checkout, home):
    rootfs = _copy_with_programs(base, folder / "node", "usr/bin", "kubelet", "kubeadm", "kubectl")
    shutil.copytree(usernetes_parts() / "kind", rootfs, dirs_exist_ok=True)
    shutil.copytree(containerd_config.binaries("2"), rootfs / "usr/local/bin", dirs_exist_ok=True)
    with Sandbox(folder, network=False, share=[checkout]) as sandbox:
        sandbox.run(["chroot", rootfs, "sh", "-ec", _MAKE_IT_A_NODE])
        sandbox.sh(
            f"tar -cf {rootfs}.tar -C {rootfs} --exclude='./dev/*' .; rm -r {rootfs}", timeout=DEADLINE
        )
        podman = [need_tool("podman"), f"--root={home}/storage", "--storage-driver=overlay"]
        podman += ["--cgroup-manager=cgroupfs", "--events-backend=none"]
        for args in (
            ["import", f"{rootfs}.tar", "localhost/kind-node"],
            ["build", "--isolation=chroot", f"--tag={NODE_IMAGE}", checkout],
        ):
            sandbox.run([*podman, *args], user=True, env=PROXIES, timeout=DEADLINE)
    Path(f"{rootfs}.tar").unlink()
    shutil.rmtree(home / "storage/libpod")  # Podman's database, which names the paths of this sandbox


def _unpack_pod_image(folder, base, home):
    rootfs = _copy_with_programs(base, folder / "pod", "usr/local/bin", "etcd", "kubectl", *CONTROL_PLANE)
    archive = containerd_config.write_image(
        folder / "pod.tar", _POD_IMAGES, rootfs, Env=[f"PATH={SYSTEM_PATH}"]
    )
    shutil.rmtree(rootfs)
    (folder / "containerd").mkdir()
    with node_sandbox(folder / "containerd") as sandbox:
        containerd = Containerd(sandbox).start()
        sandbox.run(
            ["ctr", "-n", "k8s.io", "images", "import", archive], env=containerd.env, timeout=DEADLINE
        )
        containerd.stop()
        sandbox.sh(
            f"cp -a /var/lib/containerd {home}; chown -hR {UID}:{UID} {home}/containerd", timeout=DEADLINE
        )
    archive.unlink()
