"""The kinds of device that vsysfs manages, with a module for each."""

from vsysfs.host.kind import Kind
from vsysfs.host.kinds.amd import AmdGpus
from vsysfs.host.kinds.drm import DrmGpus
from vsysfs.host.kinds.gaudi import Gaudis
from vsysfs.host.kinds.imex import ImexChannels
from vsysfs.host.kinds.neuron import NeuronChips
from vsysfs.host.kinds.nvidia import NvidiaGpus
from vsysfs.host.kinds.nvswitch import NvSwitches
from vsysfs.host.kinds.omnipath import OmniPathNodes
from vsysfs.host.kinds.slingshot import SlingshotAdapters
from vsysfs.host.kinds.verbs import VerbsAdapters

NVIDIA_GPUS, DRM_GPUS = NvidiaGpus(), DrmGpus()
#: A function belongs to the first of these that claims it.
KINDS: tuple[Kind, ...] = (
    NVIDIA_GPUS,
    AmdGpus(),
    Gaudis(),
    NeuronChips(),
    DRM_GPUS,
    NvSwitches(),
    ImexChannels(),
    SlingshotAdapters(),
    VerbsAdapters(),
    OmniPathNodes(),
)
KIND_NAMED = {kind.name: kind for kind in KINDS}
