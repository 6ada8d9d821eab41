"""Tables, the PCI tree and the distance matrix, for a terminal."""

from collections.abc import Iterator
from posixpath import basename

from rich.text import Text

from vsysfs.cli.draw.model import DISTANCES, Drawing, Fork, Leaf
from vsysfs.cli.output import Cell, Screen, styled
from vsysfs.host.inventory import Gpu, Inventory, Port
from vsysfs.policy.file.wording import counted
from vsysfs.report.devices import NOUNS, bare_ports, is_bare, is_down, listed_ports, name_of, note_on

_VIEW_STYLES = ("blue", "magenta", "green", "cyan", "yellow")
_DISTANCE_STYLES = {"PIX": "bold green", "PXB": "green", "SYS": "dim"}


def view_label(drawing: Drawing, name: str) -> Text:
    return styled(name, f"bold {_VIEW_STYLES[drawing.views.index(name) % len(_VIEW_STYLES)]}")


def print_tables(screen: Screen, inventory: Inventory) -> None:
    tables: dict[tuple[str, ...], list[tuple[object, ...]]] = {}
    tables["GPU", "Address", "NUMA", "Node", "UUID"] = list(map(_gpu_row, inventory.gpus))
    for group, (noun, _) in NOUNS.items():
        functions = (device.function for device in inventory.devices if device.group == group)
        tables[noun, "NUMA"] = [(function.address, function.numa) for function in functions if function]
    ports = [*listed_ports(inventory), *bare_ports(inventory)]
    tables["Port", "Address", "NUMA", "State", "Link", "Gb/s", "Netdev"] = list(map(_port_row, ports))
    for head, rows in tables.items():
        if rows:
            screen.line()
            screen.table(head, rows)


def _gpu_row(gpu: Gpu) -> tuple[object, ...]:
    names = [basename(node.path) for node in [part.nodes[0] for part in gpu.partitions] or gpu.nodes[:1]]
    node = f"{names[0]}-{names[-1].removeprefix('renderD')}" if len(names) > 1 else "".join(names) or None
    return name_of(gpu), gpu.address, gpu.function.numa, node, gpu.uuid


def _port_row(port: Port) -> tuple[object, ...]:
    name, note = "no ibdev" if is_bare(port) else port.label, note_on(port)
    name, place = f"{name} ({note})" if note else name, port.adapter.seat or port.adapter.function
    state = None if is_bare(port) else styled(port.state, "red" if is_down(port) else "")
    speed, netdevs = port.rate and port.rate.split()[0], ",".join(netdev.name for netdev in port.netdevs)
    return name, place and place.address, place and place.numa, state, port.link_layer, speed, netdevs or None


def print_tree(screen: Screen, drawing: Drawing) -> None:
    if not drawing.tree:
        return
    guides = ("|- ", "`- ", "|  ") if screen.ascii_only else ("├─ ", "└─ ", "│  ")
    rows = [row for fork in drawing.tree for row in _tree_rows(fork, "", "", guides)]
    column = max(text.cell_len for text, leaf in rows if leaf) + 2
    screen.heading(drawing.tree_title)
    for text, leaf in rows:
        line = text + " " * (column - text.cell_len)
        for name in leaf.views if leaf else ():
            if line.cell_len > column and line.cell_len + len(name) > screen.width:
                screen.line(line)
                line = Text(" " * column)
            line += view_label(drawing, name) + " "
        screen.line(line)
    if drawing.not_drawn:
        others = counted(drawing.not_drawn, "other PCI function")
        screen.line(styled(f"Not drawn: {others}, which every view shows.", "dim"))


def _tree_rows(
    item: Fork | Leaf, first: str, rest: str, guides: tuple[str, str, str]
) -> Iterator[tuple[Text, Leaf | None]]:
    if isinstance(item, Leaf):
        words = styled(item.address), styled(item.name, "bold"), styled(item.note), styled(item.fault, "red")
        yield styled(first, "dim") + Text(" ").join(filter(None, words)), item
        return
    label, children = f"{item.kind} {item.name}", item.children
    if item.kind == "root bus" and len(children) == 1 and isinstance(children[0], Fork):
        label, children = f"{label}, {children[0].kind} {children[0].name}", children[0].children
    yield styled(first + label, "dim" if first else ""), None
    for child in children:
        branch, below = (guides[1], "   ") if child is children[-1] else (guides[0], guides[2])
        yield from _tree_rows(child, rest + branch, rest + below, guides)


def print_matrix(screen: Screen, drawing: Drawing) -> None:
    gpus, ports = drawing.gpus, drawing.ports
    if not (gpus and ports):
        return
    rows = []
    for port in ports:
        row: list[Cell] = [port.name]
        for gpu in gpus:
            distance = drawing.cell(gpu, port)
            together = bool(set(gpu.views) & set(port.views))
            row.append(styled(distance + "*" * together, _DISTANCE_STYLES.get(distance, "")))
        rows.append(row)
    screen.heading("Distance from each GPU to each port")
    screen.table(["", *(gpu.name for gpu in gpus)], rows)
    legend = [f"{name}: {meaning}" for name, meaning in DISTANCES.items()]
    screen.line(styled("; ".join(legend[:3]) + ";", "dim"))
    screen.line(styled("; ".join(legend[3:] + ["*: in one view"] * bool(drawing.views)) + ".", "dim"))
