"""The PCI tree and the distance matrix as an SVG picture, with each view in a colour of its own."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree

from vsysfs.base.errors import BadInput, describe
from vsysfs.cli.draw.canvas import Canvas, text_width, view_colour
from vsysfs.cli.draw.model import DISTANCES, Drawing, Fork, Leaf

_WIDTH, _MARGIN, _PAD = 960, 20, 12
_ROW, _CARD, _INDENT, _DOT = 25, 21, 12, 10
_NAME, _SMALL = 12, 10
_CELL_HEIGHT = 19
_HEAT = {"PIX": 0.62, "PXB": 0.42, "PHB": 0.26, "NODE": 0.12}

_Row = tuple[int, Fork | Leaf]  # with its depth


def save_picture(drawing: Drawing, path: Path) -> None:
    picture = _Picture(drawing).draw()
    try:
        if path.is_file() and path.stat().st_size and not _is_svg(path):
            raise BadInput(f"{path} exists and is not an SVG picture; remove it, or choose another name")
        path.write_bytes(picture)
    except OSError as error:
        raise BadInput(f"cannot write the picture: {describe(error)}") from None


def _is_svg(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            _, root = next(ElementTree.iterparse(file, ["start"]))
        except (ElementTree.ParseError, LookupError, ValueError):  # the last two for an odd encoding
            return False
    return str(root.tag).rpartition("}")[2] == "svg"


def _rows(item: Fork | Leaf, depth: int = 0) -> Iterator[_Row]:
    yield depth, item
    for child in item.children if isinstance(item, Fork) else ():
        yield from _rows(child, depth + 1)


def _column(root: Fork | Leaf) -> list[_Row]:
    """Return the rows of one root bus, without its own row if it leads only to one fork."""
    only_leads_on = isinstance(root, Fork) and len(root.children) == 1 and isinstance(root.children[0], Fork)
    return [(depth - 1, item) for depth, item in _rows(root) if depth] if only_leads_on else list(_rows(root))


def _short(address: str) -> str:
    return address.removeprefix("0000:")


def _detail(leaf: Leaf) -> str:
    return " ".join(filter(None, (leaf.note, leaf.fault, _short(leaf.address))))


class _Picture:
    def __init__(self, drawing: Drawing) -> None:
        self.drawing = drawing
        self.canvas = Canvas()
        self.colours = {name: view_colour(index) for index, name in enumerate(drawing.views)}
        self.bands = [(fork, [_column(root) for root in fork.children]) for fork in drawing.tree]
        rows = [row for _, columns in self.bands for column in columns for row in column]
        self.column_width = max(map(self._row_width, rows), default=0)
        longest_name = max((text_width(name, _NAME) for name in drawing.views), default=0)
        self.width = max(_WIDTH, max(self.column_width, longest_name) + 2 * (_MARGIN + _PAD))

    def draw(self) -> bytes:
        y = self._header()
        for fork, columns in self.bands:
            y = self._band(fork, columns, y) + 10
        y = self._matrix(y)
        return self.canvas.document(self.width, y + _MARGIN - 10, self.drawing.summary)

    def _paints(self, leaf: Leaf) -> list[str]:
        return [self.colours[name] for name in leaf.views]

    def _row_width(self, row: _Row) -> float:
        depth, item = row
        if isinstance(item, Fork):
            return depth * _INDENT + 14 + text_width(f"{item.kind} {_short(item.name)}", _SMALL)
        words = text_width(item.name, _NAME) + text_width(_detail(item), _SMALL)
        return depth * _INDENT + words + 22 + _DOT * len(self._paints(item))

    def _header(self) -> float:
        y = _MARGIN + 8.0
        x = self.canvas.text(_MARGIN, y, self.drawing.summary, 14, font_weight="bold") + 28
        keys = [*self.colours.items(), ("in no view", "")] if self.colours else []
        x = max(x, self.width - _MARGIN + 8 - sum(text_width(name, _NAME) + 36 for name, _ in keys))
        for name, colour in keys:
            width = text_width(name, _NAME) + 28
            if x + width > self.width - _MARGIN + 1:
                x, y = _MARGIN, y + _ROW
            self._card(x, y, width, [colour] if colour else [], name)
            x += width + 8
        return y + 22

    def _card(self, x: float, y: float, width: float, paints: Sequence[str], name: str) -> None:
        """Draw a device's box, with a dot for each view that has it. One in no view gets a dashed edge."""
        canvas, top = self.canvas, y - _CARD / 2
        hidden = bool(self.colours) and not paints
        if hidden:
            canvas.box(x, top, width, _CARD, "none", "wire", stroke_dasharray=3, stroke_opacity=0.7)
        else:
            canvas.box(x, top, width, _CARD, "page", "edge")
        if len(paints) == 1:
            canvas.box(x, top, width, _CARD, paints[0], paints[0], fill_opacity=0.17)
        for index, paint in enumerate(paints):
            canvas.dot(x + 10 + index * _DOT, y, 3.5, paint)
        left = x + 8 + len(paints) * _DOT
        canvas.text(left, y, name, _NAME, "soft" if hidden else "ink", font_weight="400" if hidden else "700")

    def _band(self, fork: Fork, columns: Sequence[Sequence[_Row]], top: float) -> float:
        """Draw a NUMA node as a panel with a column for each root bus, and return where it ends."""
        room = self.width - 2 * _MARGIN - _PAD
        most = max(len(columns) for _, columns in self.bands)
        across = max(1, min(int(room // (self.column_width + _PAD)), max(most, 3)))
        lines = [columns[start : start + across] for start in range(0, len(columns), across)]
        heights = [max(map(len, line)) * _ROW for line in lines]
        height = 26 + sum(heights) + 8
        self.canvas.box(_MARGIN, top, self.width - 2 * _MARGIN, height, "band", rx=8)
        self.canvas.text(_MARGIN + _PAD, top + 16, f"{fork.kind} {fork.name}", 11, font_weight="bold")
        y = top + 26
        for line, line_height in zip(lines, heights, strict=True):
            for index, column in enumerate(line):
                self._branch(column, _MARGIN + _PAD + index * room / across, y, room / across - _PAD)
            y += line_height
        return top + height

    def _branch(self, rows: Sequence[_Row], left: float, top: float, width: float) -> None:
        canvas = self.canvas
        fork_y: dict[int, float] = {}  # of the latest fork at each depth
        for index, (depth, item) in enumerate(rows):
            x, y = left + depth * _INDENT, top + (index + 0.5) * _ROW
            if depth:
                canvas.wire(x - _INDENT + 4, fork_y[depth - 1], x, y)
            if isinstance(item, Fork):
                fork_y[depth] = y
                canvas.box(x, y - 4, 8, 8, "wire", rx=2)
                canvas.text(x + 14, y, f"{item.kind} {_short(item.name)}", _SMALL, "soft")
            else:
                self._card(x, y, left + width - x, self._paints(item), item.name)
                paint = "alarm" if item.fault else "soft"
                canvas.text(left + width - 6, y, _detail(item), _SMALL, paint, text_anchor="end")

    def _matrix(self, top: float) -> float:
        """Draw the distance matrix, in several parts if it is too wide, and return where it ends."""
        gpus, ports = self.drawing.gpus, self.drawing.ports
        if not (gpus and ports):
            return top
        left = _MARGIN + max(text_width(gpu.name, 11) for gpu in gpus) + _PAD + 10
        room = self.width - _MARGIN - left
        across = max(1, int(room // (max(text_width(port.name, 11) for port in ports) + 8)))
        step = min(room / min(across, len(ports)), max(room / across, 110))
        title = "Distance from each GPU to each port"
        self.canvas.text(_MARGIN + _PAD, top + 10, title, 11, font_weight="bold")
        top += 18
        for start in range(0, len(ports), across):
            top = self._matrix_part(gpus, ports[start : start + across], left, top, step)
        x: float = _MARGIN + _PAD
        for name, meaning in DISTANCES.items():
            self._cell(x, top + 4, 40, name)
            x = self.canvas.text(x + 46, top + 4 + _CELL_HEIGHT / 2, meaning, _SMALL, "soft") + 22
        return top + _CELL_HEIGHT + 10

    def _matrix_part(
        self, gpus: Sequence[Leaf], ports: Sequence[Leaf], left: float, top: float, step: float
    ) -> float:
        for index, port in enumerate(ports):
            self.canvas.text(left + (index + 0.5) * step, top + 12, port.name, 11, text_anchor="middle")
        y = top + 23
        for gpu in gpus:
            self.canvas.text(_MARGIN + _PAD, y + _CELL_HEIGHT / 2, gpu.name, 11)
            for index, port in enumerate(ports):
                both = [paint for paint in self._paints(gpu) if paint in self._paints(port)]
                self._cell(left + index * step, y, step, self.drawing.cell(gpu, port), *both[:1])
            y += _CELL_HEIGHT
        return y + 6

    def _cell(self, x: float, y: float, width: float, distance: str, outline: str = "") -> None:
        shape = (x + 1.5, y + 1.5, width - 3, _CELL_HEIGHT - 3)
        if distance in _HEAT:
            self.canvas.box(*shape, "heat", rx=3, fill_opacity=_HEAT[distance])
        else:
            self.canvas.box(*shape, "band", rx=3)
        if outline:
            self.canvas.box(*shape, "none", outline, rx=3, stroke_width=1.6)
        paint = "ink" if outline or distance in ("PIX", "PXB") else "soft"
        self.canvas.text(x + width / 2, y + _CELL_HEIGHT / 2, distance, _SMALL, paint, text_anchor="middle")
