"""Adds our hook to a new Docker container's config.json, and then becomes the real runtime.

Usage: python -I -S wrapper.py EDITS RUNTIME [ARG...], where EDITS is JSON with `hooks` and `env`.
It starts for every container, and imports only the standard library.
"""

import json
import os
import signal
import sys
from typing import Any

# Options of runc and crun that come before the command and take a value.
_WITH_VALUE = ("root", "log", "log-format", "log-level", "criu", "rootless", "cgroup-manager")


def command_of(args: list[str]) -> str | None:
    """Return the runtime's command, such as `create`."""
    words = iter(args)
    for word in words:
        if not word.startswith("-"):
            return word
        if word.lstrip("-") in _WITH_VALUE:
            next(words, None)
    return None


def option_value(args: list[str], *names: str) -> str | None:
    for word, following in zip(args, [*args[1:], None], strict=False):
        name, equals, value = word.lstrip("-").partition("=")
        if word.startswith("-") and name in names:
            return value if equals else following
    return None


def apply_edits(config: dict[str, Any], edits: dict[str, Any]) -> None:
    hooks = config["hooks"] = config.get("hooks") or {}
    for stage, entry in edits["hooks"].items():
        hooks[stage] = [*(hook for hook in hooks.get(stage) or () if hook != entry), entry]
    if process := config.get("process"):
        env = process.get("env") or []
        names = {variable.partition("=")[0] for variable in env}
        process["env"] = env + [
            variable for variable in edits["env"] if variable.partition("=")[0] not in names
        ]


def main(edits: str, runtime: str, *rest: str) -> None:
    args = list(rest)
    try:
        if command_of(args) in ("create", "run", "restore"):
            with open(os.path.join(option_value(args, "bundle", "b") or ".", "config.json"), "r+b") as file:
                config = json.load(file)
                apply_edits(config, json.loads(edits))
                file.seek(0)
                file.write(json.dumps(config).encode())
                file.truncate()
        # Python ignores these two, and the container would inherit that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execvp(runtime, [runtime, *args])
    except (OSError, ValueError) as error:
        message = f"vsysfs: cannot start {runtime} with the hook: {error}"
        # containerd shows the user the last error in this log, and nothing of standard error.
        if log := option_value(args, "log"):
            with open(log, "a") as lines:
                print(json.dumps({"level": "error", "msg": message}), file=lines)
        sys.exit(message)


if __name__ == "__main__":
    main(*sys.argv[1:])
