"""containerd's CRI plugin, which starts each container's config from its runtime's `base_runtime_spec`."""

import functools
import json
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vsysfs.attach.errors import BadInput, Failure, describe
from vsysfs.attach.hook_entry import is_ours
from vsysfs.engines.formats import (
    Document,
    Table,
    add_items,
    edit_toml,
    parse_toml,
    read_json,
    read_toml,
    remove_items,
    write_json,
)
from vsysfs.engines.policy_needs import annotation_patterns
from vsysfs.engines.site import STAGES, UDEV_SETTING, Found, Site

CONFIG = "/etc/containerd/config.toml"
OWN_SPEC = "/etc/containerd/vsysfs-base.json"
_OLD_PLUGIN, _NEW_PLUGIN = "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime"
_RUNC = "io.containerd.runc.v2"


@dataclass(frozen=True)
class _Runtime:
    """One file's table for a runtime. A later file's keys win."""

    path: str
    keys: tuple[str, ...]
    kind: str
    base_spec: str

    @property
    def name(self) -> str:
        return self.keys[-1]

    @property
    def runs_on_this_kernel(self) -> bool:
        # Kata and gVisor have a /sys of their own.
        return self.kind.startswith(("io.containerd.runc.", "io.containerd.runtime.v1.linux"))


class Containerd:
    def wire(self, site: Site) -> None:
        files = site.files
        if not read_toml(files, CONFIG).data:
            files.write(CONFIG, "version = 2\n" + (files.read(CONFIG) or ""))  # every release reads it
        _check_config(read_toml(files, CONFIG))
        runtimes = _runtimes(site)
        for runtime in runtimes:
            if runtime.runs_on_this_kernel:
                _add_hooks(site, runtime.base_spec or OWN_SPEC)
                change = functools.partial(_wire_table, runtime=runtime, site=site)
                edit_toml(files, runtime.path, runtime.keys, change)
        if others := sorted({runtime.name for runtime in runtimes if not runtime.runs_on_this_kernel}):
            site.notes.append(f"Left alone, as they are not of runc's kind: {', '.join(others)}.")

    def unwire(self, site: Site) -> None:
        files = site.files
        for change in site.earlier:
            if change.path == OWN_SPEC and files.read(OWN_SPEC) == change.after:
                files.write(OWN_SPEC, change.before)
        for runtime in _runtimes(site):
            if runtime.base_spec and files.read(runtime.base_spec) is not None:
                _remove_hooks(site, runtime.base_spec)
            if read_toml(files, runtime.path).get(dict, *runtime.keys) is not None:
                edit = functools.partial(_unwire_table, runtime=runtime, site=site)
                edit_toml(files, runtime.path, runtime.keys, edit)

    def find(self, site: Site) -> Found:
        hooks, bare = [], []
        for runtime in {runtime.name: runtime for runtime in _runtimes(site)}.values():
            spec = read_json(site.files, runtime.base_spec) if runtime.base_spec else Document("", {})
            ours = [hook for hook in _hooks_of(spec, "createRuntime") if is_ours(hook)]
            hooks += ours
            if runtime.runs_on_this_kernel and not ours:
                bare.append(f"its runtime {runtime.name} has no vsysfs hook")
        return Found(hooks, bare if hooks else [])


def _check_config(config: Document) -> None:
    if {"cri", _OLD_PLUGIN, _NEW_PLUGIN} & set(map(str, config.get(list, "disabled_plugins") or ())):
        raise BadInput(f"{config.name}: CRI is in disabled_plugins; for Docker, run `vsysfs install docker`")
    if (config.get(int, "version") or 1) < 2:
        raise BadInput(f"{config.name}: this has no `version = 2` or later; convert it to that format first")


def _configs(site: Site) -> Iterator[tuple[str, Document]]:
    """The main file and its imports, in the order in which containerd reads them."""
    queue = [CONFIG]
    for path in queue:
        config = read_toml(site.files, path)
        yield path, config
        for pattern in config.get(list, "imports") or ():
            found = site.files.matching(os.path.normpath(os.path.join(os.path.dirname(path), str(pattern))))
            queue += [other for other in found if other not in queue]


def _runtimes(site: Site) -> list[_Runtime]:
    """Each table that defines a runtime, with the values that count once the files are merged."""
    tables: list[tuple[str, tuple[str, ...]]] = []
    merged: dict[tuple[str, str], str] = {("runc", "runtime_type"): _RUNC}
    version = 2
    for path, config in _configs(site):
        version = config.get(int, "version") or version
        keys = ("plugins", _NEW_PLUGIN if version > 2 else _OLD_PLUGIN, "containerd", "runtimes")
        if path != CONFIG and config.get(dict, *keys[:2]) is None:
            continue
        # runc is there unless told otherwise. Up to 1.7, a file that names the plugin hides those before it.
        for name in dict.fromkeys([*(config.get(dict, *keys) or ()), "runc"]):
            tables.append((path, (*keys, name)))
            for key in ("runtime_type", "base_runtime_spec"):
                if (value := config.get(str, *keys, name, key)) is not None:
                    merged[name, key] = value
            config.get(list, *keys, name, "pod_annotations")
    return [
        _Runtime(path, keys, *(merged.get((keys[-1], k), "") for k in ("runtime_type", "base_runtime_spec")))
        for path, keys in tables
    ]


def _wire_table(table: Table, runtime: _Runtime, site: Site) -> None:
    # Up to 1.7, a runtime that a file names loses its defaults.
    for key, value in (("runtime_type", runtime.kind), ("base_runtime_spec", runtime.base_spec or OWN_SPEC)):
        if table.get(key) != value:
            table[key] = value
    # Only these: runc and crun obey some annotations, and a pod's author must not get to set them.
    add_items(table, "pod_annotations", annotation_patterns(site.policy))


def _unwire_table(table: Table, runtime: _Runtime, site: Site) -> None:
    # Tools copy one runtime's table to make another, and containerd does not start if the file is missing.
    if table.get("base_runtime_spec") == OWN_SPEC and site.files.read(OWN_SPEC) is None:
        del table["base_runtime_spec"]
    for change in site.earlier:
        if change.path == runtime.path:
            before, after = (
                parse_toml(change.path, text or "").get(list, *runtime.keys, "pod_annotations") or []
                for text in (change.before, change.after)
            )
            remove_items(table, "pod_annotations", [pattern for pattern in after if pattern not in before])


def _hooks_of(spec: Document, stage: str) -> list[dict[str, Any]]:
    hooks = spec.get(list, "hooks", stage) or []
    if not all(isinstance(hook, dict) for hook in hooks):
        raise BadInput(f"{spec.name}: hooks.{stage} must hold hook entries")
    return hooks


def _add_hooks(site: Site, path: str) -> None:
    if site.files.read(path) is not None:
        spec = read_json(site.files, path)
    elif path == OWN_SPEC:
        spec = Document(path, _default_spec())
    else:
        raise BadInput(
            f"{site.files.shown(path)}: containerd's base_runtime_spec names it, but it is missing"
        )
    for stage in STAGES:
        others = [hook for hook in _hooks_of(spec, stage) if not is_ours(hook)]
        spec.make(dict, "hooks")[stage] = [*others, site.hook(stage)]
    if UDEV_SETTING not in (env := spec.make(list, "process", "env")):
        env.append(UDEV_SETTING)
    write_json(site.files, path, spec.data)


def _remove_hooks(site: Site, path: str) -> None:
    spec = read_json(site.files, path)
    if not any(is_ours(hook) for stage in STAGES for hook in _hooks_of(spec, stage)):
        return
    for stage in STAGES:
        spec.make(dict, "hooks")[stage] = [hook for hook in _hooks_of(spec, stage) if not is_ours(hook)]
        spec.drop_empty("hooks", stage)
    remove_items(spec.make(dict, "process"), "env", [UDEV_SETTING])
    spec.drop_empty("process", "env")
    write_json(site.files, path, spec.data)


def _default_spec() -> Table:
    """What this release of containerd starts from when it has no base spec."""
    try:
        spec: Table = json.loads(subprocess.check_output(["ctr", "oci", "spec"], timeout=30))
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        raise Failure(
            f"containerd's `ctr` must be on PATH, to write the base spec ({describe(error)})"
        ) from None
    # CRI clears the limits only when there is no base spec. Left in, they would allow 1024 open files.
    spec["process"].pop("rlimits", None)
    return spec
