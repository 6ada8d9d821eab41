"""SVG shapes and the colours of the picture."""

from xml.etree import ElementTree

from rich.cells import cell_len

from vsysfs.base.text import printable

_LIGHT = {
    "page": "#ffffff", "band": "#f3f5f8", "edge": "#d0d7de", "wire": "#98a2ad", "ink": "#1f2328",
    "soft": "#59636e", "alarm": "#c62828", "heat": "#1a9850",
}  # fmt: skip
_DARK = {
    "page": "#0d1117", "band": "#171d26", "edge": "#353d47", "wire": "#5d6773", "ink": "#e6edf3",
    "soft": "#9aa4af", "alarm": "#ff8078", "heat": "#2ea35c",
}  # fmt: skip
# Mid tones, so that they serve on both backgrounds.
_VIEW_COLOURS = ("#2f81f7", "#e8820c", "#a371f7", "#12a5a5", "#e0529c", "#8a9a1b", "#b5734a", "#6e7fa8")
_FONTS = "ui-monospace,SFMono-Regular,Menlo,Consolas,'DejaVu Sans Mono',monospace"


def text_width(text: str, size: float) -> float:
    """Return how wide `text` is drawn. The font is monospaced so that this can be known."""
    return cell_len(printable(text)) * size * 0.61


def view_colour(index: int) -> str:
    return _VIEW_COLOURS[index % len(_VIEW_COLOURS)]


def _rules(colours: dict[str, str]) -> str:
    return "".join(f".{name}{{fill:{c}}}.{name}-line{{stroke:{c}}}" for name, c in colours.items())


class Canvas:
    """An SVG picture, in which later shapes lie on top.

    A `fill` or `stroke` is `#rrggbb`, or the name of a colour that follows the reader's light or dark theme.
    """

    def __init__(self) -> None:
        self._shapes: list[ElementTree.Element] = []

    def _add(self, tag: str, fill: str, stroke: str, **attributes: str | float) -> ElementTree.Element:
        classes = []
        for key, paint, suffix in (("fill", fill, ""), ("stroke", stroke, "-line")):
            if paint in _LIGHT:
                classes.append(paint + suffix)
            elif paint:
                attributes[key] = paint
        if classes:
            attributes["class"] = " ".join(classes)
        shape = ElementTree.Element(tag)
        for key, value in attributes.items():
            shape.set(key.replace("_", "-"), value if isinstance(value, str) else f"{round(value, 2):g}")
        self._shapes.append(shape)
        return shape

    def box(
        self, x: float, y: float, width: float, height: float, fill: str, stroke: str = "", **more: float
    ) -> None:
        self._add("rect", fill, stroke, x=x, y=y, width=width, height=height, **{"rx": 5, **more})

    def dot(self, x: float, y: float, radius: float, fill: str) -> None:
        self._add("circle", fill, "", cx=x, cy=y, r=radius)

    def wire(self, x: float, y: float, to_x: float, to_y: float) -> None:
        """Draw a line down, and then round a corner to the right."""
        self._add("path", "none", "wire", d=f"M{x:.1f} {y:.1f}V{to_y - 4:.1f}q0 4 4 4H{to_x:.1f}")

    def text(self, x: float, y: float, text: str, size: float, fill: str = "ink", **more: str) -> float:
        """Draw text with its middle at `y`, and return where it ends if it is left-aligned."""
        shape = self._add("text", fill, "", x=x, y=y + size * 0.35, font_size=size, **more)
        shape.text = printable(text)
        return x + text_width(text, size)

    def document(self, width: float, height: float, title: str) -> bytes:
        """Return the SVG file. It has its own background, as the page around it may have another theme."""
        width, height = round(width), round(height)
        root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", role="img")
        root.attrib |= {"width": str(width), "height": str(height), "viewBox": f"0 0 {width} {height}"}
        ElementTree.SubElement(root, "title").text = printable(title)
        dark = f"@media(prefers-color-scheme:dark){{{_rules(_DARK)}}}"
        ElementTree.SubElement(root, "style").text = f"text{{font-family:{_FONTS}}}{_rules(_LIGHT)}{dark}"
        page = Canvas()
        page.box(0.5, 0.5, width - 1, height - 1, "page", "edge", rx=10)
        root.extend(page._shapes + self._shapes)
        ElementTree.indent(root, "")
        return ElementTree.tostring(root, encoding="unicode").encode() + b"\n"
