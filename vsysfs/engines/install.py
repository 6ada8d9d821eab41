"""The work of `vsysfs install` and `uninstall`.

An install first undoes the previous one in memory, so it is safe to run again.
"""

import contextlib
import copy
import dataclasses
import shlex
from pathlib import Path

from vsysfs.base.errors import BadInput, Failure
from vsysfs.base.runtime_dir import SYSTEM, default_runtime_dir
from vsysfs.engines import docker, service, usernetes
from vsysfs.engines.files import Change, Files
from vsysfs.engines.policy_notes import risks_of_audit, unknowable_matches
from vsysfs.engines.record import InstalledPart, read_record, write_record
from vsysfs.engines.service import UNIT, Systemd
from vsysfs.engines.supported import ENGINES, module_of
from vsysfs.engines.wiring import Setup
from vsysfs.policy.file.load import load_policy

#: The daemon's unit is installed as an engine is. This is its module, and its name in installed.json.
_SERVICE = "service"
#: The value of --metrics that turns off the metrics of an earlier install.
NO_METRICS = "off"


class Installer:
    """Installs or uninstalls vsysfs for one engine.

    `install` and `uninstall` return their changes, and leave steps and notes for the user in `setup`.
    """

    def __init__(self, engine: str, setup: Setup, *, use_systemd: bool, dry_run: bool) -> None:
        """Read installed.json. Without `use_systemd`, systemctl commands are left to the user, as steps."""
        self.setup, self.engine, self._files = setup, engine, setup.files
        self._systemd, self._use_systemd, self.dry_run = Systemd(setup.rootless), use_systemd, dry_run
        self._has_service = engine != "usernetes"  # its daemon runs inside the node's container
        self._record_path = setup.record_path if self._has_service else usernetes.RECORD
        self._record = read_record(self._files, self._record_path)

    def install(
        self,
        policy: str | None = None,
        runtime_dir: str | None = None,
        on_error: str | None = None,
        metrics: str | None = None,
    ) -> list[Change]:
        """Wire the engine, and start the daemon. An option that is None stays as the last install had it."""
        setup, record = self.setup, self._record
        setup.policy_path = record.policy = policy or record.policy
        setup.runtime_dir = record.runtime_dir = runtime_dir or record.runtime_dir or setup.runtime_dir
        for text in (setup.policy_path or "", setup.runtime_dir):
            if not text.isprintable():
                raise BadInput(f"{text!r}: a path for a unit file must be printable")
        if setup.policy_path:
            # With --root, the path is meant inside that folder. If the image has no such file yet, read this
            # machine's.
            inside = self._files.locate(setup.policy_path)
            setup.policy = load_policy(inside if inside.exists() else Path(setup.policy_path))
        metrics = metrics or self._installed_metrics()
        setup.metrics = None if metrics == NO_METRICS else metrics
        setup.notes += unknowable_matches(setup.policy, self.engine)
        engines = [self.engine]
        self._put_in(self.engine, on_error)
        setup.notes += risks_of_audit(setup.policy, record.parts[self.engine].on_error)
        if self._has_service:
            self._put_in(_SERVICE)
        if policy or runtime_dir:  # all engines share the daemon and its policy
            engines += [name for name in record.parts if name in ENGINES and name != self.engine]
            for name in engines[1:]:
                self._put_in(name)
        self._files.write(self._record_path, "")  # so that `missing_folders` includes its folder
        record.folders = sorted({*record.folders, *self._files.missing_folders()})
        write_record(self._files, self._record_path, record)

        changes = self._files.changes()
        if self._has_service and not self._use_systemd:
            enable, serve = self._systemd.line("enable", "--now", UNIT), shlex.join(service.command(setup))
            setup.steps.insert(0, f"{enable} (with no systemd, keep this running: {serve})")
        if self._use_systemd and not self.dry_run:
            self._apply_and_start(changes)
        elif not self.dry_run:
            self._files.apply(changes)
        changed = {change.path for change in changes}
        for name in engines:
            if (reread := ENGINES[name].reread) and changed & {c.path for c in record.parts[name].changes}:
                setup.steps.append(reread)
        return [change for change in changes if change.path != self._record_path]

    def _installed_metrics(self) -> str | None:
        """Return the last install's --metrics. It is recorded only in the text of the unit."""
        units = (change.after or "" for part in self._record.parts.values() for change in part.changes)
        return next(filter(None, map(service.metrics_in, units)), None)

    def renew_unit(self) -> None:
        """Write this release's unit with the last install's options, unless the unit was edited."""
        setup, record = self.setup, self._record
        unit = record.parts.get(_SERVICE, InstalledPart()).changes
        if not unit or any(self._files.read(change.path) != change.after for change in unit):
            return
        setup.policy_path, setup.metrics = record.policy, self._installed_metrics()
        setup.runtime_dir = record.runtime_dir or setup.runtime_dir
        self._put_in(_SERVICE)
        write_record(self._files, self._record_path, record)
        if changes := self._files.changes():
            self._files.apply(changes)
            if self._use_systemd:
                self._systemd.run("daemon-reload")

    def uninstall(self) -> list[Change]:
        """Unwire the engine. With the last engine, disable the daemon but leave it running."""
        setup, record = self.setup, self._record
        self._take_out(self.engine)
        if self.engine == "docker":
            docker.spare_containers(setup)
        if (reread := ENGINES[self.engine].reread) and self._files.changes():
            setup.steps.insert(0, reread)
        if self._has_service and set(record.parts) <= {_SERVICE}:
            self._take_out(_SERVICE)
        write_record(self._files, self._record_path, record)

        changes = self._files.changes()
        ends_service = any(change.path == service.unit_path(setup) for change in changes)
        if ends_service:
            if not self._use_systemd:
                setup.steps.append(self._systemd.line("disable", UNIT))
            # Stopping it now would take parts of /sys away from the containers that are running.
            setup.steps.append(
                "once running jobs have ended, or after `vsysfs detach --all`: "
                + self._systemd.line("stop", UNIT)
            )
        if not self.dry_run:
            self._files.apply(changes)
            self._files.prune([*record.folders, docker.FOLDER] if self.engine == "docker" else record.folders)
            if ends_service and self._use_systemd:
                # With the file gone, this removes the links to it, and may complain that it is missing.
                self._systemd.run("disable", UNIT, check=False)
                self._systemd.run("daemon-reload")
        return [change for change in changes if change.path != self._record_path]

    def _take_out(self, name: str) -> InstalledPart:
        """Unwire an engine or the service in memory, and return what was recorded of it."""
        installed = self._record.parts.pop(name, InstalledPart())
        untouched = [change for change in installed.changes if self._files.read(change.path) == change.after]
        module_of(name).unwire(dataclasses.replace(self.setup, earlier=installed.changes))
        for change in untouched:
            self._files.write(change.path, change.before)
        return installed

    def _put_in(self, name: str, on_error: str | None = None) -> None:
        """Wire an engine or the service anew in memory, and record how that changes its files."""
        if name in ENGINES and name not in self._record.parts:
            on_error = on_error or ENGINES[name].on_error
        earlier = self._take_out(name)
        on_error, clean = on_error or earlier.on_error, copy.deepcopy(self._files)
        module_of(name).wire(dataclasses.replace(self.setup, on_error=on_error))
        changes = [Change(path, clean.read(path), text) for path, text in sorted(self._files.pending.items())]
        part = InstalledPart(on_error=on_error, changes=[c for c in changes if c.before != c.after])
        self._record.parts = dict(sorted({**self._record.parts, name: part}.items()))

    def _apply_and_start(self, changes: list[Change]) -> None:
        """Write the unit, start the daemon, and only then write the hooks. Undo it all if that fails.

        With a hook and no daemon, containers with a GPU would not start.
        """
        systemd = self._systemd
        unit = [change for change in changes if change.path == service.unit_path(self.setup)]
        folders = self._files.missing_folders()
        was_active = systemd.run("is-active", "--quiet", UNIT, check=False)
        self._files.apply(unit)
        try:
            systemd.run("daemon-reload")
            systemd.run("start", UNIT)
            self._files.apply([change for change in changes if change not in unit])
        except BaseException:
            if not was_active:
                with contextlib.suppress(Failure):
                    systemd.run("stop", UNIT)
            self._files.apply([Change(change.path, change.after, change.before) for change in unit])
            self._files.prune(folders)
            with contextlib.suppress(Failure):
                systemd.run("daemon-reload")
            raise
        systemd.run("enable", UNIT)
        if was_active and unit:
            self.setup.steps.append(systemd.line("restart", UNIT))


def installer_for(engine: str, root: Path | None, dry_run: bool) -> Installer:
    """Return an installer for the machine's files, the user's, or those of a Usernetes checkout."""
    if root and not root.is_dir():
        raise BadInput(f"{root}: --root must name a folder")
    root = root or (Path() if engine == "usernetes" else None)
    setup = Setup(Files((root or Path("/")).resolve()))
    if default_runtime_dir() != SYSTEM:
        if engine == "podman":
            setup.rootless, setup.runtime_dir = True, default_runtime_dir()
        elif not root and not dry_run:
            raise Failure(f"only root can set up {engine}; without root, vsysfs serves podman and usernetes")
    use_systemd = not root and Systemd(setup.rootless).is_running()
    return Installer(engine, setup, use_systemd=use_systemd, dry_run=dry_run)
