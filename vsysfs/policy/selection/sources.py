"""Reads a filter's `from`: the devices that a batch system, device plugin or scheduler gave to a job.

A job never loses a device by a guess. If a source's names cannot be matched to devices, the job keeps what it
could use without a view, and the answer says why. If a source is unset, a job outside a container gets no
device, since a job without GPUs must not see those of other jobs.

In a container a source can only narrow what was granted, because the workload's author writes it.
"""

import contextlib
import glob
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from vsysfs.host.inventory import Gpu, Inventory, Port, PortId
from vsysfs.host.pci import NVIDIA
from vsysfs.host.tree import Host
from vsysfs.policy.file.values import as_address, as_gpu_name, as_range
from vsysfs.policy.file.wording import quoted
from vsysfs.policy.selection import access, slurm
from vsysfs.policy.selection.devices import gpus_named, ports_named
from vsysfs.policy.selection.grants import granted_by
from vsysfs.policy.selection.numbering import counted_gpus, counted_partitions

_Id = TypeVar("_Id")
_CUDA = "CUDA_VISIBLE_DEVICES"
_ROCM = "ROCR_VISIBLE_DEVICES"
_NVIDIA_DEVICES = "NVIDIA_VISIBLE_DEVICES"
_NHD_GPU = "sigproc.viasat.io/nhd_gpu_devices."
_NETWORKS = "k8s.v1.cni.cncf.io/networks"
_OPEN_MPI_PORTS = "OMPI_MCA_btl_openib_if_include"
_ACCESS = "access to device nodes"
_MAX_LENGTH = 2048
_TOO_LONG = f"a list of over {_MAX_LENGTH} characters"  # stands in for the list, and names no device
RANKS_DIFFER = (
    "Slurm gave each rank on this node GPUs of its own, and NCCL fails between ranks whose views differ; "
    "for a narrower view, use --gpus-per-node, or add --gpu-bind=none"
)


@dataclass(frozen=True)
class Job:
    """What a source can know of the job for which devices are chosen."""

    env: Mapping[str, str]
    annotations: Mapping[str, str] = field(default_factory=dict)
    #: True for a container. Its author wrote `env` and `annotations`, and it is not the process that asks.
    contained: bool = False
    netdevs: Mapping[str, str] = field(default_factory=dict)  # as `Container.netdevs`
    #: True under `run`: the job can use just what this process may open.
    running: bool = False
    #: The process that asks is in a view already, so the host's GPU indexes cannot be counted.
    in_view: bool = False
    may_open: access.MayOpen = access.may_open  # for the GPUs that a batch system names


@dataclass(frozen=True)
class Answer(Generic[_Id]):
    """The devices that a source leaves to a job."""

    origin: str  # for messages: the variable or annotation
    devices: Set[_Id] | None  # None if it narrows nothing
    doubt: str = ""  # why it could not tell which devices are the job's


_Names = tuple[str, list[str]]  # the variable or annotation, and the names in it


@dataclass(frozen=True)
class Source:
    """What one value of `from` means for one kind of device. `SOURCES` has them all."""

    gives: str  # as `check` says it
    #: Reads the names of a job's devices. Without it, they are those that the job may open.
    names: Callable[[Job, Inventory], _Names] | None = None
    #: What an engine must pass on for it: variables for `limit`, and a pattern of annotations for a view.
    variables: tuple[str, ...] = ()
    annotation: str | None = None
    vendor: int | None = None  # if it counts only one vendor's GPUs


def gpus_from(source: str, job: Job, host: Host, inventory: Inventory, granted: Set[str]) -> Answer[str]:
    """The addresses of the GPUs that a source leaves to a job. `granted` are a container's."""
    row = SOURCES["gpus"][source]
    if row.names is None:
        if job.contained:
            return Answer(_ACCESS, None)
        by_vfio = granted_by(access.openable_in("vfio"), host, inventory).gpus
        return Answer(_ACCESS, _keys(filter(access.may_use, inventory.gpus)) | by_vfio)
    origin, words = row.names(job, inventory)
    silent = not words or "void" in words
    names = [_gpu_name(word) for word in words if word not in ("-1", "none", "NoDevFiles")]
    counted = counted_gpus(inventory, row.vendor)

    if job.contained:
        if silent:
            return Answer(origin, None)
        named, doubt = _gpus_for_names(source, names, counted, job, inventory)
        kept = named | (granted - _keys(counted))  # the source knows nothing of the others
        doubt = doubt or _why_not_narrow(named, kept, [g for g in counted if g.key in granted], job)
        return Answer(origin, None if doubt else kept, doubt)

    usable_gpus = access.usable_gpus(counted, job.may_open)
    usable = _keys(usable_gpus)
    if source == "slurm" and len(usable) < len(counted):
        return Answer(_ACCESS, usable)  # Slurm's device cgroup tells the truth, whatever gres.conf counts
    if silent and source == "slurm" and slurm.is_adopted_login(job.env):
        return Answer(_ACCESS, usable)
    if silent:
        return Answer(origin, set())
    if job.in_view and origin != _CUDA and any(map(as_range, names)):  # `run` renumbers only CUDA's
        return Answer(origin, usable)
    numbered = [gpu for gpu, _ in counted_partitions(usable_gpus, job.may_open)]
    named, doubt = _gpus_for_names(source, names, numbered, job, inventory)
    if source == "slurm" and slurm.binds_gpus_to_ranks(job.env):
        doubt = RANKS_DIFFER
    return Answer(origin, usable if doubt else named, doubt)


def _gpus_for_names(
    source: str, names: Sequence[str], counted: Sequence[Gpu], job: Job, inventory: Inventory
) -> tuple[set[str], str]:
    """Return the GPUs that a source's names stand for, or no GPU and the reason why they are unclear."""
    found: set[str] = set()
    for name in names:
        if indexes := as_range(name):
            if doubt := _why_uncountable(source, counted, job, inventory):
                return set(), doubt
            gpus = counted[indexes.start : indexes.stop] if indexes.stop <= len(counted) else []
        else:
            gpus = counted if name == "all" else gpus_named(name, inventory)
        if not gpus and name != "all":
            return set(), f"no GPU of this host is known as {quoted(name)}"
        found |= _keys(gpus)
    return found, ""


def _why_uncountable(source: str, counted: Sequence[Gpu], job: Job, inventory: Inventory) -> str:
    """Why a batch system's numbers do not simply count these GPUs in order; empty if they do."""
    functions = [gpu.function for gpu in counted]
    if source == "env":
        return ""
    if any(gpu.sliced for gpu in counted) or "MIG-" in job.env.get(_CUDA, ""):
        return "its numbers count MIG slices"
    # gres.conf may list GPUs or partitions, but ROCm takes its own variables to count partitions.
    numbers = job.env.get(slurm.current_variable(job.env, "GPUS", ours=True))
    for_rocm = source == "flux" or numbers in (job.env.get(_ROCM, ""), job.env.get(_CUDA, ""))
    if any(len(gpu.partitions) > 1 for gpu in counted) and (job.contained or not for_rocm):
        return "its numbers may count GPUs or their partitions"
    if len({function.vendor for function in functions}) > 1:
        return "its numbers count the GPUs of several vendors"
    models = {function.device for function in functions if function.vendor == NVIDIA}
    if source == "flux" and len(models) > 1 and job.env.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        return "CUDA counts the fastest GPU first, unless CUDA_DEVICE_ORDER is PCI_BUS_ID"
    return ""


def _why_not_narrow(named: Set[str], kept: Set[str], granted: Sequence[Gpu], job: Job) -> str:
    """Why a container must not be narrowed to `kept`; empty if it may."""
    before = [gpu.key for gpu in granted]
    after = [address for address in before if address in kept]
    if named and before and not after:
        return "it names none of the GPUs that were granted"
    indexes = [found.start for word in _words(job.env.get(_CUDA, "")) if (found := as_range(word))]
    if any(before[index : index + 1] != after[index : index + 1] for index in indexes):
        return f"{_CUDA} would name other GPUs without the rest"
    return ""


def ports_from(
    source: str, job: Job, host: Host, inventory: Inventory, ports: Sequence[Port]
) -> Answer[PortId]:
    """The RDMA ports that a source leaves to a job."""
    opens = {} if job.contained else {p.id: access.may_open(p.adapter.uverbs) for p in ports}
    row = SOURCES["rdma"][source]
    if row.names is None:
        if job.contained:
            return Answer(_ACCESS, None)
        by_vfio = granted_by(access.openable_in("vfio"), host, inventory).ports
        return Answer(_ACCESS, {port for port in opens if opens[port]} | by_vfio)
    usable = None if job.contained else {port for port in opens if opens[port] is not False}
    if source == "slurm" and False in opens.values():
        return Answer(_ACCESS, {port for port in opens if opens[port]})
    origin, names = row.names(job, inventory)
    if not names:
        return Answer(origin, None if job.contained else set())
    found: set[PortId] = set()
    for name in names:
        if not (named := ports_named(name, ports)):
            return Answer(origin, usable, f"no RDMA port of this host is known as {quoted(name)}")
        found.update(port.id for port in named)
    return Answer(origin, found)


def _in_variable(variable: str, job: Job) -> _Names:
    return variable, _words(job.env.get(variable, ""))


def _slurm_gpus(job: Job, _: Inventory) -> _Names:
    return _in_variable(slurm.current_variable(job.env, "GPUS", ours=not job.contained), job)


def _nhd_gpus(job: Job, _: Inventory) -> _Names:
    minors = [value.strip() for key, value in job.annotations.items() if key.startswith(_NHD_GPU)]
    return _NHD_GPU + "*", [f"nvidia{minor}" for minor in _words(",".join(minors))]


def _slurm_nics(job: Job, inventory: Inventory) -> _Names:
    """Return Slurm's variable for the job's adapters, and the keys of the adapters that it names.

    Slurm calls every adapter mlx4_N, where N is the number of its file in gres.conf, such as uverbsN.
    """
    variable = slurm.current_variable(job.env, "NICS", ours=not job.contained)
    if not job.env.keys() & {"SLURM_STEP_NICS", "SLURM_JOB_NICS"}:  # then the user, and not Slurm, set it
        return _in_variable(_OPEN_MPI_PORTS if _OPEN_MPI_PORTS in job.env else variable, job)
    numbered = [(re.sub(r".*[^0-9]", "", a.uverbs.path), a.key) for a in inventory.adapters if a.uverbs]
    names = []
    for word in (word.removeprefix("mlx4_") for word in _words(job.env.get(variable, ""))):
        names += [key for number, key in numbered if number == word] or [f"uverbs{word}"]
    return variable, names


def _sriov_functions(job: Job, inventory: Inventory) -> _Names:
    lists = [
        text for key, text in job.env.items() if key.startswith("PCIDEVICE_") and not key.endswith("_INFO")
    ]
    names = [as_address(word) or _auxiliary(word, inventory) for word in _words(",".join(lists))]
    # The plugin also hands out functions that have nothing to do with RDMA.
    rdma = {port.id[0] for port in inventory.ports}
    return "PCIDEVICE_*", [n for n in names if n != "void" and (n in rdma or n not in inventory.functions)]


def _keys(gpus: Iterable[Gpu]) -> set[str]:
    return {gpu.key for gpu in gpus}


def _words(value: str) -> list[str]:
    """Split a list into its words. A workload writes it, so globs are escaped and its length is limited."""
    if len(value) > _MAX_LENGTH:
        return [_TOO_LONG]
    return list(dict.fromkeys(glob.escape(word) for word in value.replace(",", " ").split()))


def _gpu_name(word: str) -> str:
    """Return the GPU's name in a word. A CDI name stands for its device, and a MIG slice for its GPU."""
    word = word.rpartition("=")[2]
    if part := re.fullmatch(r"([0-9]+):[0-9]+|MIG-(GPU-[^/]+)/[0-9]+/[0-9]+", word):
        word = part[1] or part[2]
    return as_gpu_name(word) or word


def _auxiliary(word: str, inventory: Inventory) -> str:
    """Return the key of the sub-function with a name such as `mlx5_core.sf.2`, or else the word itself."""
    return next((a.key for a in inventory.adapters if f"/{word}/infiniband/" in a.path), word)


def _networks(job: Job, inventory: Inventory) -> _Names:
    """Return the host's interfaces that a pod's Multus annotation names.

    NHD names each network after an interface: `[namespace/]name[@interface]`. An interface that has moved
    into the pod keeps its name there, and only the pod knows its device.
    """
    annotation = job.annotations.get(_NETWORKS, "")
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):  # Multus takes JSON too
        annotation = ",".join(network["name"] for network in json.loads(annotation))
    names = [word.partition("@")[0].rpartition("/")[2] for word in _words(annotation)]
    on_host = {netdev.name for a in inventory.adapters for port in a.ports for netdev in port.netdevs}
    moved = {name: device for name, device in job.netdevs.items() if name not in on_host}
    return _NETWORKS, [_auxiliary(glob.escape(moved[n]), inventory) if n in moved else n for n in names]


_BY_ACCESS = Source("those whose nodes the job may open")
#: By the policy's key, and then by the value of `from`.
SOURCES: Mapping[str, Mapping[str, Source]] = {
    "gpus": {
        "slurm": Source(
            "those in the job's SLURM_STEP_GPUS or SLURM_JOB_GPUS",
            _slurm_gpus,
            variables=("SLURM_JOB_GPUS", "SLURM_STEP_GPUS"),
        ),
        "flux": Source(f"those in the job's {_CUDA}", lambda job, _: _in_variable(_CUDA, job), (_CUDA,)),
        "access": _BY_ACCESS,
        "env": Source(
            f"those in the job's {_NVIDIA_DEVICES}",
            lambda job, _: _in_variable(_NVIDIA_DEVICES, job),
            variables=(_NVIDIA_DEVICES,),
            vendor=NVIDIA,
        ),
        "nhd": Source(
            "those in the pod's NHD annotations", _nhd_gpus, annotation=_NHD_GPU + "*", vendor=NVIDIA
        ),
    },
    "rdma": {  # Flux assigns no adapters
        "slurm": Source(
            "those in the job's SLURM_STEP_NICS or SLURM_JOB_NICS", _slurm_nics, (_OPEN_MPI_PORTS,)
        ),
        "access": _BY_ACCESS,
        "env": Source("those in the job's PCIDEVICE_* variables", _sriov_functions),
        "nhd": Source("those in the pod's Multus annotation", _networks, annotation=_NETWORKS),
    },
}
