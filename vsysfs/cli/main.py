"""The `vsysfs` command."""

import os
import signal
import sys

from vsysfs.base.errors import Failure, describe
from vsysfs.base.text import say
from vsysfs.cli.terminate import exit_on_sigterm


def _fill_closed_streams() -> None:
    """Put the null device where the caller closed a standard stream, or a socket would take its number."""
    for fd in range(3):
        try:
            os.fstat(fd)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)


def main() -> None:
    exit_on_sigterm()
    # With that signal ignored, the kernel would reap our children, and we could not wait for them.
    ignores_sigchld = signal.signal(signal.SIGCHLD, signal.SIG_DFL) == signal.SIG_IGN
    first_word = "".join(sys.argv[1:2])
    try:
        _fill_closed_streams()
        from vsysfs.cli.app import build_app

        build_app(first_word)(prog_name="vsysfs", obj=ignores_sigchld)
    except KeyboardInterrupt:  # as typer does, once it has loaded
        sys.exit(130)
    except (Failure, OSError) as error:
        say(describe(error))
        sys.exit(error.exit_code if isinstance(error, Failure) else 1)
