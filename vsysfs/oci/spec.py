"""Reads what a container is, and was granted, from its OCI config."""

import errno
import itertools
import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from vsysfs.base import linux
from vsysfs.base.errors import Failure
from vsysfs.base.linux import closing_fd
from vsysfs.base.listing import list_whole
from vsysfs.base.mountinfo import Mount, read_mounts
from vsysfs.base.nodes import find_nodes, is_device_number, open_in
from vsysfs.oci.container import Config, Container
from vsysfs.oci.device_rules import allows, forbidden_nodes, rules_of
from vsysfs.oci.hook_entry import is_ours

# The same facts under containerd's key and under CRI-O's.
_TYPE = ("io.kubernetes.cri.container-type", "io.kubernetes.cri-o.ContainerType")
_SANDBOX = ("io.kubernetes.cri.sandbox-id", "io.kubernetes.cri-o.SandboxID")
_NAMESPACE = ("io.kubernetes.cri.sandbox-namespace", "io.kubernetes.pod.namespace")
_POD = ("io.kubernetes.cri.sandbox-name", "io.kubernetes.pod.name")
_NAME = ("io.kubernetes.cri.container-name", "io.kubernetes.container.name")
#: What a node's agents mount from the host. Kubelet's --root-dir may have any place and name.
_AGENT_VOLUME = re.compile(
    r"/dev/infiniband"
    r"|.*/kubelet/(plugins|device-plugins(/kubelet\.sock)?)"
    r"|.*/plugins_registry"
    r"|(/var)?/run/nri(/nri\.sock)?"
)


class OutOfReach(Failure):
    """This user may not look into the container's process.

    crun makes its child undumpable. Then only root of the user namespace that crun began in may enter it.
    """


def rootfs_of(config: Config, bundle: str) -> str:
    return posixpath.join(bundle, (config.get("root") or {}).get("path", "rootfs"))


@contextmanager
def container_root(pid: int, rootfs: str) -> Iterator[int]:
    """Yield a descriptor of the container's root folder, with the container's mounts below it.

    Hooks run before `pivot_root`, so that folder is still at `rootfs` in the process's mount namespace.
    """
    try:
        outer = os.open(f"/proc/{pid}/root", os.O_PATH | os.O_DIRECTORY)
    except PermissionError:
        raise OutOfReach(
            "its runtime lets this user see nothing of it; run a rootless crun under `podman unshare`"
        ) from None
    with closing_fd(outer), closing_fd(open_in(outer, rootfs, os.O_PATH | os.O_DIRECTORY)) as root:
        yield root


def _agreed(annotations: Mapping[str, str], keys: tuple[str, ...]) -> str | None:
    """Return the value that these annotations have, or None if they are absent or differ.

    An engine writes its own key, but may let a pod forge the other engine's key.
    """
    values = {annotations[key] for key in keys if key in annotations}
    return values.pop() if len(values) == 1 else None


def _mount_at(config: Config, path: str) -> Config | None:
    mounts = [m for m in config.get("mounts") or () if _destination(m) == path]
    return mounts[-1] if mounts else None


def _destination(mount: Config) -> str:
    return posixpath.normpath("/" + str(mount.get("destination", "")).lstrip("/"))


def _is_bind(mount: Config) -> bool:
    return mount.get("type") == "bind" or not {"bind", "rbind"}.isdisjoint(mount.get("options") or ())


def _agent_volume(config: Config) -> str:
    sources = (posixpath.normpath(m.get("source", "")) for m in filter(_is_bind, config.get("mounts") or ()))
    return next(filter(_AGENT_VOLUME.fullmatch, sources), "")


def _is_read_only(mount: Config) -> bool:
    modes = [option for option in mount.get("options") or () if option in ("ro", "rro", "rw", "rrw")]
    return bool(modes) and modes[-1].endswith("ro")


def _privileged(config: Config) -> bool:
    sysfs = _mount_at(config, "/sys")
    return bool(allows(rules_of(config), None, None)) or (sysfs is not None and not _is_read_only(sysfs))


def _read_only_in_sys(config: Config) -> tuple[str, ...]:
    mounts = {_destination(mount): mount for mount in config.get("mounts") or ()}
    paths = [path for path, mount in mounts.items() if _is_read_only(mount)]
    paths += map(posixpath.normpath, (config.get("linux") or {}).get("readonlyPaths") or ())
    return tuple(path for path in paths if f"{path}/".startswith("/sys/"))


def _search_depth(*ends: str) -> int:
    """Return how deep to search a bind mount for nodes, given its source or destination.

    A bind outside /dev is a volume, and is not searched. It may be large or remote, and the job could make
    nodes of its own there.
    """
    return 3 if any(f"{path}/".startswith("/dev/") for path in ends) else 0


def _granted(config: Config, root: int | None, own_dev: bool, pid: int | None) -> tuple[set[int], str]:
    """Return the device numbers of the container's nodes, and a warning if it may be unable to open some."""
    devices = (config.get("linux") or {}).get("devices") or ()
    numbers = [(d.get("major", 0), d.get("minor", 0)) for d in devices if d.get("type") in ("c", "u")]
    listed = {os.makedev(*pair) for pair in numbers if is_device_number(*pair)}
    if root is None:
        return listed, ""
    # A node that came with the image was not granted.
    in_dev = {rdev for _, rdev in find_nodes(root, "/dev")} if own_dev else set()
    bound: set[int] = set()
    for mount in filter(_is_bind, config.get("mounts") or ()):
        destination = _destination(mount)
        depth = _search_depth(destination, mount.get("source", ""))
        bound.update(rdev for _, rdev in find_nodes(root, destination, depth))
    forbidden, doubt = forbidden_nodes(config, bound - listed, pid) if pid else (set(), "")
    return listed | (in_dev | bound) - forbidden, doubt


def bound_nodes(config: Config) -> set[int]:
    """Return the device numbers of the nodes that bind mounts will bring, by looking at their sources."""
    with closing_fd(os.open("/", os.O_PATH)) as root:
        sources = [mount.get("source", "") for mount in filter(_is_bind, config.get("mounts") or ())]
        return {rdev for source in sources for _, rdev in find_nodes(root, source, _search_depth(source))}


def _netdevs(config: Config, root: int | None, pid: int | None) -> dict[str, str]:
    if root is not None:
        with suppress(OSError), closing_fd(open_in(root, "/sys")) as sysfs:
            is_volume = bool(pid and _mount_at(config, "/sys/class/net")) and not any(
                mount.ours and mount.point.endswith(("/sys/class", "/sys/class/net"))
                for mount in read_mounts(f"/proc/{pid}/mountinfo")
            )
            return netdevs_in(sysfs, is_volume=is_volume)
    return {}


def netdevs_in(sysfs: int, *, is_volume: bool = False) -> dict[str, str]:
    """Return the hardware interfaces that a container's sysfs lists, each with the name of its device.

    The host's sysfs no longer lists an interface that was moved into the container. The lookup crosses no
    mount, because that could be a cover, and the daemon must never wait on its own filesystem. Pass
    `is_volume` if the mount at class/net is known to be a volume, which is safe to enter.
    """
    found = {}
    with suppress(OSError):
        confined = linux.RESOLVE_NO_SYMLINKS | (0 if is_volume else linux.RESOLVE_NO_XDEV)
        folder = linux.openat2(sysfs, "class/net", os.O_RDONLY | os.O_DIRECTORY, confined)
        with closing_fd(folder):
            for name in list_whole(folder):
                with suppress(OSError):  # `bonding_masters` is no link
                    device = os.readlink(name, dir_fd=folder).removesuffix(f"/net/{name}")
                    if not device.endswith("/virtual"):
                        found[name] = posixpath.basename(device)
    return found


def _asked_views(config: Config) -> list[str]:
    names = []
    for entry in filter(is_ours, (config.get("hooks") or {}).get("createRuntime") or ()):
        args = entry.get("args") or []
        names += [value for flag, value in itertools.pairwise(args) if flag == "--view"]
        names += [word.removeprefix("--view=") for word in args if word.startswith("--view=")]
    return names


def container_from_config(
    id: str, config: Config, root: int | None, asked: Sequence[str] = (), pid: int | None = None
) -> Container:
    """Describe the container that a config makes.

    `root` is a descriptor of its root folder, with its mounts in place. Without one, only the nodes in
    `linux.devices` count. `pid` is its first process. Without one, its device rules are ignored.
    """
    annotations = config.get("annotations") or {}
    dev = _mount_at(config, "/dev")
    own_dev = dev is not None and dev.get("type") == "tmpfs" and not _is_bind(dev)
    namespace = _agreed(annotations, _NAMESPACE)
    variables = (word.partition("=") for word in (config.get("process") or {}).get("env") or ())
    nodes, doubt = _granted(config, root, own_dev, pid)
    return Container(
        id=id,
        name="/".join(filter(None, (namespace, _agreed(annotations, _POD), _agreed(annotations, _NAME)))),
        namespace=namespace,
        annotations=annotations,
        env={name: value for name, _, value in variables},
        nodes=frozenset(nodes),
        doubt=doubt,
        netdevs=_netdevs(config, root, pid),
        privileged=_privileged(config),
        pause=_agreed(annotations, _TYPE) == "sandbox"
        and all(annotations.get(k, id) == id for k in _SANDBOX),
        agent_volume=_agent_volume(config),
        views=tuple(dict.fromkeys([*_asked_views(config), *asked])),
        masked=tuple((config.get("linux") or {}).get("maskedPaths") or ()),
        own_dev=own_dev,
        read_only=_read_only_in_sys(config),
    )


def container_at_hook(id: str, config: Config, bundle: str, pid: int, asked: Sequence[str] = ()) -> Container:
    """Describe the container that a `createRuntime` hook is called for. Raises OutOfReach or OSError.

    gVisor gives hooks the pid of its kernel, and Kata that of its hypervisor. Neither process has the
    container's mounts, and such a container gets none of the host's nodes.
    """
    destinations = [_destination(mount) for mount in config.get("mounts") or ()]
    with ExitStack() as stack:
        try:
            root = stack.enter_context(container_root(pid, rootfs_of(config, bundle)))
        except FileNotFoundError:
            os.stat(f"/proc/{pid}/root")  # a process that has exited is an error
        else:
            if not destinations or any(_is_on_another_mount(root, path) for path in destinations):
                return container_from_config(id, config, root, asked, pid)
    return replace(container_from_config(id, config, None), nodes=frozenset(), own_kernel=True)


def _is_on_another_mount(root: int, path: str) -> bool:
    try:
        os.close(linux.openat2(root, path, os.O_PATH, linux.RESOLVE_IN_ROOT | linux.RESOLVE_NO_XDEV))
    except OSError as error:
        return error.errno != errno.ENOENT
    return False


def masked_paths(pid: int) -> tuple[str, ...]:
    """Return the `maskedPaths` of a container that is already running, from its mount table."""
    return tuple(
        mount.point
        for mount in read_mounts(f"/proc/{pid}/mountinfo")
        if mount.point.startswith(("/sys/", "/proc/")) and not mount.ours and _is_mask(mount)
    )


def _is_mask(mount: Mount) -> bool:
    """Return whether a mount is one with which a runtime hides a path.

    Runtimes hide a file under /dev/null, and a folder under an empty tmpfs or crun's empty folder.
    """
    is_empty_tmpfs = mount.kind == "tmpfs" and mount.read_only and mount.root == "/"
    return is_empty_tmpfs or mount.root == "/null" or mount.root.endswith("/.empty-directory")
