"""An NRI plugin that gives pods RDMA devices in the way that dranet does, with no DRA behind it.

It has dranet's index, and like dranet adds `rdma_cm` and the adapter's `uverbs`, `umad` and `issm` nodes to
every container of the pod, by number alone. The pod annotation CLAIM names the adapters in place of a claim.

Arguments: the NRI socket and the sysfs to read.
"""

import sys
from pathlib import Path

import trio

from vsysfs.frontends.nri import ttrpc
from vsysfs.frontends.nri.messages import CREATE_CONTAINER, decode, encode

CLAIM = "test/rdma-claim"
PROGRAM = __file__


def devices(sysfs, adapters):
    folders = [
        file.parent
        for kind in ("verbs", "mad")
        for file in sysfs.glob(f"class/infiniband_{kind}/*/ibdev")
        if file.read_text().strip() in adapters
    ]
    for folder in folders and [*folders, sysfs / "class/misc/rdma_cm"]:
        major, minor = map(int, (folder / "dev").read_text().split(":"))
        yield {"path": f"/dev/infiniband/{folder.name}".encode(), "type": "c", "major": major, "minor": minor}


def answer(request, sysfs):
    if request.method == "Configure":
        return encode("Configured", events=1 << (CREATE_CONTAINER - 1))
    if request.method == "CreateContainer":
        annotations = {
            p.key.decode(): p.value.decode() for p in decode("Event", request.payload).pod.annotations
        }
        claimed = annotations.get(CLAIM, "").split(",")
        return encode("Created", adjust={"linux": {"devices": list(devices(sysfs, claimed))}})
    return b""


async def main(socket_path, sysfs):
    transport = ttrpc.Transport(await trio.open_unix_socket(socket_path))
    hello = encode("Register", name="dra.net", index="00")
    call = encode("Request", service="nri.pkg.api.v1alpha1.Runtime", method="RegisterPlugin", payload=hello)
    await transport.send(ttrpc.Frame(ttrpc.RUNTIME, 1, ttrpc.REQUEST, call))
    while frame := await transport.receive():
        if frame.kind == ttrpc.REQUEST:
            request = decode("Request", frame.body)
            response = encode("Response", payload=answer(request, Path(sysfs)))
            await transport.send(ttrpc.Frame(ttrpc.PLUGIN, frame.stream, ttrpc.RESPONSE, response))
            print(request.method, flush=True)


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
