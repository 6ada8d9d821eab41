"""A one-node Kubernetes cluster in a QEMU guest. kubelet changes kernel settings, so it runs nowhere else."""

import contextlib
import json
import secrets
import shlex
import sys
from pathlib import Path

import vsysfs
from tests.guest.qemu import Guest
from tests.kubernetes.chart import chart_tool
from tests.support import containerd_config
from tests.support.containerd import Containerd, node_sandbox
from tests.support.needs import SYSTEM_PATH, lab_dir, need, need_tool

SERVER = "https://127.0.0.1:6443"
DEADLINE = 900  # for one step: emulation is slow, and this only ends a hang

# In place of images that hold Python or the RDMA tools, a pod mounts this machine's own.
HOST_FOLDERS = sorted(
    {"/usr", "/etc/libibverbs.d", "/etc/alternatives", sys.prefix, sys.base_prefix, *vsysfs.__path__}
)

KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "cgroupDriver": "cgroupfs",
    "enableServer": False,
    "authentication": {"webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "makeIPTablesUtilChains": False,
    "resolvConf": "",
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"memory.available": "1Mi"},
    "localStorageCapacityIsolation": False,
    "runtimeRequestTimeout": "10m",
}


def kubernetes_binaries():
    folder = lab_dir() / "kubernetes/bin"
    need((folder / "kubelet").exists(), f"{folder}/kubelet is missing: run .ci/setup-kubernetes --kubelet")
    return folder


def disk_with_image(folder, archive):
    """A disk for containerd's files that already holds an image: the guest would unpack it for minutes."""
    disk = folder / "containerd.img"
    with node_sandbox(folder) as sandbox:
        containerd = Containerd(sandbox).start()
        sandbox.run(
            ["ctr", "-n", "k8s.io", "images", "import", archive], env=containerd.env, timeout=DEADLINE
        )
        containerd.stop()
        sandbox.run([need_tool("mkfs.ext4"), "-q", "-d", "/var/lib/containerd", disk, "2G"], timeout=DEADLINE)
    return disk


@contextlib.contextmanager
def rxe_node(folder, disk=None):
    """A guest with two Soft-RoCE devices, whose clock counts instructions while it is busy.

    Kubernetes is full of timeouts and periodic work. On a real clock, a guest that gets a third of a core
    does nothing else. On this one it is a slow machine, whatever the load on ours.
    """
    machine = ["-smp", "1,sockets=1", "-icount", "shift=0"]
    if disk:
        machine += ["-drive", f"file={disk},format=raw,if=virtio,cache=unsafe"]
    modules = ["virtio_blk", "crc32_generic", "rdma_rxe", "rdma_ucm", "ib_umad", "veth"]
    with Guest(folder, kernel="6.12", modules=modules, qemu_args=machine) as guest:
        guest.run("""
            for n in 0 1; do
                ip link add nic$n up type veth peer far$n; ip link set far$n up
                ip address add 192.0.2.1$n/32 dev nic$n
                rdma link add rxe$n type rxe netdev nic$n
            done
        """)
        yield guest


def with_host_folders(pod_spec):
    for number, folder in enumerate(HOST_FOLDERS):
        pod_spec.setdefault("volumes", []).append({"name": f"host-{number}", "hostPath": {"path": folder}})
        for container in pod_spec["containers"]:
            mount = {"name": f"host-{number}", "mountPath": folder, "readOnly": True}
            container.setdefault("volumeMounts", []).append(mount)
    return pod_spec


class Cluster:
    """etcd, the API server, two controllers, the scheduler, kubelet and containerd 2.

    `images` are the names to give an empty image that works `with_host_folders`. The guest has a
    `disk_with_image`. All ends with the guest.
    """

    def __init__(self, guest, images):
        self.guest = guest
        self._token = secrets.token_hex(16)
        self._path = f"PATH={kubernetes_binaries()}:{containerd_config.binaries('2')}:$PATH"
        self._write_files(images)
        guest.run(
            """
            for d in /var/lib/kubelet /etc/containerd /etc/cni/net.d /var/log/pods; do
                mkdir -p $d; mount -t tmpfs tmpfs $d
            done
            modprobe -a crc32c_generic ext4; mkdir -p /var/lib/containerd; mount /dev/vda /var/lib/containerd
            cp config.toml /etc/containerd; cp pods.conflist /etc/cni/net.d
            openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=api \
                -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem
            """
        )
        self._start("etcd --data-dir /run/etcd")
        self._start(
            "kube-apiserver --etcd-servers http://127.0.0.1:2379 --token-auth-file tokens.csv"
            " --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --endpoint-reconciler-type none"
            " --tls-cert-file cert.pem --tls-private-key-file key.pem --service-account-issuer test"
            " --service-account-key-file cert.pem --service-account-signing-key-file key.pem"
            " --service-cluster-ip-range 203.0.113.0/24 --allow-privileged"
            " --enable-priority-and-fairness=false --watch-cache=false"
            " --disable-admission-plugins ServiceAccount,TaintNodesByCondition"
        )
        self.containerd = self._start("containerd").wait_for_output("successfully booted", DEADLINE)
        guest.run(f'{self._path}; for f in *.tar; do ctr -n k8s.io images import "$f"; done', DEADLINE)
        guest.run(f"until {self._curl('GET', '/readyz')}; do sleep 2; done", DEADLINE)

        client = "--kubeconfig kubeconfig"
        self.kubelet = self._start(
            f"kubelet {client} --config kubelet.json --node-ip 192.0.2.10 --housekeeping-interval 10m"
        )
        client += " --leader-elect=false --secure-port 0"
        self._start(f"kube-controller-manager {client} --controllers daemonset,garbagecollector")
        self._start(f"kube-scheduler {client}")

    def api(self, method, path, body=None):
        """Unknown fields are an error."""
        command = self._curl(method, path) + (" --url-query fieldValidation=Strict" if body else "")
        if body is not None:
            kind = "merge-patch+json" if method == "PATCH" else "json"
            command += f" -H 'Content-Type: application/{kind}' -d {shlex.quote(json.dumps(body))}"
        return json.loads(self.guest.run(command, DEADLINE).stdout)

    def helm(self, *args):
        options = ["--kubeconfig=kubeconfig", "--namespace=kube-system"]
        return self.guest.run(shlex.join(map(str, [chart_tool("helm"), *options, *args])), DEADLINE).stdout

    def pods(self, namespace):
        return self.api("GET", f"/api/v1/namespaces/{namespace}/pods")["items"]

    def ready_pods(self, namespace):
        """The pods by name, if there are some and all are ready."""
        pods = self.pods(namespace)
        states = [s for pod in pods for s in pod["status"].get("containerStatuses", [{"ready": False}])]
        return all(state["ready"] for state in states) and {pod["metadata"]["name"]: pod for pod in pods}

    def until(self, condition):
        """Each question costs the guest real work, so it is asked only every few seconds."""

        def paced():
            return condition() or not self.guest.run("sleep 2", DEADLINE)

        return self.guest.until(paced, self, DEADLINE)

    def start_in(self, pod, script):
        """Starts a shell script in the pod's first container, and returns the guest's job."""
        id = pod["status"]["containerStatuses"][0]["containerID"].removeprefix("containerd://")
        return self.guest.start(
            f"runc --root /run/containerd/runc/k8s.io exec {id} sh -ec {shlex.quote(script)}"
        )

    def sh(self, pod, script):
        return self.start_in(pod, script).wait(DEADLINE).stdout

    def __str__(self):
        logs = self.guest.run("tail -n 30 /var/log/pods/*/*/*.log", check=False).stdout
        return f"{self.kubelet}\n{logs}"

    def _start(self, command):
        return self.guest.start(f"{self._path}; exec {command}")

    def _curl(self, method, path):
        options = (
            f"-sS --fail-with-body --noproxy '*' --cacert cert.pem -H 'Authorization: Bearer {self._token}'"
        )
        return f"curl {options} -X {method} {SERVER}{path}"

    def _write_files(self, images):
        shared = self.guest.shared
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [
                {"name": "test", "cluster": {"server": SERVER, "certificate-authority": "cert.pem"}}
            ],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (shared / "kubeconfig").write_text(json.dumps(kubeconfig))
        (shared / "tokens.csv").write_text(f"{self._token},test,1,system:masters\n")
        (shared / "kubelet.json").write_text(json.dumps(KUBELET))
        (shared / "pods.conflist").write_text(json.dumps(containerd_config.NETWORK))
        (shared / "config.toml").write_text(containerd_config.config())

        empty = self.guest.folder / "empty"
        (empty / "tmp").mkdir(parents=True)
        for name in ("bin", "sbin", "lib", "lib64"):
            (empty / name).symlink_to(f"usr/{name}")
        path = f"PATH={Path(sys.executable).parent}:{SYSTEM_PATH}"
        variables = [path, f"PYTHONPATH={Path(vsysfs.__file__).parents[1]}"]
        for number, name in enumerate(images):
            containerd_config.write_image(shared / f"{number}.tar", [name], empty, Env=variables)
