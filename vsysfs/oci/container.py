"""What a policy may know about a container."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

#: An OCI config, or a part of one.
Config = dict[str, Any]


@dataclass(frozen=True)
class Container:
    id: str
    name: str = ""  # for logs: "namespace/pod/container" where the engine tells it
    namespace: str | None = None  # the Kubernetes namespace
    labels: Mapping[str, str] = field(default_factory=dict)  # the pod's labels, which only NRI provides
    annotations: Mapping[str, str] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    nodes: frozenset[int] = frozenset()  # the device numbers of the character nodes it was granted
    #: The hardware interfaces in its network namespace, each with its device, such as a PCI address.
    netdevs: Mapping[str, str] = field(default_factory=dict)
    #: For a Slurm step: its "job", and the keys of `match` that the policy asks about, such as "partition".
    slurm: Mapping[str, str] = field(default_factory=dict)
    privileged: bool = False
    pause: bool = False  # it is the container that only holds the namespaces of a pod
    own_kernel: bool = False  # it runs under gVisor or in a virtual machine, with that kernel's /sys
    agent_volume: str = ""  # a host path that it mounts and that marks it as a device plugin or DRA driver
    has_devices: bool = False  # it has, or may yet get, a managed device; the policy works that out
    #: The views that it asked for as CDI devices, or that `precreate` or NRI granted it.
    views: tuple[str, ...] = ()
    masked: tuple[str, ...] = ()  # the runtime's `maskedPaths`
    own_dev: bool = False  # /dev is the runtime's tmpfs, and not the host's or the image's folder
    read_only: tuple[str, ...] = ()  # what the runtime makes read-only, of /sys and below
    doubt: str = ""  # a warning that says why the container may be unable to open some of `nodes`

    @property
    def title(self) -> str:
        return f"{self.name} ({self.id[:12]})" if self.name else self.id[:64]
