"""Wires containerd's CRI plugin, which starts each container's config from a `base_runtime_spec` file."""

import json
import os
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

from vsysfs.base.errors import BadInput, Failure, describe
from vsysfs.engines import formats
from vsysfs.engines.formats import ConfigFile, Table, edit_toml, read_json, read_toml, write_json
from vsysfs.engines.wiring import STAGE, UDEV_SETTING, Hook, Setup
from vsysfs.oci.hook_entry import is_ours
from vsysfs.policy.file.model import Policy
from vsysfs.policy.selection.sources import SOURCES

CONFIG = "/etc/containerd/config.toml"
OWN_SPEC = "/etc/containerd/vsysfs-base.json"
_OLD_PLUGIN, _NEW_PLUGIN = "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime"
_RUNC = "io.containerd.runc.v2"


@dataclass(frozen=True)
class _Runtime:
    """One config file's table for a runtime.

    `kind` and `base_spec` are the values that count once all files are merged, where a later file wins.
    """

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


def wire(setup: Setup) -> None:
    files = setup.files
    if not read_toml(files, CONFIG).data:
        files.write(CONFIG, "version = 2\n" + (files.read(CONFIG) or ""))  # every containerd reads version 2
    _check_config(read_toml(files, CONFIG))
    runtimes = _runtimes(setup)
    for runtime in runtimes:
        if runtime.runs_on_this_kernel:
            _add_hooks(setup, runtime.base_spec or OWN_SPEC)
            edit_toml(files, runtime.path, runtime.keys, _wire_table, runtime, setup)
    if others := sorted({runtime.name for runtime in runtimes if not runtime.runs_on_this_kernel}):
        setup.notes.append(f"Left alone, as they are not of runc's kind: {', '.join(others)}.")


def unwire(setup: Setup) -> None:
    files = setup.files
    for change in setup.earlier:
        if change.path == OWN_SPEC and files.read(OWN_SPEC) == change.after:
            files.write(OWN_SPEC, change.before)
    for runtime in _runtimes(setup):
        if runtime.base_spec:
            _remove_hooks(setup, runtime.base_spec)
        if read_toml(files, runtime.path).get(dict, *runtime.keys) is not None:
            edit_toml(files, runtime.path, runtime.keys, _unwire_table, runtime, setup)


def find(setup: Setup) -> tuple[list[Hook], list[str]]:
    hooks, gaps = [], []
    for runtime in {runtime.name: runtime for runtime in _runtimes(setup)}.values():
        spec = read_json(setup.files, runtime.base_spec) if runtime.base_spec else ConfigFile("", {})
        ours = _hooks_of(spec, STAGE, ours=True)
        hooks += ours
        if runtime.runs_on_this_kernel and not ours:
            gaps.append(f"its runtime {runtime.name} has no vsysfs hook")
    return hooks, gaps if hooks else []


def _check_config(config: ConfigFile) -> None:
    if {"cri", _OLD_PLUGIN, _NEW_PLUGIN} & set(map(str, config.get(list, "disabled_plugins") or ())):
        raise BadInput(f"{config.name}: CRI is in disabled_plugins; for Docker, run `vsysfs install docker`")
    if (config.get(int, "version") or 1) < 2:
        raise BadInput(f"{config.name}: this has no `version = 2` or later; convert it to that format first")


def _configs(setup: Setup) -> Iterator[tuple[str, ConfigFile]]:
    """Yield the main file and its imports, in the order in which containerd reads them."""
    queue = [CONFIG]
    for path in queue:
        config = read_toml(setup.files, path)
        yield path, config
        for pattern in config.get(list, "imports") or ():
            found = setup.files.matching(os.path.normpath(os.path.join(os.path.dirname(path), str(pattern))))
            queue += [other for other in found if other not in queue]


def _runtimes(setup: Setup) -> list[_Runtime]:
    """Return each table that defines a runtime, with the values that count once the files are merged."""
    tables: list[tuple[str, tuple[str, ...]]] = []
    merged: dict[tuple[str, str], str] = {("runc", "runtime_type"): _RUNC}
    version = 2
    for path, config in _configs(setup):
        version = config.get(int, "version") or version
        keys = ("plugins", _NEW_PLUGIN if version > 2 else _OLD_PLUGIN, "containerd", "runtimes")
        if path != CONFIG and config.get(dict, *keys[:2]) is None:
            continue
        # containerd has the runtime runc even if no file names it. Up to containerd 1.7, a file that names
        # the plugin replaces all that earlier files said of it, so each such file must get our settings.
        for name in dict.fromkeys([*(config.get(dict, *keys) or ()), "runc"]):
            tables.append((path, (*keys, name)))
            for key in ("runtime_type", "base_runtime_spec"):
                if (value := config.get(str, *keys, name, key)) is not None:
                    merged[name, key] = value
            config.get(list, *keys, name, "pod_annotations")  # raises BadInput if it is no list
    return [
        _Runtime(path, keys, *(merged.get((keys[-1], k), "") for k in ("runtime_type", "base_runtime_spec")))
        for path, keys in tables
    ]


def _wire_table(table: Table, runtime: _Runtime, setup: Setup) -> None:
    # Up to containerd 1.7, a runtime that a file names loses its defaults, so its type is written too.
    for key, value in (("runtime_type", runtime.kind), ("base_runtime_spec", runtime.base_spec or OWN_SPEC)):
        if table.get(key) != value:
            table[key] = value
    # Pass on only the annotations that the policy reads. runc and crun obey some others, and a pod's author
    # must not be able to set those.
    formats.add_items(table, "pod_annotations", _annotation_patterns(setup.policy))


def _annotation_patterns(policy: Policy) -> list[str]:
    """Return the pod annotations that the policy reads, as patterns for Go's `path.Match`."""
    keys = [key for view in policy.views if view.match for key in view.match.annotations]
    rows = [SOURCES[key][source] for view in policy.views for key, source in view.sources.items()]
    escaped = {re.sub(r"[*?[\\]", r"\\\g<0>", key) for key in keys}
    return sorted(escaped | {row.annotation for row in rows if row.annotation})


def _unwire_table(table: Table, runtime: _Runtime, setup: Setup) -> None:
    # Other tools may have copied our setting into a new runtime's table. It must go there too, because
    # containerd does not start if a base spec is missing.
    if table.get("base_runtime_spec") == OWN_SPEC and setup.files.read(OWN_SPEC) is None:
        del table["base_runtime_spec"]
    for change in setup.earlier:
        if change.path == runtime.path:
            before, after = (
                formats.parse_toml(change.path, text).get(list, *runtime.keys, "pod_annotations") or []
                for text in (change.before, change.after)
            )
            formats.remove_items(table, "pod_annotations", [item for item in after if item not in before])


def _hooks_of(spec: ConfigFile, stage: str, *, ours: bool) -> list[Hook]:
    """Return a stage's hooks that are ours, or those that are not."""
    hooks = spec.get(list, "hooks", stage) or []
    if not all(isinstance(hook, dict) for hook in hooks):
        raise BadInput(f"{spec.name}: hooks.{stage} must hold hook entries")
    return [hook for hook in hooks if is_ours(hook) == ours]


def _add_hooks(setup: Setup, path: str) -> None:
    missing = setup.files.read(path) is None
    if missing and path != OWN_SPEC:
        raise BadInput(
            f"{setup.files.shown(path)}: containerd's base_runtime_spec names it, but it is missing"
        )
    spec = ConfigFile(path, _default_spec()) if missing else read_json(setup.files, path)
    spec.make(dict, "hooks")[STAGE] = [*_hooks_of(spec, STAGE, ours=False), setup.hook(STAGE)]
    if UDEV_SETTING not in (env := spec.make(list, "process", "env")):
        env.append(UDEV_SETTING)
    write_json(setup.files, path, spec.data)


def _remove_hooks(setup: Setup, path: str) -> None:
    spec = read_json(setup.files, path)
    # A stored spec may have our hook at `poststop` too.
    stages = [stage for stage in (STAGE, "poststop") if _hooks_of(spec, stage, ours=True)]
    if not stages:
        return
    for stage in stages:
        spec.make(dict, "hooks")[stage] = _hooks_of(spec, stage, ours=False)
        spec.drop_empty("hooks", stage)
    formats.remove_items(spec.make(dict, "process"), "env", [UDEV_SETTING])
    spec.drop_empty("process", "env")
    write_json(setup.files, path, spec.data)


def _default_spec() -> Table:
    """Return the spec that this containerd starts from when it has no base spec."""
    try:
        spec: Table = json.loads(subprocess.check_output(["ctr", "oci", "spec"], timeout=30))
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        raise Failure(
            f"containerd's `ctr` must be on PATH, to write the base spec ({describe(error)})"
        ) from None
    # CRI clears the limits only when there is no base spec. Left in, they would allow 1024 open files.
    spec["process"].pop("rlimits", None)
    return spec
