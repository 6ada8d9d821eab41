"""System calls for pidfds, the descriptors that refer to processes. Each raises OSError.

A Python that was built for old kernels, as conda-forge's is, lacks `os.pidfd_open` and
`signal.pidfd_send_signal`. These are not in linux.py because the hook needs them. Importing `ctypes` would
nearly double the hook's time, so this module uses the C module `_ctypes` directly.
"""

import _ctypes
import posix

_SYS_PIDFD_SEND_SIGNAL, _SYS_PIDFD_OPEN = 424, 434  # on every CPU


class _Long(_ctypes._SimpleCData):  # type: ignore[type-arg]
    _type_ = "l"


class _Function(_ctypes.CFuncPtr):
    _flags_ = _ctypes.FUNCFLAG_CDECL | _ctypes.FUNCFLAG_USE_ERRNO
    _restype_ = _Long


_syscall = _Function(_ctypes.dlsym(_ctypes.dlopen(None), "syscall"))  # type: ignore[arg-type]


def _call(*args: int) -> int:
    result: int = _syscall(*map(_Long, args))
    if result < 0:
        code = _ctypes.get_errno()
        raise OSError(code, posix.strerror(code))
    return result


def pidfd_open(pid: int) -> int:
    return _call(_SYS_PIDFD_OPEN, pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    _call(_SYS_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)
