"""Intel's data centre GPUs, and AWS's Neuron chips."""

from vsysfs.host.sim import description as d
from vsysfs.host.sim.layout import Layout
from vsysfs.host.sim.peripherals import write_drm
from vsysfs.host.sim.writer import Writer, shuffled

_NEURON_MAJOR = 504


def write_intel_gpus(out: Writer, layout: Layout) -> None:
    for function in layout.of(d.IntelGpu):
        card = function.card
        assert isinstance(card, d.IntelGpu)
        folder = f"{function.path}/drm/card{write_drm(out, function.path, renders=True).card}"
        for tile in range(card.tiles):
            gt = f"{function.path}/tile{tile}/gt{tile}" if card.driver == "xe" else f"{folder}/gt/gt{tile}"
            out.attrs(gt, id=tile)


def write_neuron(out: Writer, layout: Layout) -> None:
    for number in shuffled(len(layout.of(d.Neuron))):
        name = f"neuron{number}"
        out.class_device("neuron_device", name, None, (name, _NEURON_MAJOR, number))
