"""System calls that Python lacks. Each raises OSError. The numbers from 424 up are the same on every CPU."""

import ctypes
import os
import resource
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

AT_FDCWD = -100
CLONE_FS = 0x200
CLONE_NEWNS = 0x20000
CLONE_NEWUSER = 0x10000000
CLONE_NEWNET = 0x40000000
MS_RDONLY, MS_NOSUID, MS_NOEXEC = 1, 2, 8
MS_BIND, MS_MOVE, MS_REC, MS_PRIVATE, MS_SLAVE = 0x1000, 0x2000, 0x4000, 0x40000, 0x80000
MNT_FORCE, MNT_DETACH, UMOUNT_NOFOLLOW = 1, 2, 8
RESOLVE_NO_XDEV, RESOLVE_NO_MAGICLINKS, RESOLVE_NO_SYMLINKS, RESOLVE_BENEATH, RESOLVE_IN_ROOT = 1, 2, 4, 8, 16

_AT_EMPTY_PATH, _AT_RECURSIVE = 0x1000, 0x8000
_SYS_OPEN_TREE, _SYS_MOVE_MOUNT, _SYS_FSOPEN, _SYS_FSCONFIG, _SYS_FSMOUNT = 428, 429, 430, 431, 432
_SYS_OPENAT2, _SYS_MOUNT_SETATTR = 437, 442
_MFD_CLOEXEC = _FSOPEN_CLOEXEC = _FSMOUNT_CLOEXEC = _OPEN_TREE_CLONE = 1
_FSCONFIG_SET_STRING, _FSCONFIG_CMD_CREATE = 1, 6
_MOVE_MOUNT_F_EMPTY_PATH, _MOVE_MOUNT_T_EMPTY_PATH, _MOVE_MOUNT_BENEATH = 0x4, 0x40, 0x200
#: IN_CLOSE_WRITE, IN_MOVED_TO, IN_CREATE, IN_ONLYDIR and IN_ONESHOT.
_NEW_ENTRY_ONCE = 0x8 | 0x80 | 0x100 | 0x1000000 | 0x80000000
_PR_SET_THP_DISABLE = 41
_PIVOT_ROOT = {"x86_64": 155, "aarch64": 41, "riscv64": 41, "ppc64le": 203, "s390x": 217}
_POWER = os.uname().machine.startswith("ppc")
_libc = ctypes.CDLL(None, use_errno=True)
_syscall = _libc.syscall
_open_how = struct.Struct("QQQ").pack
_OPEN_HOW_SIZE = ctypes.c_long(24)


def _check(result: int, subject: str) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), subject)
    return result


def _call(number: int, subject: str, *args: int | bytes | ctypes.c_size_t | None) -> int:
    """Make a system call. ctypes passes an `int` as a C int, so give a size as a `c_size_t`."""
    return _check(_syscall(number, *args), subject)


@contextmanager
def closing_fd(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


def openat2(folder: int, path: str, flags: int, resolve: int) -> int:
    how = _open_how(flags | os.O_CLOEXEC, 0, resolve)
    return _check(_syscall(_SYS_OPENAT2, folder, os.fsencode(path or "."), how, _OPEN_HOW_SIZE), path)


def clone_tree(fd: int, *, recursive: bool = False, read_only: bool = False) -> int:
    """Return a detached bind mount of `fd`.

    The copy is made private, because mounts made on it would otherwise spread to the original.
    """
    depth = _AT_RECURSIVE if recursive else 0
    clone = _call(
        _SYS_OPEN_TREE, "open_tree", fd, b"", _OPEN_TREE_CLONE | os.O_CLOEXEC | _AT_EMPTY_PATH | depth
    )
    set_mount(clone, MS_PRIVATE, recursive=recursive, read_only=read_only)
    return clone


def set_mount(fd: int, propagation: int = 0, *, recursive: bool = False, read_only: bool = False) -> None:
    attr = struct.pack("QQQQ", int(read_only), 0, propagation, 0)
    flags = _AT_EMPTY_PATH | (_AT_RECURSIVE if recursive else 0)
    _call(_SYS_MOUNT_SETATTR, "mount_setattr", fd, b"", flags, attr, ctypes.c_size_t(len(attr)))


def move_mount(source: int, target: int, *, beneath: bool = False) -> None:
    """Mount `source` on `target`. With `beneath` (Linux 6.5), it goes under the mount that is there."""
    flags = _MOVE_MOUNT_F_EMPTY_PATH | _MOVE_MOUNT_T_EMPTY_PATH | (_MOVE_MOUNT_BENEATH if beneath else 0)
    _call(_SYS_MOVE_MOUNT, "move_mount", source, b"", target, b"", flags)


def new_mount(kind: str, options: Mapping[str, str]) -> int:
    """Return a detached mount of a new filesystem, with `nosuid` and `noexec`."""
    with closing_fd(_call(_SYS_FSOPEN, "fsopen", kind.encode(), _FSOPEN_CLOEXEC)) as context:
        for key, value in options.items():
            _call(
                _SYS_FSCONFIG, "fsconfig", context, _FSCONFIG_SET_STRING, key.encode(), os.fsencode(value), 0
            )
        _call(_SYS_FSCONFIG, "fsconfig", context, _FSCONFIG_CMD_CREATE, None, None, 0)
        return _call(_SYS_FSMOUNT, "fsmount", context, _FSMOUNT_CLOEXEC, MS_NOSUID | MS_NOEXEC)


def mount(source: str, target: str, kind: str = "", flags: int = 0, data: str = "") -> None:
    names = (os.fsencode(text) for text in (source, target, kind))
    _check(_libc.mount(*names, ctypes.c_ulong(flags), data.encode()), target)


def umount(target: str, flags: int = MNT_DETACH) -> None:
    _check(_libc.umount2(os.fsencode(target), flags | UMOUNT_NOFOLLOW), target)


def pivot_here() -> None:
    """Make the working folder the root, and unmount the old root with all that is below it."""
    _call(_PIVOT_ROOT[os.uname().machine], "pivot_root", b".", b".")
    umount(".")


def unshare(flags: int) -> None:
    _check(_libc.unshare(flags), "unshare")


def setns(fd: int, kind: int) -> None:
    _check(_libc.setns(fd, kind), "setns")


def disable_huge_pages() -> None:
    """Keep transparent huge pages out of this process and its children."""
    arguments = map(ctypes.c_ulong, (1, 0, 0, 0))
    _check(_libc.prctl(_PR_SET_THP_DISABLE, *arguments), "prctl")


def raise_open_file_limit() -> None:
    """Let this process and its children open as many files as they may."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def signalfd(signals: set[int]) -> int:
    mask = struct.pack("Q", sum(1 << (number - 1) for number in signals)).ljust(128, b"\0")
    return _check(_libc.signalfd(-1, mask, os.O_CLOEXEC | os.O_NONBLOCK), "signalfd")


def inotify() -> int:
    return _check(_libc.inotify_init1(os.O_CLOEXEC | os.O_NONBLOCK), "inotify_init1")


def await_new_entry(inotify: int, folder: str) -> None:
    """Have an `inotify` descriptor become readable, once, when a folder gains a file or one is written."""
    _check(_libc.inotify_add_watch(inotify, os.fsencode(folder), ctypes.c_uint32(_NEW_ENTRY_ONCE)), folder)


def memfd_create(name: str) -> int:
    """Return the descriptor of a new file in memory. conda-forge's Python has no `os.memfd_create`."""
    return _check(_libc.memfd_create(name.encode(), _MFD_CLOEXEC), "memfd_create")


def owner_of(namespace: int) -> int:
    """Return a descriptor of the user namespace that owns the namespace with this descriptor."""
    return _check(_libc.ioctl(namespace, ctypes.c_ulong(0x2000B701 if _POWER else 0xB701)), "NS_GET_USERNS")


def may_mount() -> bool:
    """Whether this process has CAP_SYS_ADMIN over its mount namespace."""
    try:
        os.close(_call(_SYS_FSOPEN, "fsopen", b"tmpfs", _FSOPEN_CLOEXEC))
    except PermissionError:
        return False
    return True
