"""Tables, the PCI tree and the distance matrix, for a terminal."""

from collections.abc import Iterator

from rich.text import Text

from vsysfs.cli.draw.model import DISTANCES, Device, Drawing, Fork
from vsysfs.cli.output import Cell, Screen, counted, styled

_VIEW_STYLES = ("blue", "magenta", "green", "cyan", "yellow")
_DISTANCE_STYLES = {"PIX": "bold green", "PXB": "green", "SYS": "dim"}


def view_label(drawing: Drawing, name: str) -> Text:
    return styled(name, f"bold {_VIEW_STYLES[list(drawing.views).index(name) % len(_VIEW_STYLES)]}")


def summary(drawing: Drawing) -> str:
    kinds = (("gpu", "GPU", ""), ("nvswitch", "NVSwitch", "NVSwitches"), ("port", "RDMA port", ""))
    return ", ".join(counted(len(drawing.of_kind(kind)), one, many) for kind, one, many in kinds)


def print_tables(screen: Screen, drawing: Drawing) -> None:
    inventory = drawing.inventory
    if inventory.gpus:
        rows: list[list[Cell]] = []
        for gpu, device in zip(inventory.gpus, drawing.of_kind("gpu"), strict=True):
            node = None if gpu.minor is None else f"nvidia{gpu.minor}"
            rows.append(_cells(device.name, gpu.address, drawing.numa(device), node, gpu.uuid))
        screen.line()
        screen.table(["GPU", "Address", "NUMA", "Node", "UUID"], rows)
    if inventory.nvswitches:
        screen.line()
        switches = (_cells(switch.address, drawing.numa(switch)) for switch in drawing.of_kind("nvswitch"))
        screen.table(["NVSwitch", "NUMA"], switches)
    if ports := drawing.of_kind("port", "bare"):
        screen.line()
        head = ["Port", "Address", "NUMA", "State", "Link", "Gb/s", "Netdev"]
        screen.table(head, (_port_row(drawing, device) for device in ports))


def _port_row(drawing: Drawing, device: Device) -> list[Cell]:
    row = _cells(device.name + " (VF)" * device.vf, device.address, drawing.numa(device))
    if not (port := device.port):
        return row + _cells(None, None, None, None)
    speed = port.rate and port.rate.split()[0]
    netdevs = ",".join(netdev.name for netdev in port.netdevs)
    return [*row, styled(port.state, "red" * device.down), *_cells(port.link_layer, speed, netdevs or None)]


def _cells(*values: object) -> list[Cell]:
    return ["-" if value is None else str(value) for value in values]


def print_tree(screen: Screen, drawing: Drawing) -> None:
    if not drawing.tree:
        return
    guides = ("|- ", "`- ", "|  ") if screen.ascii_only else ("├─ ", "└─ ", "│  ")
    rows = [row for fork in drawing.tree for row in _tree_rows(fork, "", "", guides)]
    column = max(text.cell_len for text, device in rows if device) + 2
    screen.heading("PCI tree")
    for text, device in rows:
        line = text + " " * (column - text.cell_len)
        for name in drawing.views_of(device) if device else ():
            if line.cell_len > column and line.cell_len + len(name) > screen.width:
                screen.line(line)
                line = Text(" " * column)
            line += view_label(drawing, name) + " "
        screen.line(line)
    if drawing.folded:
        others = counted(drawing.folded, "other PCI function")
        screen.line(styled(f"Not drawn: {others}, which every view shows.", "dim"))


def _tree_rows(
    item: Fork | Device, first: str, rest: str, guides: tuple[str, str, str]
) -> Iterator[tuple[Text, Device | None]]:
    if isinstance(item, Device):
        words = [styled(item.address)] if item.address else []
        words += [styled(item.name, "bold"), *(styled(n, "" if n == "VF" else "red") for n in item.notes)]
        yield styled(first, "dim") + Text(" ").join(words), item
        return
    label, children = f"{item.kind} {item.name}", item.children
    if item.kind == "root bus" and len(children) == 1 and isinstance(children[0], Fork):
        label, children = f"{label}, {children[0].kind} {children[0].name}", children[0].children
    yield styled(first + label, "dim" if first else ""), None
    for child in children:
        branch, below = (guides[1], "   ") if child is children[-1] else (guides[0], guides[2])
        yield from _tree_rows(child, rest + branch, rest + below, guides)


def print_matrix(screen: Screen, drawing: Drawing) -> None:
    gpus, ports = drawing.of_kind("gpu"), drawing.matrix_ports
    if not (gpus and ports):
        return
    rows = []
    for port in ports:
        row: list[Cell] = [port.name]
        for gpu in gpus:
            distance = drawing.distance(gpu, port) or "-"
            together = bool(set(drawing.views_of(gpu)) & set(drawing.views_of(port)))
            row.append(styled(distance + "*" * together, _DISTANCE_STYLES.get(distance, "")))
        rows.append(row)
    screen.heading("Distance from each GPU to each port")
    screen.table(["", *(gpu.name for gpu in gpus)], rows)
    legend = [f"{name}: {meaning}" for name, meaning in DISTANCES.items()]
    screen.line(styled("; ".join(legend[:3]) + ";", "dim"))
    screen.line(styled("; ".join(legend[3:] + ["*: in one view"] * bool(drawing.views)) + ".", "dim"))
