"""The benchmark's results."""

from dataclasses import dataclass
from statistics import median, quantiles

HEAD = ("Measure", "vsysfs", "Compared with", "That takes", "Ratio", "Spread")
_WIDTHS = (44, 9, 30, 10, 6, 12)


@dataclass(frozen=True)
class Row:
    title: str
    ours: list  # one figure for each round
    baseline: str = ""
    theirs: list = ()
    unit: str = "s"

    def cells(self):
        figure = _duration if self.unit == "s" else lambda number: f"{number:.3g} {self.unit}".strip()
        if not self.theirs:
            return self.title, figure(median(self.ours)), self.baseline, "", "", ""
        ratios = [ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=True)]
        low, _, high = quantiles(ratios, method="inclusive") if ratios[1:] else ratios * 3
        return (
            *(self.title, figure(median(self.ours)), self.baseline, figure(median(self.theirs))),
            f"{median(ratios):.3g}",
            f"{low:.3g}-{high:.3g}",
        )


def in_turns(title, measure, baseline, measure_baseline, rounds):
    """Measures the two in turns, after a round to warm up, so that each ratio comes from one moment."""
    pairs = [(measure(), measure_baseline()) for _ in range(1 + rounds)][1:]
    ours, theirs = zip(*pairs, strict=True)
    return Row(title, ours, baseline, theirs)


def _duration(seconds):
    if abs(seconds) >= 0.999:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e6:.3g} µs" if abs(seconds) < 999e-6 else f"{seconds * 1e3:.3g} ms"


def line(cells):
    """A line of a Markdown table."""
    return f"| {' | '.join(f'{cell:{width}}' for cell, width in zip(cells, _WIDTHS, strict=True))} |"
