"""`from`: the devices that a batch system, a device plugin or a scheduler gave to a job."""

import contextlib
import glob
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from vsysfs.host.inventory import Gpu, Inventory, Node
from vsysfs.policy.devices import RdmaPort
from vsysfs.policy.values import as_address, as_gpu_name

_NHD_GPU = "sigproc.viasat.io/nhd_gpu_devices."
_NETWORKS = "k8s.v1.cni.cncf.io/networks"
_SLURM_NICS = "OMPI_MCA_btl_openib_if_include"  # what Slurm sets for a `nic` resource
_MAX_LENGTH = 2048
_TOO_LONG = f"a list of over {_MAX_LENGTH} characters"  # which no device is called


@dataclass(frozen=True)
class Job:
    env: Mapping[str, str]
    annotations: Mapping[str, str] = field(default_factory=dict)
    #: True for a container: its author wrote the above, and it is not the process that asks.
    contained: bool = False
    netdevs: Mapping[str, str] = field(default_factory=dict)  # as `Container.netdevs`


@dataclass(frozen=True)
class Answer:
    origin: str  # for messages: the variable or annotation
    names: Sequence[str] | None  # as a policy would write them; None if the source says nothing


def gpus_from(source: str, job: Job, inventory: Inventory) -> Answer:
    if source == "access":
        usable = [gpu.address for gpu in inventory.gpus if not job.contained and may_use(gpu)]
        return Answer("access to device nodes", None if job.contained else usable)
    if source == "nhd":
        minors = [value.strip() for key, value in job.annotations.items() if key.startswith(_NHD_GPU)]
        return Answer(_NHD_GPU + "*", [_gpu(f"nvidia{minor}") for minor in _words(",".join(minors))] or None)
    if source == "slurm":
        # Not CUDA_VISIBLE_DEVICES: Slurm renumbers that from 0 when it constrains devices.
        variable = "SLURM_STEP_GPUS" if job.env.get("SLURM_STEP_GPUS", "").strip() else "SLURM_JOB_GPUS"
    else:
        variable = "CUDA_VISIBLE_DEVICES" if source == "flux" else "NVIDIA_VISIBLE_DEVICES"
    words = _words(job.env.get(variable, ""))
    if not words or "void" in words:
        return Answer(variable, None)
    names = [_gpu(word) for word in words if word not in ("-1", "none", "NoDevFiles")]
    if source == "slurm" and not job.contained:
        # Slurm counts in the order of gres.conf, often that of the minors. Its device cgroup tells the truth.
        usable = [gpu.address for gpu in inventory.gpus if may_use(gpu)]
        if len(usable) == len(names) < len(inventory.gpus):
            return Answer(variable, usable)
    return Answer(variable, [gpu.address for gpu in inventory.gpus] if "all" in names else names)


def ports_from(source: str, job: Job, inventory: Inventory, ports: Sequence[RdmaPort]) -> Answer:
    if source == "access":
        usable = [p.id[0] for p in ports if not job.contained and p.adapter and _may_open(p.adapter.uverbs)]
        return Answer("access to device nodes", None if job.contained else usable)
    if source == "slurm":
        return Answer(_SLURM_NICS, _words(job.env.get(_SLURM_NICS, "")) or None)
    if source == "nhd":
        return Answer(_NETWORKS, _networks(job, inventory) or None)
    lists = [
        text for key, text in job.env.items() if key.startswith("PCIDEVICE_") and not key.endswith("_INFO")
    ]
    names = [as_address(word) or _auxiliary(word, inventory) for word in _words(",".join(lists))]
    # The plugin also hands out functions that have nothing to do with RDMA.
    rdma = {port.id[0] for port in ports}
    names = [name for name in names if name != "void" and (name in rdma or name not in inventory.functions)]
    return Answer("PCIDEVICE_*", names or None)


def _words(value: str) -> list[str]:
    """A container's author writes these, so they are never globs, and their length bounds our work."""
    if len(value) > _MAX_LENGTH:
        return [_TOO_LONG]
    return list(dict.fromkeys(glob.escape(word) for word in value.replace(",", " ").split()))


def _gpu(word: str) -> str:
    """A CDI name stands for its device, and a MIG slice for its parent."""
    word = word.rpartition("=")[2]
    if part := re.fullmatch(r"([0-9]+):[0-9]+|MIG-(GPU-[^/]+)/[0-9]+/[0-9]+", word):
        word = part[1] or part[2]
    return as_gpu_name(word) or word


def _auxiliary(word: str, inventory: Inventory) -> str:
    """A sub-function goes by its name on the auxiliary bus, such as `mlx5_core.sf.2`."""
    return next((a.key for a in inventory.adapters if f"/{word}/infiniband/" in a.path), word)


def _networks(job: Job, inventory: Inventory) -> list[str]:
    """NHD names each of a pod's Multus networks after the host's netdev: `[namespace/]name[@interface]`.

    Once that has moved into the pod, where it keeps its name, only the pod knows its device.
    """
    annotation = job.annotations.get(_NETWORKS, "")
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):  # Multus takes JSON too
        annotation = ",".join(network["name"] for network in json.loads(annotation))
    names = [word.partition("@")[0].rpartition("/")[2] for word in _words(annotation)]
    on_host = {netdev.name for a in inventory.adapters for port in a.ports for netdev in port.netdevs}
    moved = {name: device for name, device in job.netdevs.items() if name not in on_host}
    return [_auxiliary(glob.escape(moved[name]), inventory) if name in moved else name for name in names]


def may_use(gpu: Gpu) -> bool:
    """Batch systems constrain the node that computes, and often leave a GPU's others open to all."""
    for prefix in ("nvidia", "dri/renderD", ""):
        if nodes := [node for node in gpu.nodes if node.path.startswith(prefix)]:
            return any(_may_open(node) for node in nodes)
    return False


def _may_open(node: Node | None) -> bool:
    """access(2) asks the device cgroup too, and unlike open(2) does not wake the device."""
    if node is None:
        return False
    path = f"/dev/{node.path}"
    return os.access(path, os.R_OK | os.W_OK) and os.stat(path).st_rdev == node.rdev
