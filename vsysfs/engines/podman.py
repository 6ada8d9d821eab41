"""Wires Podman, for the machine or for one user, through containers.conf."""

from vsysfs.engines.hooks_dir import STANDARD_FOLDER, HooksFolder, ListSetting
from vsysfs.engines.wiring import STAGE, Hook, Setup, idle_hook


def wire(setup: Setup) -> None:
    folder = _hooks_folder(setup)
    hooks = {stage: setup.hook(stage) for stage in ("precreate", STAGE)}
    if not setup.rootless:
        hooks = {stage: _only_for_root(hook, stage, folder.path) for stage, hook in hooks.items()}
        setup.notes.append("A user's rootless containers get views once they run this command too.")
    folder.add(hooks)


def unwire(setup: Setup) -> None:
    _hooks_folder(setup).remove()


def find(setup: Setup) -> tuple[list[Hook], list[str]]:
    return _hooks_folder(setup).find()


def _hooks_folder(setup: Setup) -> HooksFolder:
    def with_drop_ins(main: str) -> list[str]:
        return [main, *setup.files.matching(f"{main}.d/*.conf")]

    inherited = ["/usr/share/containers/containers.conf"]
    if setup.rootless:
        inherited += with_drop_ins("/etc/containers/containers.conf")
        inherited += with_drop_ins("/etc/containers/containers.rootless.conf")
    main = f"{setup.config_dir}/containers/containers.conf"
    keys, drop_in = ("engine", "hooks_dir"), f"{main}.d/50-vsysfs.conf"
    hooks_dir = ListSetting(setup.files, keys, with_drop_ins(main), drop_in, [STANDARD_FOLDER], inherited)
    return HooksFolder(f"{setup.config_dir}/vsysfs/podman/hooks.d", hooks_dir)


def _only_for_root(hook: Hook, stage: str, folder: str) -> Hook:
    """Return `hook` behind a test that makes it do nothing under rootless Podman.

    Rootless Podman runs the machine's hooks too, but may be unable to reach root's daemon or its Python. The
    test is whether the caller owns `folder`: in a user's namespace, root's folder belongs to `nobody`.
    """
    script = f'[ -O "$0" ] && exec "$@"; {idle_hook(stage)}'
    return {**hook, "path": "/bin/sh", "args": ["sh", "-c", script, folder, *hook["args"]]}
