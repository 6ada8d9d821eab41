"""Which network interfaces a view has, and where each one shows."""

import posixpath
from functools import cached_property

from vsysfs.host.tree import Host, Tree
from vsysfs.view.paths import VIRTUAL_NET, follow
from vsysfs.view.rules import Rules
from vsysfs.view.scope import Scope


class Network:
    """Lives for one request. `own` is the container's sysfs, or None on the host network."""

    def __init__(self, host: Host, scope: Scope, own: Tree | None, rules: Rules) -> None:
        self._host = host
        self._scope = scope
        self._own = own
        self._rules = rules
        self.trees = (own, host.sys) if own else (host.sys,)

    def place(self, tree: Tree, folder: str) -> str | None:
        """Where the interface in this folder of this tree shows; None if it does not."""
        name = posixpath.basename(folder)
        virtual = f"{VIRTUAL_NET}/{name}"
        if tree is self._own:
            # A replayed host has no place for this machine's own adapters.
            return folder if self._host.live else virtual
        if self._own:
            assigned = self._scope.netdevs.get(name) == folder
            return folder if assigned and not self._own.exists(f"class/net/{name}") else None
        if not self._rules.hidden(folder) and not self._on_hidden_port(folder):
            return folder
        # Sockets need an interface that is in use, whoever has its adapter.
        return virtual if name in self._addressed or tree.exists(f"{folder}/master") else None

    def origin(self, folder: str) -> tuple[Tree, str] | None:
        """The reverse of `place`: where the interface that shows at this folder really is."""
        parent, name = posixpath.split(folder)
        for tree in self.trees:
            if tree.exists(folder):
                real: str | None = folder
            else:
                real = follow(tree, f"class/net/{name}") if parent == VIRTUAL_NET else None
            if real and self.place(tree, real) == folder:
                return tree, real
        return None

    def _on_hidden_port(self, folder: str) -> bool:
        port = self._scope.layout.port_of.get(folder)
        return port is not None and port[1] not in self._scope.ports.get(port[0], ())

    @cached_property
    def _addressed(self) -> frozenset[str]:
        return self._host.addressed()
