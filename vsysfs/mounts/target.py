"""A job's mount namespace, as the mounter works in it."""

import errno
import os
import stat
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from typing import Protocol

from vsysfs.base import linux
from vsysfs.base.channel import close_all
from vsysfs.base.listing import list_whole
from vsysfs.base.mountinfo import Mount, read_mounts
from vsysfs.base.nodes import open_in
from vsysfs.mounts.our_mounts import Site, Table, view_of, within

#: The times of a link or a mount point that we made, which tell it from one that the job made.
COPY_TIMES = (0, 0)


class Step(Protocol):
    """One change to a mount namespace. It is plain data, so that tests can look at it.

    A step that must succeed raises if it cannot. One that may fail returns, and then has changed no mount.
    """

    def apply(self, target: "Target") -> None: ...


class Target:
    """The mount namespace of a process. It is for a mounter that does one job and exits.

    Entering makes the job's root our own, so that no path leads out of it. Paths are absolute and hold no
    link. `mountpoint` is where the views are: in the namespace `home`, or else in the mounter's own.
    """

    def __init__(self, pid: int, rootfs: str = "/", mountpoint: str = "", home: int | None = None) -> None:
        self.namespace = os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)
        self._network = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
        self._root = open_in(os.open(f"/proc/{pid}/root", os.O_PATH), rootfs, os.O_PATH | os.O_DIRECTORY)
        if not linux.may_mount():
            # A user has every capability in a user namespace of their own making, and in those below it.
            # The job may be in one below, from which `home` could not be entered.
            linux.setns(linux.owner_of(self.namespace if home is None else home), linux.CLONE_NEWUSER)
            linux.unshare(linux.CLONE_NEWNS)
        self._proc = os.open("/proc/self", os.O_PATH)
        self._outside = self._own_namespace()
        self._mountpoint, self._home = mountpoint, self._outside if home is None else home
        #: The folder of the view that we work for, once the goal has named it.
        self.folder = ""
        #: The SELinux label of the job's mounts, likewise.
        self.label = ""
        self.table = Table([])
        #: Clones of the host's device nodes by number, for a mounter that cannot go outside any more.
        self.host_nodes: dict[int, int] = {}
        self._opened: list[int] = []
        self._bare: dict[Site, int] = {}
        self._on_bench: set[int] = set()

    # Namespaces

    def _own_namespace(self) -> int:
        return os.open("ns/mnt", os.O_RDONLY, dir_fd=self._proc)

    def enter(self) -> None:
        linux.setns(self.namespace, linux.CLONE_NEWNS)
        os.fchdir(self._root)
        os.chroot(".")

    def leave_chroot(self, folder: str) -> None:
        """If the process has entered a chroot, work from the namespace's root instead of the process's.

        That is the case if this view is mounted on the namespace's own /sys. Call `enter` afterwards.
        """
        linux.setns(self.namespace, linux.CLONE_NEWNS)
        if not os.path.samestat(os.stat("/"), os.fstat(self._root)):
            mounts = read_mounts("mountinfo", self._proc)
            if any(view_of(mount) == folder and within(mount.point, "/sys") for mount in mounts):
                self._root = os.open("/", os.O_PATH | os.O_DIRECTORY)

    @contextmanager
    def _visiting(self, namespace: int) -> Iterator[None]:
        linux.setns(namespace, linux.CLONE_NEWNS)
        try:
            yield
        finally:
            self.enter()

    def outside(self) -> AbstractContextManager[None]:
        """Work in the mounter's own namespace. The kernel clones only mounts of the caller's namespace."""
        return self._visiting(self._outside)

    @contextmanager
    def at_view(self) -> Iterator[str]:
        """Work where the FUSE mount is. Yields the path of the view."""
        with self._visiting(self._home):
            yield f"{self._mountpoint}/{self.folder}"

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Work in a scratch copy of the namespace, to build a tree that is then mounted in one step."""
        table = self.table
        linux.unshare(linux.CLONE_NEWNS)
        try:
            # The job's root may be no mount point, so start from the namespace's.
            with (
                linux.closing_fd(os.open("/", os.O_PATH)) as root,
                linux.closing_fd(self._own_namespace()) as copy,
            ):
                linux.setns(copy, linux.CLONE_NEWNS)
                linux.mount("", "/", flags=linux.MS_REC | linux.MS_PRIVATE)
                os.fchdir(root)
                os.chroot(".")
            yield
        finally:
            self.table = table
            self.enter()

    @cached_property
    def _workshop(self) -> tuple[int, int]:
        with self.rehearsal():
            return self._own_namespace(), os.open("/", os.O_PATH)

    @contextmanager
    def workshop(self, tree: int) -> Iterator[None]:
        """Mount a detached tree in a namespace that nobody else sees, and work on it there by its descriptor.

        This is needed because, before Linux 6.15, nothing can be mounted on a detached tree or cloned from
        it.
        """
        namespace, bench = self._workshop
        with self._visiting(namespace):
            if tree not in self._on_bench:
                linux.move_mount(tree, bench)
                self._on_bench.add(tree)
            yield

    # Looking

    def read_table(self) -> Table:
        if (mounts := read_mounts("mountinfo", self._proc)) != self.table.mounts:
            self.table = Table(mounts)
        return self.table

    def open(self, path: str) -> int:
        """Return an O_PATH descriptor, which lasts until `let_go`."""
        self._opened.append(linux.openat2(linux.AT_FDCWD, path, os.O_PATH, linux.RESOLVE_NO_SYMLINKS))
        return self._opened[-1]

    def let_go(self) -> None:
        """Close what `open` has opened, which would keep its mounts busy."""
        close_all(self._opened)
        self._opened = []
        os.chdir("/")

    def find(self, path: str) -> int | None:
        """As `open`, but return None if there is no such path, or a link is in its way."""
        try:
            return self.open(path)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise
            return None

    def names(self, folder: str) -> list[str]:
        with linux.closing_fd(os.open(".", os.O_RDONLY, dir_fd=self.open(folder))) as fd:
            return sorted(list_whole(fd))

    def real(self, path: str) -> str | None:
        """Return where a path leads once the image's links are followed, or None if it leads nowhere."""
        try:
            with linux.closing_fd(open_in(self._root, path)) as fd:
                return os.readlink(f"fd/{fd}", dir_fd=self._proc)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def mount_of(self, fd: int) -> Mount | None:
        with linux.closing_fd(os.open(f"fdinfo/{fd}", os.O_RDONLY, dir_fd=self._proc)) as file:
            info = os.read(file, 4096).split()
        number = int(info[info.index(b"mnt_id:") + 1])
        return self.table.by_id.get(number) or self.read_table().by_id.get(number)

    def kernel_fs(self, kind: str, path: str) -> str | None:
        """Return where sysfs or procfs is. If the image has a link there, the runtime followed it."""
        points = [mount.point for mount in self.table.mounts if mount.kind == kind and mount.root == "/"]
        if path in points:
            return path
        return points[0] if points and os.path.islink(path) else None

    # Real folders

    def uncovered(self, path: str) -> int:
        """Return a detached clone of the filesystem at a path, with none of our mounts on it."""
        if (clone := clone_alone(self.open(path))) is not None:
            return clone
        if not any(mount.ours for mount in self.read_table().mounts):
            return linux.clone_tree(self.open(path), recursive=True)
        with self.rehearsal():
            self.unmount_all(path, lambda mount: mount.ours or self.table.is_replayed(mount))
            return linux.clone_tree(self.open(path), recursive=True)

    def bare_sysfs(self, site: Site, *, inner: bool) -> int:
        """Return the whole real sysfs with no covers: the site's own if possible, else one from outside."""
        if site not in self._bare:
            top = self.table.top(site.point)
            clone = None if site.folder else clone_alone(self.open(site.point))
            if clone is None and not (inner or site.folder):
                clone = self.uncovered(site.point)
            self._bare[site] = self.sysfs_from_outside(top.device if top else 0) if clone is None else clone
        return self._bare[site]

    def sysfs_from_outside(self, device: int) -> int:
        """Return the outside sysfs with this device number, or else the mounter's own.

        This is for a namespace whose own sysfs lies under covers that are locked.
        """
        return next((fd for fd in self.outside_sysfs if os.fstat(fd).st_dev == device), self.outside_sysfs[0])

    @cached_property
    def outside_sysfs(self) -> list[int]:
        """The mounter's own sysfs, and a new one of the job's network namespace if we may make that."""
        with self.outside():
            own = os.open("/sys", os.O_PATH)
            trees = [clone_alone(own) or linux.clone_tree(own, recursive=True)]
            with suppress(OSError):
                linux.setns(self._network, linux.CLONE_NEWNET)
                trees.append(linux.new_mount("sysfs", {"source": "sysfs"}))
        return trees

    # Changing

    def new_tmpfs(self, *, read_only: bool = False, source: str = "") -> int:
        """Return a detached, empty tmpfs on which device nodes work. Unless `source` is given, it is ours."""
        options = {"source": source or f"vsysfs:{self.folder}", "mode": "755", "size": "64k"}
        # SELinux lets a container list a tmpfs, and open the nodes in it, only if that has its label.
        fd = linux.new_mount("tmpfs", options | ({"context": self.label} if self.label else {}))
        if read_only:
            linux.set_mount(fd, read_only=True)
        return fd

    def put(self, source: int, path: str, *, beneath: bool = False) -> None:
        """Mount a detached tree at a path, in this namespace only."""
        fd = self.open(path)
        under = self.mount_of(fd)
        if under and under.shared:  # or a bind of the host's /sys would pass the mount on to the host
            linux.set_mount(self.open(under.point), linux.MS_SLAVE)
            self.table.by_id[under.id] = under._replace(shared=False)
        linux.move_mount(source, fd, beneath=beneath)

    def unmount(self, path: str, flags: int = linux.MNT_DETACH) -> None:
        folder, name = os.path.split(path)
        os.fchdir(self.open(folder))
        linux.umount(name, flags)

    def unmount_all(self, folder: str, is_unwanted: Callable[[Mount], bool]) -> bool:
        """In a rehearsal, unmount the unwanted mounts at and below a folder, with all that is on them.

        Return whether any went. Those that are locked stay.
        """
        went, locked = False, set[str]()
        unwanted = set(filter(is_unwanted, self.read_table().mounts))
        while True:
            table = self.read_table()
            stacks = {
                top.point: [mount for mount in table.chain(top.point) if mount.point == top.point]
                for top in table.reachable(folder)
            }
            points = [point for point, stack in stacks.items() if not unwanted.isdisjoint(stack)]
            # Only the outermost, so that no path leads through a cover.
            outermost = [p for p in points if not within(os.path.dirname(p), *points) and p not in locked]
            if not outermost:
                return went
            for point in outermost:
                try:
                    self.unmount(point)
                    went = True
                except OSError:
                    locked.add(point)

    def remove(self, path: str) -> None:
        """Remove a name, which may be a bind mount, from a tmpfs that is the job's alone."""
        with suppress(OSError):
            self.unmount(path)
        folder, name = os.path.split(path)
        try:
            os.unlink(name, dir_fd=self.open(folder))
        except IsADirectoryError:
            os.rmdir(name, dir_fd=self.open(folder))

    @contextmanager
    def rebuilt(self, folder: str, without: Collection[str]) -> Iterator[tuple[int, int]]:
        """Replace a folder that we must not change by a tmpfs with its children bound in.

        Yields the old folder and the new, for the caller to add to before anyone sees it.
        """
        with self.rehearsal():
            old = os.open(".", os.O_RDONLY, dir_fd=self.open(folder))
            children = {}
            for name in set(list_whole(old)).difference(without):
                with suppress(FileNotFoundError):
                    children[name] = copy_of(old, name)
            original = linux.clone_tree(old, recursive=True)
            new = self.new_tmpfs()
            linux.move_mount(new, old)
            for name, child in children.items():
                add_copy(new, name, child)
            yield original, new
            whole = linux.clone_tree(new, recursive=True)
        self.put(whole, folder)


def clone_alone(fd: int) -> int | None:
    """Clone a folder without the mounts in it. Return None if some of those are locked to it.

    The kernel locks the mounts that a namespace inherits from another user namespace.
    """
    try:
        return linux.clone_tree(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return None


def open_below(tree: int, path: str, resolve: int = 0) -> int:
    """Open a relative path by way of a tree's descriptor, which works even if no path leads to the tree."""
    return linux.openat2(tree, path, os.O_PATH, linux.RESOLVE_NO_SYMLINKS | resolve)


def copy_of(folder: int, name: str) -> int | str:
    """Return what `add_copy` needs of a name in a folder: a link's text, or else a clone."""
    with linux.closing_fd(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)) as fd:
        is_link = stat.S_ISLNK(os.fstat(fd).st_mode)
        return os.readlink("", dir_fd=fd) if is_link else linux.clone_tree(fd, recursive=True)


def add_copy(folder: int, name: str, copy: int | str) -> None:
    if isinstance(copy, str):
        os.symlink(copy, name, dir_fd=folder)
        os.utime(name, COPY_TIMES, dir_fd=folder, follow_symlinks=False)
    else:
        bind_into(folder, name, copy)


def bind_into(folder: int, name: str, source: int) -> None:
    """Make a mount point in one of our tmpfs folders, and mount a detached tree on it. Closes `source`."""
    status = os.fstat(source)
    if stat.S_ISDIR(status.st_mode):
        os.mkdir(name, 0o755, dir_fd=folder)
    # The mount point gives a listing its type, and is all that `mount --bind /dev` takes into a chroot.
    elif not make_node(folder, name, status.st_mode, status.st_rdev, status.st_uid, status.st_gid):
        # Anyone may make the character node 0:0, but no block node.
        kind = 0 if stat.S_ISBLK(status.st_mode) else stat.S_IFMT(status.st_mode)
        os.mknod(name, 0o644 | kind, dir_fd=folder)
    os.utime(name, COPY_TIMES, dir_fd=folder, follow_symlinks=False)
    bind_onto(folder, name, source)


def bind_onto(folder: int, name: str, source: int) -> None:
    """Mount a detached tree on a name that exists. Closes `source`."""
    with linux.closing_fd(source), linux.closing_fd(open_below(folder, name)) as point:
        linux.move_mount(source, point)


def make_node(folder: int, name: str, mode: int, rdev: int, uid: int, gid: int) -> bool:
    """Make a device node. Return False if we may not, or if the mode and number are no device's."""
    if not (rdev and (stat.S_ISCHR(mode) or stat.S_ISBLK(mode))):
        return False
    try:
        os.mknod(name, mode, rdev, dir_fd=folder)
    except PermissionError:
        return False
    os.chown(name, uid, gid, dir_fd=folder, follow_symlinks=False)
    return True
