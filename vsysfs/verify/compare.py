"""Compares what a program says in a view with what it says without one."""

import posixpath
from collections.abc import Collection, Iterator

from vsysfs.host.inventory import Adapter, Device, Gpu, Inventory
from vsysfs.policy.assignment import Assignment
from vsysfs.verify.program import ANY_GPU, Facts, Question

#: How many characters of an answer a difference quotes.
_QUOTED = 120


def contrast(outside: str, inside: str) -> str:
    """Put two answers side by side. Of long ones, quote the part where they first differ."""
    is_long = max(len(outside), len(inside)) > _QUOTED
    start = max(len(posixpath.commonprefix([outside, inside])) - _QUOTED // 2, 0) if is_long else 0

    def part(text: str) -> str:
        end = start + _QUOTED
        return f"{'...' if start else ''}{text[start:end]}{'...' if text[end:] else ''}"

    return f"{part(outside)} without a view, {part(inside)} in it"


def names_of(device: Device) -> set[str]:
    """Return all that a program may call a device, but for its network interfaces."""
    names = {*device.addresses, *(posixpath.basename(node.path) for node in device.nodes)}
    return names | {device.name} if isinstance(device, Adapter) else names


class Expectation:
    """Which of a program's facts about the whole host must hold in one view, and which must not show.

    `stubs` are the addresses of hidden devices that the view lists on purpose.
    """

    def __init__(self, inventory: Inventory, assignment: Assignment, stubs: Collection[str] = ()) -> None:
        devices = assignment.devices(inventory)
        self._held = {name for device in devices for name in names_of(device)}
        self._hidden = {name for device in inventory.devices for name in names_of(device)} - self._held
        #: These may show or not. A hidden port's interface stays if the job's network needs it.
        self._either = {*stubs} if assignment.gpus else {*stubs, ANY_GPU}
        ports = assignment.ports_on(inventory)
        for port in inventory.ports:
            if port.number not in ports.get(port.adapter.key, ()):
                self._either.update(netdev.name for netdev in port.netdevs)
        self._labels = {gpu.address: f"GPU{gpu.index}" for gpu in inventory.gpus}
        for device in (*devices, *inventory.devices):
            if device.address and isinstance(device, Adapter):
                self._labels.setdefault(device.address, device.name)
        self._rebuilt = assignment.pci_tree is not None
        moves = assignment.pci_tree.moves(inventory) if assignment.pci_tree else ()
        self._real_addresses = {move.shown_address: move.function.address for move in moves}

    def expected(self, plain: Facts) -> Facts:
        """Return those of the facts without a view that must hold in it."""
        return {q: answer for q, answer in self._judged(plain).items() if self._hidden.isdisjoint(q.devices)}

    def differences(self, plain: Facts, viewed: Facts) -> Iterator[str]:
        """Yield each difference in words."""
        expected = self.expected(plain)
        seen = self._judged({self._with_real_addresses(q): answer for q, answer in viewed.items()})
        wanted, shown = ({name: None for q in facts for name in q.devices} for facts in (expected, seen))
        for name in wanted:
            if name not in shown:
                yield f"does not find {self._label(name)} in the view"
        for name in shown:
            if name in self._hidden:
                yield f"finds {self._label(name)}, which the view should hide"
        # It is no harm if a view brings a device within reach, as where CUDA takes only the first MIG slice.
        gained = self._held.difference(*(question.devices for question in plain))
        for question in (q for q in expected | seen if gained.isdisjoint(q.devices)):
            outside, inside = (facts.get(question, "not given") for facts in (expected, seen))
            if outside != inside:
                about = " and ".join(map(self._label, question.devices))
                subject = f"{about}: {question.what}" if about else question.what
                yield f"{subject} is {contrast(outside, inside)}"

    def _judged(self, facts: Facts) -> Facts:
        return {
            question: answer
            for question, answer in facts.items()
            if self._either.isdisjoint(question.devices) and not (question.about_place and self._rebuilt)
        }

    def _with_real_addresses(self, question: Question) -> Question:
        return question._replace(devices=tuple(self._real_addresses.get(d, d) for d in question.devices))

    def _label(self, name: str) -> str:
        return self._labels.get(name, name)


def devices_named(facts: Facts, inventory: Inventory) -> list[Device]:
    """Return those of the host's GPUs and adapters about which a program said something."""
    names = {name for question in facts for name in question.devices}
    return [d for d in inventory.devices if isinstance(d, Gpu | Adapter) and names & names_of(d)]
