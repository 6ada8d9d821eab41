"""Wires CRI-O, through `hooks_dir` and `default_env` in crio.conf."""

from vsysfs.engines.hooks_dir import STANDARD_FOLDER, HooksFolder, ListSetting
from vsysfs.engines.wiring import STAGE, UDEV_SETTING, Hook, Setup

_CONFIG = "/etc/crio/crio.conf"


def wire(setup: Setup) -> None:
    _hooks_folder(setup).add({STAGE: setup.hook(STAGE)})
    _setting(setup, "default_env").add(UDEV_SETTING)


def unwire(setup: Setup) -> None:
    _hooks_folder(setup).remove()
    if any(UDEV_SETTING in line for change in setup.earlier for line in change.diff() if line[0] == "+"):
        _setting(setup, "default_env").remove(UDEV_SETTING)


def find(setup: Setup) -> tuple[list[Hook], list[str]]:
    return _hooks_folder(setup).find()


def _hooks_folder(setup: Setup) -> HooksFolder:
    return HooksFolder("/etc/vsysfs/crio/hooks.d", _setting(setup, "hooks_dir", STANDARD_FOLDER))


def _setting(setup: Setup, key: str, *default: str) -> ListSetting:
    stack = [_CONFIG, *setup.files.matching(f"{_CONFIG}.d/*")]
    return ListSetting(setup.files, ("crio", "runtime", key), stack, f"{_CONFIG}.d/50-vsysfs.conf", default)
