"""A container's mount namespace, as the mounter works in it."""

import errno
import os
import stat
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress

from vsysfs.base import linux
from vsysfs.base.listing import list_whole
from vsysfs.base.mountinfo import Mount, read_mounts
from vsysfs.base.nodes import open_in
from vsysfs.mounts.our_mounts import is_replayed


class Target:
    """For a process that does one job and exits, and so does not close what it opens.

    Entering makes the container's root our own, so that no path leads out of it. Paths are absolute and hold
    no link.
    """

    def __init__(self, namespace: int, root: int) -> None:
        self._namespace = namespace
        self._root = root
        self._proc = os.open("/proc/self", os.O_PATH)
        self.mounts: dict[int, Mount] = {}

    def enter(self) -> None:
        linux.setns(self._namespace, linux.CLONE_NEWNS)
        os.fchdir(self._root)
        os.chroot(".")
        self.read_mounts()

    def read_mounts(self) -> None:
        self.mounts = {mount.id: mount for mount in read_mounts("mountinfo", self._proc)}

    def open(self, path: str) -> int:
        return linux.openat2(linux.AT_FDCWD, path, os.O_PATH, linux.RESOLVE_NO_SYMLINKS)

    def find(self, path: str) -> int | None:
        try:
            return self.open(path)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def real(self, path: str) -> str | None:
        """Where a path that the image may have made a link leads, or None if nowhere."""
        try:
            return os.readlink(f"fd/{open_in(self._root, path)}", dir_fd=self._proc)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def mount_of(self, fd: int) -> Mount | None:
        info = os.read(os.open(f"fdinfo/{fd}", os.O_RDONLY, dir_fd=self._proc), 4096).split()
        number = int(info[info.index(b"mnt_id:") + 1])
        if number not in self.mounts:
            self.read_mounts()
        return self.mounts.get(number)

    def mount_at(self, path: str) -> Mount | None:
        """The mount that a path shows a part of, or None if there is no such path."""
        fd = self.find(path)
        return None if fd is None else self.mount_of(fd)

    def kernel_fs(self, kind: str, path: str) -> str | None:
        """Where sysfs or procfs is. If the image made the usual place a link, the runtime followed it."""
        points = [mount.point for mount in self.mounts.values() if mount.kind == kind and mount.root == "/"]
        if path in points:
            return path
        return points[0] if points and os.path.islink(path) else None

    def put(self, source: int, path: str, *, beneath: bool = False) -> None:
        """Mounts a detached tree at a path, in this namespace only."""
        fd = self.open(path)
        self.put_on(source, fd, self.mount_of(fd), beneath=beneath)

    def put_on(self, source: int, fd: int, under: Mount | None, *, beneath: bool = False) -> None:
        """As `put`, for a caller that has opened the path, and knows the mount that it shows a part of."""
        if under and under.shared:  # or a bind of the host's /sys would pass the mount on to the host
            linux.set_mount(self.open(under.point), linux.MS_SLAVE)
            self.mounts[under.id] = under._replace(shared=False)
        linux.move_mount(source, fd, beneath=beneath)

    def unmount(self, path: str, flags: int = linux.MNT_DETACH) -> None:
        folder, name = os.path.split(path)
        os.fchdir(self.open(folder))
        linux.umount(name, flags)

    def remove(self, path: str) -> None:
        """Removes a node, which may be a bind mount, from a tmpfs that is the container's alone."""
        with suppress(OSError):
            self.unmount(path)
        folder, name = os.path.split(path)
        os.unlink(name, dir_fd=self.open(folder))

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Works in a copy of the namespace.

        What is cloned there can be mounted in the real one in one step.
        """
        with self._copy():
            self.read_mounts()
            yield

    @contextmanager
    def _copy(self) -> Iterator[None]:
        """A `rehearsal` for work that does not look at `mounts`."""
        linux.unshare(linux.CLONE_NEWNS)
        try:
            linux.mount("", "/", flags=linux.MS_REC | linux.MS_PRIVATE)
            yield
        finally:
            self.enter()

    def uncovered(self, path: str) -> int:
        """A detached clone of the filesystem at a path, with none of our covers on it."""
        try:
            return linux.clone_tree(self.open(path))
        except OSError as error:
            if error.errno != errno.EINVAL:  # mounts from a parent user namespace cannot be left behind
                raise
        with ExitStack() as stack:
            if any(mount.ours for mount in self.mounts.values()):
                stack.enter_context(self.rehearsal())
                ours = [m for m in self.mounts.values() if m.ours or is_replayed(m, path)]
                # Outer ones first, so that no path leads through a cover.
                for mount in sorted(ours, key=lambda mount: mount.point):
                    if mount.point.startswith(f"{path}/"):
                        with suppress(OSError):
                            self._unmount_down_to(mount)
            return linux.clone_tree(self.open(path), recursive=True)

    def _unmount_down_to(self, mount: Mount) -> None:
        """Unmount a mount and those that are stacked on it, unless it is out of sight."""
        top, depth = self.mount_of(self.open(mount.point)), 1
        while top and top.point == mount.point and top.id != mount.id:
            top, depth = self.mounts.get(top.parent), depth + 1
        for _ in range(depth if top and top.id == mount.id else 0):
            self.unmount(mount.point)

    @contextmanager
    def without_covers(self, path: str) -> Iterator[None]:
        """Work in a copy of the namespace in which `path` is as `uncovered` gives it."""
        bare = self.uncovered(path)
        with self.rehearsal():
            linux.move_mount(bare, self.open(path))
            yield

    @contextmanager
    def rebuilt(self, folder: str, without: Collection[str]) -> Iterator[tuple[int, int]]:
        """Replaces a folder that we must not change by a tmpfs with its children bound in.

        Yields the old folder and the new, for the caller to add to before anyone sees it.
        """
        with self._copy():
            old = os.open(".", os.O_RDONLY, dir_fd=self.open(folder))
            children = {}
            for name in set(list_whole(old)).difference(without):
                with suppress(FileNotFoundError):
                    fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=old)
                    link = stat.S_ISLNK(os.fstat(fd).st_mode)
                    children[name] = (
                        os.readlink("", dir_fd=fd) if link else linux.clone_tree(fd, recursive=True)
                    )
            original = linux.clone_tree(old, recursive=True)
            new = linux.new_tmpfs()
            linux.move_mount(new, old)
            for name, child in children.items():
                if isinstance(child, str):
                    os.symlink(child, name, dir_fd=new)
                else:
                    bind_into(new, name, child)
            yield original, new
            whole = linux.clone_tree(new, recursive=True)
        self.put(whole, folder)


def bind_into(folder: int, name: str, source: int) -> None:
    """Makes a mount point in one of our tmpfs folders, and mounts a detached tree on it."""
    mode = os.fstat(source).st_mode
    if stat.S_ISDIR(mode):
        os.mkdir(name, 0o755, dir_fd=folder)
    else:
        # A listing gives the mount point's type. Anyone may make the character node 0:0, but no block node.
        os.mknod(name, 0o644 | (0 if stat.S_ISBLK(mode) else stat.S_IFMT(mode)), dir_fd=folder)
    linux.move_mount(source, os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder))
