"""Loads the code of `vsysfs run` in the same processes and order, and runs none of it."""

import gc
import os
import subprocess
import sys
from importlib import import_module

gc.disable()
LOAD = "import gc, os; gc.disable(); import {}; os._exit(0)"
worker = subprocess.Popen([sys.executable, "-P", "-c", LOAD.format("vsysfs.launch.worker")])
import_module("typer.main").get_command(import_module("vsysfs.cli.app").build_app("run"))
import_module("vsysfs.launch.one_view")
assert worker.wait() == 0
packages = os.path.dirname(sys.modules["vsysfs"].__path__[0])
keeper = f"import sys; sys.path.append({packages!r}); {LOAD.format('vsysfs.keeper.main')}"
os.execv(sys.executable, [sys.executable, "-I", "-S", "-c", keeper])
