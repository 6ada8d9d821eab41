"""One function for each parser of ours. It takes any bytes, and raises only if the parser is at fault."""

import contextlib
import json
import os
import re
import socket
import struct

from google.protobuf.message import DecodeError

from vsysfs.base import protocol
from vsysfs.base.channel import Channel
from vsysfs.base.control import REQUEST_LIMIT
from vsysfs.base.errors import Failure
from vsysfs.base.linux import closing_fd, memfd_create
from vsysfs.base.memory_files import MemoryFiles
from vsysfs.base.mountinfo import read_mounts
from vsysfs.frontends.nri import messages, translate, ttrpc
from vsysfs.fs.inodes import NUMBER_BITS, InodeTable
from vsysfs.oci import hook, spec
from vsysfs.oci.config_file import read_config
from vsysfs.oci.device_rules import allows, rules_of
from vsysfs.view.verdict import Entry

JOURNAL_MAGIC = b"vsysfs inodes 1\n"


@contextlib.contextmanager
def file_of(data):
    with closing_fd(memfd_create("input")) as fd:
        os.write(fd, data)
        yield fd


def assert_plain(container):
    """What the daemon saves, logs or opens of a container must be text that has bytes."""
    texts = [container.id, container.name, *container.masked, *container.views]
    for mapping in (container.annotations, container.labels, container.env):
        texts += [*mapping, *mapping.values()]
    for text in texts:
        assert isinstance(text, str)
        os.fsencode(text)


class Pipe:
    """A stream that never waits, so that its users need no event loop."""

    def __init__(self, data=b""):
        self.data = data

    async def send_all(self, data):
        self.data += data

    async def receive_some(self, size):
        part, self.data = self.data[: min(size, 61)], self.data[min(size, 61) :]
        return part


def finish(coroutine):
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("it waits")


def framed_for_nri(body):
    pipe = Pipe()
    finish(ttrpc.Transport(pipe).send(ttrpc.Frame(ttrpc.PLUGIN, 1, ttrpc.REQUEST, body)))
    return pipe.data


def ttrpc_frames(data):
    assert finish(ttrpc.Transport(Pipe(framed_for_nri(data))).receive()).body == data
    transport = ttrpc.Transport(Pipe(data))
    with contextlib.suppress(Failure, DecodeError):
        while True:
            request = messages.decode("Request", finish(transport.receive()).body)
            event = messages.decode("Event", request.payload)
            event.container.pid = 0  # it would be looked up in /proc
            assert_plain(translate.describe_container(event.pod, event.container))


def framed(body):
    return len(body).to_bytes(4, "big") + body


def control_protocol(data):
    for sent in (data, framed(data)):
        ours, theirs = socket.socketpair()
        with theirs:
            theirs.sendall(sent[:REQUEST_LIMIT])
        with Channel(ours, REQUEST_LIMIT) as channel:
            try:
                fields, _ = channel.pull()
            except (EOFError, ValueError):
                continue
        if message := protocol.decode(fields):
            assert protocol.decode(json.loads(json.dumps(protocol.encode(message)))) == message
    with contextlib.suppress(ValueError):
        assert isinstance(hook._parse(data), dict)


def mountinfo(data):
    """Only the kernel writes this file, but a container chooses the names in it, which NULs part here."""
    root, point, subtype, source = (*data.split(b"\0"), b"", b"", b"")[:4]
    names = [b"/" + root, b"/" + point, b"fuse." + subtype, source]
    escaped = [re.sub(rb"[ \t\n\\]", lambda match: b"\\%03o" % match[0][0], name) for name in names]
    with file_of(b"7 1 0:5 %b %b ro,nosuid shared:2 - %b %b rw\n" % tuple(escaped) * 2) as fd:
        first, second = read_mounts(f"/proc/self/fd/{fd}")
    assert [first.root, first.point, first.kind, first.source] == [*map(os.fsdecode, names)]
    assert first == second and first.read_only and first.shared


def inode_journal(data):
    files = MemoryFiles()
    files.replace("journal", JOURNAL_MAGIC + data)
    table = InodeTable("journal", files)
    assert sorted(table.by_number.values()) == sorted(table.by_path.values())
    assert all(0 < number < 1 << NUMBER_BITS for number in table.by_number)
    assert table.absent == sum(inode.entry is None for inode in table.by_path.values())
    table.remember("class", Entry(0o40755), True)
    table.save()
    assert InodeTable("journal", files).by_path == table.by_path
    files.remove("journal")


def hook_config(data):
    with file_of(data) as fd:
        try:
            config = read_config(fd)
        except Failure:
            return
    assert_plain(spec.container_from_config("id", config, None))
    os.fsencode(spec.rootfs_of(config, "/bundle"))
    allows(rules_of(config), 195, 0)


def journal_record(number, path, flags=3):
    return struct.pack("=IBIQQHH", number, flags, 0o40755, 0, 0, len(path), 0) + path


_NODE = {"type": "c", "major": 195, "minor": 0}
_MOUNT = {"destination": "/dev", "type": "tmpfs", "source": "tmpfs", "options": ["ro"]}
_CONTAINER = {"id": "c", "name": "n", "env": [b"A=b"], "linux": {"devices": [_NODE]}}
_EVENT = messages.encode("Event", pod={"name": "p", "namespace": "default"}, container=_CONTAINER)
_CONFIG = {
    "root": {"path": "rootfs"},
    "process": {"env": ["A=b"]},
    "annotations": {"io.kubernetes.cri.sandbox-name": "p"},
    "mounts": [_MOUNT, _MOUNT | {"destination": "/sys"}],
    "hooks": {"createRuntime": [{"path": "vsysfs-hook", "args": ["--view", "v"]}]},
    "linux": {
        "devices": [_NODE],
        "resources": {"devices": [_NODE | {"access": "rw"}]},
        "maskedPaths": ["/a"],
    },
}

#: Each parser, with a good input for the fuzzer to start from.
PARSERS = {
    ttrpc_frames: framed_for_nri(messages.encode("Request", method="StartContainer", payload=_EVENT)),
    control_protocol: json.dumps(protocol.encode(protocol.Attach("id", "/bundle", "view"))).encode(),
    mountinfo: b"a b\0 - \\040\0x\n\0vsysfs",
    inode_journal: journal_record(1, b"") + journal_record(2, b"bus") + journal_record(2, b"bus", 16),
    hook_config: json.dumps(_CONFIG).encode(),
}
