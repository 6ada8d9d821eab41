"""The keeper's entry point. renewal.py says how it is called."""

import os
import sys

from vsysfs.keeper.keeper import Keeper
from vsysfs.keeper.renewal import TRY, Inheritance

_TRY_THE_WORKER = "from vsysfs.launch.trial import main; main()"


def main() -> None:
    if TRY in sys.argv:  # the keeper's code has loaded; now try the worker's, which needs the libraries
        os.execv(sys.executable, [sys.executable, "-P", "-c", _TRY_THE_WORKER, sys.argv[1]])
    inheritance = Inheritance.from_file(int(sys.argv[1]))
    for fd in inheritance.descriptors:
        os.set_inheritable(fd, False)
    os._exit(Keeper(inheritance).run())  # the caller of `run` would wait for the interpreter's tear-down
