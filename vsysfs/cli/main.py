"""The `vsysfs` command."""

import os
import signal
import sys

from vsysfs.base.errors import Failure, describe
from vsysfs.base.text import say
from vsysfs.cli.terminate import exit_on_sigterm


def _fill_closed_streams() -> None:
    """Open /dev/null in place of each standard stream that the caller closed.

    Otherwise a socket could get that stream's number, and our output would go into it.
    """
    for fd in range(3):
        try:
            os.fstat(fd)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)


def main() -> None:
    exit_on_sigterm()
    # If SIGCHLD stayed ignored, the kernel would reap our children, and we could not wait for them. The
    # command of `run` or `serve` gets the caller's setting back, through typer's `context.obj`.
    ignores_sigchld = signal.signal(signal.SIGCHLD, signal.SIG_DFL) == signal.SIG_IGN
    first_word = "".join(sys.argv[1:2])
    try:
        _fill_closed_streams()
        from vsysfs.cli.app import build_app

        build_app(first_word)(prog_name="vsysfs", obj=ignores_sigchld)
    except KeyboardInterrupt:  # typer exits the same way, but Ctrl-C may come before it has loaded
        sys.exit(130)
    except (Failure, OSError) as error:
        say(describe(error))
        sys.exit(error.exit_code if isinstance(error, Failure) else 1)
