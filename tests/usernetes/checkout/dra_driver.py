"""A DRA kubelet plugin that stands in for dranet and for NVIDIA's ComputeDomain driver.

As dra.net it publishes the adapters that it finds in its own /sys, and as compute-domain.nvidia.com three
IMEX channels. It gives both as CDI devices. It runs in a pod, with Debian's Python, gRPC and kubectl.
"""

import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

NODE = "node"
SOCKETS = "/var/lib/kubelet/plugins_registry"


def message(*fields):
    """Encode protobuf from (number, text or bytes) pairs. The four calls need no other kind of field."""
    data = b""
    for number, value in fields:
        content = value.encode() if isinstance(value, str) else value
        assert len(content) < 1 << 14
        data += bytes([number << 3 | 2, len(content) & 127 | 128, len(content) >> 7]) + content
    return data


def fields_of(data):
    """Yield the (number, bytes) pairs of such a message."""
    while data:
        size, start = (data[1], 2) if data[1] < 128 else (data[1] & 127 | data[2] << 7, 3)
        yield data[0] >> 3, data[start : start + size]
        data = data[start + size :]


def claims_in(request):
    """Yield each claim's namespace, uid and name."""
    for _, claim in fields_of(request):
        yield [value.decode() for _, value in sorted(fields_of(claim))]


def kubectl(*args, input=None):
    return subprocess.run(
        ["kubectl", *args], input=input, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def adapters():
    """Return each adapter's attributes and nodes. As for one with no netdev, there is no `encapsulation`."""
    files = Path("/sys/class/infiniband_verbs").glob("*/ibdev")
    verbs = {file.read_text().strip(): file.parent.name for file in files}
    return {
        path.name: (
            {"rdma": {"bool": True}},
            [f"/dev/infiniband/{verbs[path.name]}", "/dev/infiniband/rdma_cm"],
        )
        for path in Path("/sys/class/infiniband").iterdir()
    }


def channels():
    return {
        f"channel-{n}": ({"id": {"int": n}}, [f"/dev/nvidia-caps-imex-channels/channel{n}"]) for n in range(3)
    }


class Driver(grpc.GenericRpcHandler):
    def __init__(self, name, devices):
        self.name, self.devices = name, devices
        self.kind = f"{name}/device"
        self.socket = f"{SOCKETS}/{name}.sock"
        self.server = grpc.server(ThreadPoolExecutor(2), [self])

    def start(self):
        cdi = [
            {"name": name, "containerEdits": {"deviceNodes": [{"path": path} for path in nodes]}}
            for name, (_, nodes) in self.devices.items()
        ]
        spec = {"cdiVersion": "0.5.0", "kind": self.kind, "devices": cdi}
        Path(f"/var/run/cdi/{self.name}.json").write_text(json.dumps(spec))
        self.server.add_insecure_port(f"unix:{self.socket}")
        self.server.start()

    def service(self, call):
        handler = {
            "/pluginregistration.Registration/GetInfo": self.describe,
            "/pluginregistration.Registration/NotifyRegistrationStatus": self.publish,
            "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/NodePrepareResources": self.prepare,
            "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/NodeUnprepareResources": self.unprepare,
        }.get(call.method)
        return handler and grpc.unary_unary_rpc_method_handler(lambda request, _: handler(request))

    def describe(self, _):
        return message((1, "DRAPlugin"), (2, self.name), (3, self.socket), (4, "v1.DRAPlugin"))

    def publish(self, _):
        """kubelet deletes the slices of a driver that is not registered, so they follow its word."""
        spec = {
            "driver": self.name,
            "nodeName": NODE,
            "pool": {"name": NODE, "generation": 1, "resourceSliceCount": 1},
            "devices": [{"name": name, "attributes": found[0]} for name, found in self.devices.items()],
        }
        head = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": {"name": self.name}}
        options = {"input": json.dumps(head | {"spec": spec})}
        threading.Thread(target=kubectl, args=["apply", "--validate=false", "-f-"], kwargs=options).start()
        return b""

    def prepare(self, request):
        entries = []
        for namespace, uid, name in claims_in(request):
            path = f"/apis/resource.k8s.io/v1/namespaces/{namespace}/resourceclaims/{name}"
            results = json.loads(kubectl("get", "--raw", path))["status"]["allocation"]["devices"]["results"]
            devices = [
                (
                    1,
                    message(
                        (1, r["request"]), (2, r["pool"]), (3, r["device"]), (4, f"{self.kind}={r['device']}")
                    ),
                )
                for r in results
            ]
            entries.append((1, message((1, uid), (2, message(*devices)))))
        return message(*entries)

    def unprepare(self, request):
        return message(*((1, message((1, uid), (2, b""))) for _, uid, _ in claims_in(request)))


if __name__ == "__main__":
    drivers = [Driver("dra.net", adapters()), Driver("compute-domain.nvidia.com", channels())]
    for driver in drivers:
        driver.start()
    threading.Event().wait()
