"""What the mounter is asked to do, where, and what it answers.

The mounter is always of its caller's release, so these messages may change freely.
"""

from typing import Literal, NamedTuple, NotRequired, TypedDict

from vsysfs.base.nodes import NodeFile

#: How long the mounter may take over one mount namespace, and over one batch of invalidations.
TASK_SECONDS, INVALIDATION_SECONDS = 100, 20

#: A folder's `st_dev` and `st_ino`. A device that leaves and returns has the same path, but a new folder.
FolderId = list[int]


class Place(NamedTuple):
    """A mount namespace, named by one of its processes."""

    pid: int
    pidfd: int
    #: Where the process finds the root that it will have. A hook runs before its container has changed root.
    rootfs: str = "/"
    #: The job made this namespace from its own, as enroot and Apptainer do. It has copies of the covers,
    #: which may be locked and lie anywhere. Its /proc is left alone, and its /dev only follows the host.
    inner: bool = False


class PlannedNode(TypedDict):
    name: str
    rdev: int
    mode: int


class ReplayedDriver(TypedDict):
    """NVIDIA's driver as a replayed host had it: see replayed.py."""

    proc: str  # that host's proc/
    nodes: dict[str, int]  # device numbers, by their paths below /dev


class Plan(TypedDict):
    """What a mount namespace must show to have its view. Applying a plan again changes nothing."""

    #: The view's folder in the FUSE mount.
    folder: str
    #: A replayed host's own devices/, and the names of it and its neighbours that are to be bound in first.
    replayed_devices: str | None
    replayed_tops: list[str]
    #: For a job whose /dev and /proc no runtime has filled.
    replayed_driver: NotRequired[ReplayedDriver | None]
    #: The folders of /sys to cover, each with its id, so that the plan changes when a folder is replaced.
    served: dict[str, FolderId | None]
    #: The bypasses, each with the id of its real folder or file. Covers and bypasses may nest to any depth.
    bypasses: dict[str, FolderId]
    #: What the runtime makes read-only, of /sys and below. crun does that only after its hooks have run.
    read_only: list[str]
    #: The masks and volumes that the job has or will have, relative to /sys.
    mount_points: list[str]
    #: The device number of the sysfs whose interfaces the view shows. None stands for the mounter's own.
    sysfs_device: int | None
    #: Folders of /sys that the view has, to be added if the real sysfs lacks them.
    grafts: list[str]
    #: What /dev/infiniband holds; None leaves all of /dev alone.
    rdma_nodes: list[PlannedNode] | None
    #: Device numbers that must have no node in /dev.
    hidden_nodes: list[int]
    #: Names that must exist in a runtime's own /dev, because a library counts them. An empty file will do.
    counted_names: list[str]
    #: The N of each /dev/nvidiaN that is assigned, whether or not anyone has made that node yet.
    nvidia_minors: list[int]
    #: `host_dev.version()`, for a job that may have the host's /dev, so that a change there makes a new plan.
    host_dev_version: int | None
    #: The folders that we make below /dev must hold no mounts: see unbind.py.
    unbind_nodes: bool
    #: The major of IMEX channels, and those that may stay. A runtime can make one that the host's /dev lacks.
    imex_major: int | None
    imex_channels: list[int]
    #: Names to take out of folders of /proc; None for all.
    hidden_in_proc: dict[str, list[str] | None]
    #: No runtime is about to mask /proc, so that a spare procfs may be kept: see spares.py.
    spare_proc: bool
    #: /dev is the runtime's own tmpfs, so that nodes can simply be removed.
    own_dev: bool
    #: Leave the job's own binds of /sys alone, such as one in a chroot. They have these covers already, and
    #: the job could not unmount one while we looked at it or put its covers back.
    only_at_sys: NotRequired[bool]


class Detach(NamedTuple):
    """Asks that a mount namespace have its real folders again. Applying it again changes nothing."""

    folder: str
    #: The masks and device nodes that the container had before its view, which its mounts may not tell.
    masks: list[str]
    nodes: list[NodeFile]
    #: Whether hidden GPUs may return to /dev and /proc.
    with_gpus: bool
    #: What becomes of a request to a cover: it is answered, it waits perhaps for ever, or it fails at once.
    daemon: Literal["answers", "silent", "dead"]
    #: How many seconds to wait for the view's files to be closed.
    patience: float


class Outcome(NamedTuple):
    changed: bool
    #: The folders, as "/sys/bus/pci", that had no cover at all. A dead cover that was replaced is not listed.
    put_back: list[str]
    #: Covers of the detached view are still busy. What is open in them works until the daemon stops.
    in_use: bool


class Visit(NamedTuple):
    """Sends the mounter to a `Place`. It comes with a channel for the goal and the outcome, and the pidfd."""

    pid: int
    rootfs: str
    inner: bool
    folder: str  # the view's
    #: Before it takes the goal, the mounter is to send the mount points below /sys, and a clone of the sysfs.
    wants_sysfs: bool
