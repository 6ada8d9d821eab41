"""A view: the real tree, minus what is hidden, plus what is synthesized.

A path takes three steps: `origins` says where it comes from, `rules` whether it shows, and `present` how.
"""

import errno
import os
import posixpath
import stat
from collections.abc import Container, Iterable

from vsysfs.host.gids import port_of_gid_file
from vsysfs.host.inventory import Inventory
from vsysfs.host.pci import ADDRESS
from vsysfs.host.tree import READ_SIZE, Host, Tree
from vsysfs.policy.assignment import Assignment
from vsysfs.view import peermem, present
from vsysfs.view.origins import Origin, Origins, RebuiltOrigins
from vsysfs.view.paths import SLOTS, PathKind, join, kind_of, link_target, within
from vsysfs.view.rules import BELOW_MASK, BELOW_REFUSED, MOUNT_POINTS, Rules
from vsysfs.view.scope import DeviceLayout, Scope
from vsysfs.view.verdict import FOLDER, Entry, State, Verdict

_ABSENT = Verdict(State.ABSENT, "the host has no such path", stable=True)


class View:
    """What one job sees of /sys and /dev/infiniband. A view never changes, so any thread may use it.

    Paths must not pass through a link, and look like "sys/class/net" or "dev/infiniband/uverbs0".
    `netns_sysfs` is a sysfs of the container's network namespace, or None if it uses the host's. `masked`
    holds the absolute paths that the runtime masks. Views of one inventory should share its `DeviceLayout`.
    """

    def __init__(
        self,
        host: Host,
        inventory: Inventory | DeviceLayout,
        assignment: Assignment,
        netns_sysfs: Tree | None = None,
        masked: Iterable[str] = (),
    ) -> None:
        self.host = host
        self.netns_sysfs = netns_sysfs
        layout = inventory if isinstance(inventory, DeviceLayout) else DeviceLayout(inventory)
        self.scope = Scope(layout, assignment)
        origins, rebuilt = Origins(host, netns_sysfs), self.scope.rebuilt
        self._origins = RebuiltOrigins(origins, rebuilt) if rebuilt else origins
        self._masked = {posixpath.normpath(path).lstrip("/") for path in masked}
        empty = (f"sys/{path}" for path in (*MOUNT_POINTS, *self.scope.first_unit_stubs))
        self._emptied = tuple(f"{path}/" for path in (*self._masked, *empty))
        #: What the view adds where the host has nothing.
        self._made: dict[str, Verdict] = {}
        for path in ("", "sys", "dev", "dev/infiniband"):
            self._make(path, FOLDER, "every view has it")
        for node in self.scope.nodes:
            entry = Entry(present.node_mode(node), rdev=node.rdev)
            self._make(f"dev/{node.path}", entry, "a node of an assigned port")
        for path, value in (file for device in self.scope.devices for file in device.borrowed_files):
            path = rebuilt.new_path(path) if rebuilt else path
            self._make(f"sys/{path}", Entry.fixed(value.encode()), "the real one is below a hidden device")
        for path, data in peermem.files(self.scope).items():
            reason = "libraries look for peer memory here" + self.scope.why("peermem", "")
            self._make(f"sys/{path}", Entry.fixed(data), reason)

    def _make(self, path: str, entry: Entry, reason: str) -> None:
        while path not in self._made:
            self._made[path] = Verdict(State.SYNTHESIZED, reason, entry, stable=True)
            path, entry = posixpath.dirname(path), FOLDER

    def verdict(self, path: str) -> Verdict:
        """The verdict on a path. The caller has checked that its folder opens."""
        return self._verdict(path, Rules(self.host, self.scope, self.netns_sysfs))

    def _verdict(self, path: str, rules: Rules) -> Verdict:
        if path.startswith(self._emptied):
            return BELOW_MASK
        if not path.startswith("sys/"):
            return self._made.get(path) or rules.hide_node(path) or _ABSENT
        found = self._look_up(path[4:], rules)
        if found.state is State.HIDDEN and (wider := rules.with_netns_functions):
            # A path that shows only because of an interface goes when that does, with no event. So it must
            # not be cached.
            found = self._look_up(path[4:], wider)._replace(stable=False)
        if found.entry is None:
            found = self._made.get(path, found)
        return present.masked(found) if path in self._masked else found

    def _look_up(self, path: str, rules: Rules) -> Verdict:
        """The verdict on the first origin of a path in /sys that shows, and whether it may be cached."""
        if path in self.scope.first_unit_stubs:
            return Verdict(
                State.SYNTHESIZED, "it is an empty stub: PSM2 needs unit 0 to find any other", FOLDER
            )
        if self.scope.rebuilt and (made_up := self.scope.rebuilt.made_up.get(path)):
            shown = Verdict(State.SYNTHESIZED, made_up.reason, made_up.entry, stable=True)
            return rules.hide_made_up(made_up.functions, made_up.reason) or shown
        kind, hidden = kind_of(path), None
        announced = kind is PathKind.PLAIN or (kind is PathKind.RDMA and self.netns_sysfs is None)
        for origin in self._origins.of(path, kind):
            found = rules.hide_path(origin) or self._examine(origin, rules)
            if found.entry:
                stable = announced or (kind is PathKind.RDMA and origin.tree is self.host.sys)
                # Slots have no events, but a scan notices those that have gone.
                stable = stable or path.startswith(SLOTS)
                return Verdict(found.state, found.reason, found.entry, stable, found.file)
            if found.state is State.HIDDEN:
                hidden = found
        return hidden or _ABSENT._replace(stable=announced)

    def _examine(self, origin: Origin, rules: Rules) -> Verdict:
        try:
            status, text = origin.tree.examine(origin.real)
        except OSError:
            return _ABSENT
        if not text:
            found = present.file_or_folder(origin, status, self.host, self.scope)
            return present.withheld(found, reason) if (reason := rules.withhold_value(origin)) else found
        hidden = None
        for target in self._origins.places(origin.tree, link_target(origin.real, text)):
            if not (hidden := rules.hide_link(origin, target)):
                break
        return hidden or present.link(origin, text, target, self.netns_sysfs)

    def may_block(self, path: str) -> bool:
        """Whether `verdict` or `children` may block.

        Asking for the host's IP addresses takes a kernel lock.
        """
        return self.netns_sysfs is None and self.host.live and kind_of(path) is PathKind.NETWORK

    def may_depend_on_reader(self, path: str) -> bool:
        """Whether a file's verdict could say `depends_on_reader`. This looks nothing up."""
        return port_of_gid_file(path) is not None

    def children(self, path: str, known: Container[str] = ()) -> dict[str, Verdict | None]:
        """Return the names that show in a folder, with their verdicts: the kernel's first, then made-up ones.

        The caller has checked that the folder opens. Paths in `known` are assumed to show, and get None for a
        verdict.
        """
        if f"{path}/".startswith(self._emptied):
            return {}
        rules = Rules(self.host, self.scope, self.netns_sysfs)
        names = self._origins.names(path[4:]) if within(path, "sys") else []
        hidden = rules.hidden_by_name(path[4:], set(names))
        names = [name for name in names if name not in hidden]
        names += [posixpath.basename(p) for p in self._made if p and posixpath.dirname(p) == path]
        found: dict[str, Verdict | None] = {}
        for name in dict.fromkeys(names):
            child = join(path, name)
            if child in known:
                found[name] = None
            elif (verdict := self._verdict(child, rules)).entry:
                found[name] = verdict
        return found

    def explain(self, path: str) -> Verdict:
        """Return the verdict on any path, with its full reason.

        Unlike `verdict`, it checks the folders above.
        """
        if path:
            above = self.explain(posixpath.dirname(path))
            if above.entry is None and above.state is State.ABSENT:
                return above
            if above.entry and above.entry.refused:
                return BELOW_REFUSED
            if above.entry is None or not stat.S_ISDIR(above.entry.mode):
                on_host = path.startswith("sys/") and self._is_there_unfiltered(path[4:], self.host.sys)
                if above.entry or not on_host:
                    return _ABSENT
                # This reason names the device, while the folder's may name only a bridge.
                deepest = self.verdict(path)
                return deepest if deepest.state is State.HIDDEN else above
        found = self.verdict(path)
        if found.state is State.HIDDEN and path.startswith("sys/"):
            trees = (self.host.sys, self.netns_sysfs or self.host.sys)
            return found if any(self._is_there_unfiltered(path[4:], tree) for tree in trees) else _ABSENT
        return found if found.reason else found._replace(reason=self._why_shown(path, found))

    def _is_there_unfiltered(self, path: str, tree: Tree) -> bool:
        """Whether a sysfs has a path, as it is or as `rebuild_pci` lays it out."""
        rebuilt = self.scope.rebuilt
        return bool(rebuilt and path in rebuilt.made_up) or tree.exists(
            rebuilt.old_path(path) if rebuilt else path
        )

    def _why_shown(self, path: str, found: Verdict) -> str:
        if found.entry and found.entry.data and stat.S_ISLNK(found.entry.mode):
            path = posixpath.normpath(posixpath.join(posixpath.dirname(path), os.fsdecode(found.entry.data)))
        rebuilt = self.scope.rebuilt
        if rebuilt and (moved := rebuilt.why_here(path[4:])):
            return f"{self._why_in_scope(f'sys/{rebuilt.old_path(path[4:])}')}; {moved}"
        return self._why_in_scope(path)

    def _why_in_scope(self, path: str) -> str:
        scope = self.scope
        address = next(reversed(ADDRESS.findall(path)), None)
        if why := scope.why_stub(path.removeprefix("sys/"), address):
            return why
        for key, numbers in scope.ports.items():
            adapter = scope.inventory.adapter_by_key[key]
            if within(path, f"sys/{adapter.path}") or (address and address == adapter.address):
                return ", ".join(
                    f"{adapter.name}:{n} is assigned{scope.why(f'{key}:{n}', '')}" for n in sorted(numbers)
                )
        if address is None or address not in scope.functions:
            return "it names no hidden device"
        if scope.inventory.functions[address].role.managed:
            return f"{address} is assigned{scope.why(address, '')}"
        return f"{address} leads to an assigned device"

    def lookup(self, path: str) -> Entry | None:
        return self.explain(path).entry

    def listing(self, path: str) -> dict[str, Entry]:
        entry = self.lookup(path)
        if entry is None or entry.refused:
            return {}
        children = sorted(self.children(path).items())
        return {name: found.entry for name, found in children if found and found.entry}

    def read(self, path: str) -> bytes:
        """A file's value. Raises the OSError that the kernel gives."""
        return read(self.explain(path))


def read(verdict: Verdict, offset: int = 0, size: int = READ_SIZE) -> bytes:
    """Reads what a verdict stands for. Raises the OSError that the kernel gives."""
    entry = verdict.entry
    if entry is None or entry.refused or stat.S_ISDIR(entry.mode):
        code = errno.ENOENT if entry is None else errno.EACCES if entry.refused else errno.EISDIR
        raise OSError(code, os.strerror(code))
    return verdict.file.read(offset, size) if verdict.file else (entry.data or b"")[offset : offset + size]
