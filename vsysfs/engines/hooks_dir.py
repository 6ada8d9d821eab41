"""Podman and CRI-O, which read hooks from the folders that their `hooks_dir` names.

Each gets a folder of its own. Both read the standard one, and CRI-O refuses Podman's stage `precreate`.
"""

import functools
from dataclasses import dataclass
from typing import Any

from vsysfs.attach.hook_entry import is_ours
from vsysfs.engines.formats import add_items, edit_toml, read_json, read_toml, remove_items, write_json
from vsysfs.engines.site import HEADER, STAGES, UDEV_SETTING, Found, Site

_STANDARD_FOLDER = "/usr/share/containers/oci/hooks.d"
_PODMAN_STAGES = ("precreate", *STAGES)


@dataclass(frozen=True)
class _Setting:
    """A list in a stack of TOML files, where the last file that sets it wins."""

    site: Site
    inherited: list[str]  # files that are not ours to edit
    editable: list[str]
    drop_in: str
    table: tuple[str, ...]
    key: str
    default: tuple[str, ...] = ()

    def value(self) -> list[str]:
        value = list(self.default)
        for path in [*self.inherited, *self.editable]:
            if (items := self._in(path)) is not None:
                kept = value if {"append": True} in items else []
                value = kept + [item for item in items if isinstance(item, str)]
        return value

    def add(self, item: str) -> None:
        files = self.site.files
        if setters := [path for path in self.editable if self._in(path) is not None]:
            path, items = setters[-1], [item]
        else:
            path, items = self.drop_in, [*self.value(), item]
            files.write(path, files.read(path) or HEADER)
        edit_toml(files, path, self.table, functools.partial(add_items, key=self.key, items=items))

    def remove(self, item: str) -> None:
        for path in self.editable:
            if item in (self._in(path) or ()):
                change = functools.partial(remove_items, key=self.key, items=[item])
                edit_toml(self.site.files, path, self.table, change)

    def _in(self, path: str) -> list[Any] | None:
        return read_toml(self.site.files, path).get(list, *self.table, self.key)


class Podman:
    def wire(self, site: Site) -> None:
        folder = _folder(site, "podman")
        for stage in _PODMAN_STAGES:
            entry = site.hook(stage)
            _write_hook(site, folder, stage, entry if site.home else _only_for_root(entry, stage, folder))
        self._hooks_dir(site).add(folder)
        if not site.home:
            site.notes.append("A user's rootless containers get views once they run this command too.")

    def unwire(self, site: Site) -> None:
        _remove_hooks(site, "podman", self._hooks_dir(site))

    def find(self, site: Site) -> Found:
        return _find(site, "podman", self._hooks_dir(site))

    def _hooks_dir(self, site: Site) -> _Setting:
        def stack(main: str) -> list[str]:
            return [main, *site.files.matching(f"{main}.d/*.conf")]

        inherited = ["/usr/share/containers/containers.conf"]
        if site.home:
            inherited += stack("/etc/containers/containers.conf")
            inherited += stack("/etc/containers/containers.rootless.conf")
        main = f"{site.config}/containers/containers.conf"
        drop_in = f"{main}.d/50-vsysfs.conf"
        return _Setting(site, inherited, stack(main), drop_in, ("engine",), "hooks_dir", (_STANDARD_FOLDER,))


class Crio:
    def wire(self, site: Site) -> None:
        folder = _folder(site, "crio")
        for stage in STAGES:
            _write_hook(site, folder, stage, site.hook(stage))
        self._setting(site, "hooks_dir", _STANDARD_FOLDER).add(folder)
        self._setting(site, "default_env").add(UDEV_SETTING)

    def unwire(self, site: Site) -> None:
        _remove_hooks(site, "crio", self._setting(site, "hooks_dir"))
        if any(UDEV_SETTING in line for change in site.earlier for line in change.diff() if line[0] == "+"):
            self._setting(site, "default_env").remove(UDEV_SETTING)

    def find(self, site: Site) -> Found:
        return _find(site, "crio", self._setting(site, "hooks_dir"))

    def _setting(self, site: Site, key: str, *default: str) -> _Setting:
        stack = ["/etc/crio/crio.conf", *site.files.matching("/etc/crio/crio.conf.d/*")]
        return _Setting(
            site, [], stack, "/etc/crio/crio.conf.d/50-vsysfs.conf", ("crio", "runtime"), key, default
        )


def _folder(site: Site, engine: str) -> str:
    return f"{site.config}/vsysfs/{engine}/hooks.d"


def _write_hook(site: Site, folder: str, stage: str, entry: dict[str, Any]) -> None:
    # Hooks run in the order of their files' names, and ours must see the nodes that others make. A user's
    # file has the name of the machine's, and so takes its place.
    content = {"version": "1.0.0", "hook": entry, "when": {"always": True}, "stages": [stage]}
    write_json(site.files, f"{folder}/zz-vsysfs-{stage}.json", content)


def _only_for_root(entry: dict[str, Any], stage: str, folder: str) -> dict[str, Any]:
    """Rootless Podman reads the machine's hooks too, but may reach neither root's daemon nor its Python.

    In a user's namespace root's folder belongs to nobody. There the entry does nothing, which for
    `precreate` means to print its input.
    """
    otherwise = "exec /bin/cat" if stage == "precreate" else "exec /bin/cat >/dev/null"
    script = f'[ -O "$0" ] && exec "$@"; {otherwise}'
    return {**entry, "path": "/bin/sh", "args": ["sh", "-c", script, folder, *entry["args"]]}


def _remove_hooks(site: Site, engine: str, hooks_dir: _Setting) -> None:
    hooks_dir.remove(_folder(site, engine))
    for path in site.files.matching(f"{_folder(site, engine)}/zz-vsysfs-*.json"):
        site.files.write(path, None)


def _find(site: Site, engine: str, hooks_dir: _Setting) -> Found:
    folder = _folder(site, engine)
    paths = site.files.matching(f"{folder}/*.json")
    hooks = [hook for path in paths if is_ours(hook := read_json(site.files, path).get(dict, "hook") or {})]
    if hooks and folder not in hooks_dir.value():
        return Found([], [f"its hooks_dir no longer names {folder}"])
    return Found(hooks)
