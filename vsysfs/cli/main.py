"""The `vsysfs` command."""

import gc
import os
import sys
from contextlib import AbstractContextManager, nullcontext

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


def _head_start() -> AbstractContextManager[tuple[int, int]]:
    """Start the worker of `run` before typer and pydantic load, which takes as long as the worker's start."""
    gc.disable()  # collecting takes a tenth of the time to load our code, and this process ends in an `exec`
    from vsysfs.launch.early_worker import early_worker

    return early_worker()


def main() -> None:
    exit_on_sigterm()
    first_word = "".join(sys.argv[1:2])
    try:
        _fill_closed_streams()
        with _head_start() if first_word == "run" else nullcontext() as early_worker:
            from vsysfs.cli.app import build_app

            build_app(first_word)(prog_name="vsysfs", obj=early_worker)
    except KeyboardInterrupt:  # as typer does, once it has loaded
        sys.exit(130)
    except (Failure, OSError) as error:
        say(describe(error))
        sys.exit(error.exit_code if isinstance(error, Failure) else 1)
