"""The errors that users see: one line and an exit code, never a traceback."""

import errno

from vsysfs.base.text import printable


class Failure(Exception):
    """An error whose message tells the user what went wrong, and the remedy if there is one."""

    exit_code = 1


class BadInput(Failure):
    """A policy, host, name or option that the user must correct."""

    exit_code = 2


class Forbidden(Failure):
    """The policy explicitly forbids a container to start."""


class Exhausted(Failure):
    """The process or the system has run out of file descriptors.

    This is not an OSError, because much of our code takes an OSError to mean that a file is absent.
    """


def raise_if_exhausted(error: OSError) -> None:
    if error.errno in (errno.EMFILE, errno.ENFILE):
        raise Exhausted(describe(error)) from None


def describe(error: BaseException) -> str:
    """Return one printable line for an error, without Python's `[Errno N]`."""
    if isinstance(error, OSError) and error.strerror:
        return printable(f"{error.filename}: {error.strerror}" if error.filename else error.strerror)
    return printable(" ".join(str(error).splitlines())) or type(error).__name__
