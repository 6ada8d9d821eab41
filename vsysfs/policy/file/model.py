"""A policy, as frozen models whose fields are in their clean form.

A new key is one field with a `Key`. The loader's messages and the JSON Schema follow from it.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, TypeAdapter, ValidationInfo, model_validator

from vsysfs.base.errors import BadInput
from vsysfs.policy.assignment import Peermem
from vsysfs.policy.file import values
from vsysfs.policy.file.document import Document
from vsysfs.policy.file.schema import Key, Section
from vsysfs.policy.file.values import Reader, either, flag, list_of, one_of
from vsysfs.policy.file.wording import Mistake, near_match, quoted
from vsysfs.policy.selection.sources import SOURCES
from vsysfs.policy.topology.topology_file import Topology, load_topology

VERSION = 1

Amount = Literal["granted", "all", "none"]
Names = tuple[str, ...]
Numbers = tuple[range, ...]

_AMOUNTS = ("granted", "all", "none")
_LINK_LAYER = one_of("InfiniBand", "Ethernet", "Unknown", ib="InfiniBand", roce="Ethernet", eth="Ethernet")
_STATE = one_of("ACTIVE", "DOWN", "INIT", "ARMED", "ACTIVE_DEFER")


@dataclass(frozen=True)
class PolicyFile:
    """The file that a policy came from."""

    path: Path
    document: Document
    #: What its `topology` file held when the policy was saved. If this is None, that file is read now.
    topology_text: bytes | None = None


PciIds = Annotated[
    tuple[tuple[int, int], ...] | None,
    Key(list_of(values.pci_id), "Only devices of these models: vendor:device, in hex."),
]


class Filter(Section):
    numa: Annotated[Numbers | None, Key(list_of(values.numbers), "Only devices on these NUMA nodes.")] = None


class GpuFilter(Filter):
    exclude: Annotated[Names, Key(list_of(values.gpu_name), "GPUs to leave out.", may_be_empty=True)] = ()
    source: Annotated[str | None, Key(one_of(*SOURCES["gpus"]), "Only the GPUs that this source names.")] = (
        Field(None, alias="from")
    )
    pci_id: PciIds = None


class PortFilter(Filter):
    """The keys that the filter of `rdma` shares with that of its `include`."""

    exclude: Annotated[Names, Key(list_of(values.rdma_name), "Ports to leave out.", may_be_empty=True)] = ()
    link_layer: Annotated[Names | None, Key(list_of(_LINK_LAYER), "Only ports of this kind.")] = None
    state: Annotated[
        Names | None, Key(list_of(_STATE), "Only ports in this state when the view is made.")
    ] = None
    vf: Annotated[bool | None, Key(flag, "true: only virtual functions. false: none of them.")] = None
    pkey: Annotated[
        tuple[int, ...] | None, Key(list_of(values.pkey), "Only ports in this partition, such as 0x8001.")
    ] = None
    full_member: Annotated[bool, Key(flag, "With pkey: only the partition's full members.")] = False
    pci_id: PciIds = None
    min_rate: Annotated[float | None, Key(values.rate, "Only ports of at least this many Gb/s.")] = None
    nearest: Annotated[
        int | None, Key(values.nearest, "This many ports for each GPU or, with true, all that are nearest.")
    ] = None

    @model_validator(mode="after")
    def _check_full_member(self) -> Self:
        if self.full_member and self.pkey is None:
            raise Mistake("needs `pkey`, to say of which partition", "full_member")
        return self


class IncludeFilter(PortFilter):
    """Chooses the ports that `include` adds."""


def _selector(
    words: Names, names: Reader[object], forms: str, filters: type[Filter] | None = None, note: str = ""
) -> Key:
    """Return a key that takes one of `words`, a list of `names` or, perhaps, a filter."""
    allowed = ", ".join([*words, *(["a filter"] if filters else []), f"or a list of: {forms}"])

    def read_name(value: object) -> object:
        word = value.lower() if isinstance(value, str) else ""
        if isinstance(value, dict) and filters:
            raise Mistake("a filter cannot be an item of a list; write it without the dash or brackets")
        if word in words:
            raise Mistake(f"{quoted(value)} must stand alone, not among names")
        if filters and word in SOURCES["gpus"]:
            raise Mistake(f"{quoted(value)} is a source; write {{from: {word}}}")
        # Any word could be an interface's name, but one without a digit that is like a keyword is a typo.
        if word.isalpha() and (
            near_match(word, words) or word in ("true", "false", "yes", "no", "on", "off")
        ):
            raise values.refusal(value, allowed, words)
        try:
            return names.read(value)
        except Mistake:
            raise values.refusal(value, allowed, () if word.isdecimal() else words) from None

    name_list = list_of(replace(names, read=read_name))

    def read(value: object) -> object:
        if filters and isinstance(value, dict | filters):
            return filters.model_validate(value)
        lone = value[0] if isinstance(value, list) and len(value) == 1 else value
        if isinstance(lone, str) and lone.strip().lower() in words:
            return lone.strip().lower()
        return name_list.read(value)

    keywords = [list_of(one_of(*words))] if words else []
    readers = [*keywords, name_list, *([filters.reader()] if filters else [])]
    return Key(Reader(read, either(*(reader.schema for reader in readers))), f"{allowed}. {note}".strip())


_INCLUDE = _selector(
    (),
    values.rdma_name,
    values.RDMA_FORMS,
    IncludeFilter,
    "Ports to add to those that the other keys choose.",
)


class RdmaFilter(PortFilter):
    source: Annotated[str | None, Key(one_of(*SOURCES["rdma"]), "Only the ports that this source names.")] = (
        Field(None, alias="from")
    )
    include: Annotated[Names | IncludeFilter, replace(_INCLUDE, may_be_empty=True)] = ()

    @model_validator(mode="after")
    def _check_include(self) -> Self:
        if self.include and self.model_fields_set == {"include"}:
            raise Mistake(
                "adds to what the other keys choose, and alone would leave every port; "
                "add `nearest: true`, or give its value to `rdma` itself",
                "include",
            )
        return self


NvSwitches = Annotated[
    Literal["auto", "all", "none"] | Names,
    _selector(
        ("auto", "all", "none"), values.address, "PCI addresses", note="auto: all, with two GPUs or more."
    ),
]


class Selection(Section):
    """The keys that choose devices, which a view and `limit` share."""

    gpus: Annotated[
        Amount | Names | GpuFilter, _selector(_AMOUNTS, values.gpu_name, values.GPU_FORMS, GpuFilter)
    ] = "granted"
    rdma: Annotated[
        Amount | Literal["nearest"] | Names | RdmaFilter,
        _selector((*_AMOUNTS, "nearest"), values.rdma_name, values.RDMA_FORMS, RdmaFilter),
    ] = "granted"
    nvswitches: NvSwitches = "auto"
    imex_channels: Annotated[Amount | Numbers, _selector(_AMOUNTS, values.numbers, "channel numbers")] = (
        "granted"
    )
    failover: Annotated[bool, Key(flag, "Add each port's partner, even if it is down or excluded.")] = False
    umad: Annotated[
        bool | None,
        Key(flag, "Whether the ports' umad and issm nodes show. By default they do if they were granted."),
    ] = None

    @property
    def uses_nearest(self) -> bool:
        filters = (self.rdma, getattr(self.rdma, "include", None))
        return self.rdma == "nearest" or any(getattr(each, "nearest", None) is not None for each in filters)

    @property
    def sources(self) -> dict[str, str]:
        """The value of `from` under `gpus` and under `rdma`, for those of the two that have one."""
        return {key: source for key in SOURCES if (source := getattr(getattr(self, key), "source", None))}


class Limit(Selection):
    nvswitches: NvSwitches = "all"


class Match(Section):
    namespace: Annotated[Names | None, Key(list_of(values.glob), "Kubernetes namespaces, as globs.")] = None
    labels: Annotated[Mapping[str, Names], Key(values.globs_by_key, "Globs for pod labels. Needs NRI.")] = {}
    annotations: Annotated[Mapping[str, Names], Key(values.globs_by_key, "Globs for annotations.")] = {}
    partition: Annotated[Names | None, Key(list_of(values.glob), "Slurm partitions, as globs.")] = None
    account: Annotated[Names | None, Key(list_of(values.glob), "Slurm accounts, as globs.")] = None
    qos: Annotated[Names | None, Key(list_of(values.glob), "The QOS of Slurm jobs, as globs.")] = None
    comment: Annotated[Names | None, Key(list_of(values.glob), "Globs for a Slurm job's --comment.")] = None
    user: Annotated[Names | None, Key(list_of(values.glob), "The users of Slurm jobs, as globs.")] = None
    privileged: Annotated[
        bool | None, Key(flag, "true: only privileged containers. false: only the others.")
    ] = None
    has_devices: Annotated[
        bool | None,
        Key(flag, "Whether the container was granted a GPU, adapter, NVSwitch or IMEX channel."),
    ] = None
    hostname: Annotated[Names | None, Key(list_of(values.hostname), "The node's name, as globs.")] = None

    @property
    def slurm(self) -> dict[str, Names]:
        """The globs of those keys that only a Slurm step can match."""
        keys = {key: getattr(self, key) for key in ("partition", "account", "qos", "comment", "user")}
        return {key: globs for key, globs in keys.items() if globs is not None}


class ViewRule(Selection):
    """One entry of `views`: which containers it is for, and which devices they get."""

    name: Annotated[str, Key(Reader(values.text, values.SCALAR), "The view's name, for --view and CDI.")]
    match: Annotated[
        Match | None, Key(Match.reader(), "The containers that get this view. All the keys must hold.")
    ] = None
    skip: Annotated[bool, Key(flag, "Leave the matching containers alone.")] = False
    grant: Annotated[bool, Key(flag, "Add the devices' nodes to the container, through its runtime.")] = False
    peermem: Annotated[
        Peermem, Key(one_of("auto", "always", "never"), "Whether the peer-memory module shows.")
    ] = "auto"
    peer_stubs: Annotated[
        bool | Literal["auto"],
        Key(values.flag_or_auto, "Keep hidden GPUs as stubs. auto: with an NVIDIA GPU and no NVSwitch."),
    ] = "auto"
    rebuild_pci: Annotated[bool, Key(flag, "Show the PCI tree that the `topology` file describes.")] = False

    @property
    def hostnames(self) -> Names:
        """The globs of `match.hostname`. There are none if the view is for every node."""
        return (self.match and self.match.hostname) or ()

    @model_validator(mode="after")
    def _check_skip(self) -> Self:
        if self.skip:
            if self.match is None:
                raise Mistake("needs `match`, to say which containers it leaves alone", "skip")
            for key in sorted(self.model_fields_set - {"name", "match", "skip"}):
                value = getattr(self, key)
                no_stubs = key == "peer_stubs" and value is False  # a skipped container has no stubs anyway
                if value != ViewRule.model_fields[key].default and not no_stubs:
                    raise Mistake("has no effect with `skip: true`; remove one of the two", key)
        return self

    @model_validator(mode="after")
    def _check_grant(self) -> Self:
        """Refuse a `grant` view that a workload could steer, or whose name CDI would not accept.

        Such a view hands out access to devices. A pod's author writes its labels, annotations and variables,
        whereas Kubernetes' access control guards its namespace.
        """
        if not self.grant:
            return self
        why = "a view with `grant: true` must not depend on what a workload writes"
        for key in self.sources:
            raise Mistake(f"{why}; name the devices", key, "from")
        for key in self.match.slurm if self.match else ():
            raise Mistake("only Slurm grants a step its devices; remove `grant: true`", "match", key)
        for key in ("labels", "annotations"):
            if getattr(self.match, key, None):
                raise Mistake(f"{why}; allowed: namespace, privileged, hostname", "match", key)
        if self.match and self.match.has_devices is not None:
            raise Mistake(
                "`grant: true` would change the answer; remove one of the two", "match", "has_devices"
            )
        if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9_.:-]*[A-Za-z0-9])?", self.name):
            allowed = "letters and digits, with _ . : - between them"
            raise Mistake(f"{quoted(self.name)} cannot name a CDI device; allowed: {allowed}", "name")
        return self


class Classify(Section):
    gpu: Annotated[
        tuple[tuple[int, int], ...], Key(list_of(values.pci_id), "vendor:device, in hex.", may_be_empty=True)
    ] = ()


def _topology(value: object, info: ValidationInfo) -> Topology:
    file = info.context if isinstance(info.context, PolicyFile) else None
    name = values.text(value, "the path of an NCCL or hwloc topology file")
    try:
        return (
            load_topology(file.path.parent / name, file.topology_text) if file else load_topology(Path(name))
        )
    except BadInput as error:
        raise Mistake(str(error)) from None


def _views(value: object) -> tuple[ViewRule, ...]:
    views = [value] if isinstance(value, dict) and "name" in value else value
    if not isinstance(views, list | tuple):
        raise values.refusal(value, "a list of views, each starting `- name: ...`")
    return TypeAdapter(tuple[ViewRule, ...]).validate_python(views)


_VERSION = Reader(lambda _: VERSION, {"enum": [VERSION, f"{VERSION}", f"{VERSION}.0", f"v{VERSION}"]})
_VIEWS = Reader(_views, list_of(ViewRule.reader()).schema)
_TOPOLOGY = Reader(_topology, {"type": "string"})


class Policy(Section):
    version: Annotated[int, Key(_VERSION, "The version of this format.")] = VERSION
    audit: Annotated[bool, Key(flag, "Only say what each container would get, and change nothing.")] = False
    limit: Annotated[
        Limit | None, Key(Limit.reader(), "A ceiling on every view and container.", may_be_empty=True)
    ] = None
    views: Annotated[
        tuple[ViewRule, ...], Key(_VIEWS, "For a container, the first that matches wins.", may_be_empty=True)
    ] = ()
    unmatched: Annotated[
        Literal["granted", "skip", "refuse"],
        Key(one_of("granted", "skip", "refuse"), "What a container gets if no view matches."),
    ] = "granted"
    classify: Annotated[
        Classify, Key(Classify.reader(), "Further PCI functions to treat as GPUs.", may_be_empty=True)
    ] = Classify()
    topology: Annotated[
        Topology | None,
        Key(_TOPOLOGY, "An NCCL or hwloc XML file, relative to the policy, for `nearest` and `rebuild_pci`."),
    ] = None

    _file: PolicyFile | None = PrivateAttr(None)

    def model_post_init(self, context: Any) -> None:
        self._file = context if isinstance(context, PolicyFile) else None

    @model_validator(mode="before")
    @classmethod
    def _check_version(cls, data: object) -> object:
        """Refuse another version first, because its unknown keys would give misleading messages."""
        if not isinstance(data, dict):
            return data
        version = data.get("version", VERSION)
        if not re.fullmatch(rf"v?{VERSION}(\.0)?", str(version).strip()):
            newer = "; a later version needs a newer vsysfs" if str(version)[:1].isdigit() else ""
            raise Mistake(f"{values.refusal(version, str(VERSION))}{newer}", "version")
        return data

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        first: dict[str, int] = {}
        for position, view in enumerate(self.views):
            if first.setdefault(view.name, position) != position:
                problem = (
                    f"{quoted(view.name)} already names the view at {self.where('views', first[view.name])}"
                )
                raise Mistake(problem, "views", position, "name")
        return self

    @model_validator(mode="after")
    def _check_rebuild(self) -> Self:
        for position, view in enumerate(self.views):
            if view.rebuild_pci and self.topology is None:
                problem = "needs the file that describes the tree; add `topology: FILE` at the top level"
                raise Mistake(problem, "views", position, "rebuild_pci")
        return self

    @property
    def extra_gpus(self) -> frozenset[tuple[int, int]]:
        return frozenset(self.classify.gpu)

    @property
    def path(self) -> Path | None:
        return self._file.path if self._file else None

    def where(self, *place: str | int) -> str:
        """Return `file:line` of the key at `place`."""
        return f"{self._file.path}:{self._file.document.line(place)}" if self._file else "policy"
