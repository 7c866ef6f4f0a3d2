"""Draws benchmarks.svg from the rows of docs/reference/benchmarks.md that have a "Ratio" and a "Target".

uv run python benchmarks/chart.py
"""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from svg import BEHIND, MARK, OURS, Drawing

PAGE = Path(__file__).parents[1] / "docs/reference/benchmarks.md"
TICKS = [0.5, 1, 2, 5, 10, 20, 50, 100, 200]
MISSED = "#c53030"
LEFT, WIDTH, PITCH = 370, 380, 17


def rows(page: str) -> Iterator[tuple[str, str, float, float]]:
    """The section, the first cell, the ratio and the target."""
    for section in page.split("\n## ")[1:]:
        for table in re.findall(r"(?:^\|.*\n)+", section, re.MULTILINE):
            head, _, *body = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
            for cells in (dict(zip(head, line, strict=True)) for line in body):
                if cells.get("Ratio") and cells.get("Target"):
                    ratio, target = (float(re.sub(r"[^\d.]", "", cells[key])) for key in ("Ratio", "Target"))
                    yield section.partition("\n")[0], cells[head[0]].replace("`", ""), ratio, target


def place(ratio: float) -> float:
    return LEFT + WIDTH * math.log(ratio / TICKS[0]) / math.log(TICKS[-1] / TICKS[0])


def chart(page: str) -> str:
    drawing, y, last = Drawing(), 44, None
    drawing.text(10, 22, "Times as fast as the baseline; longer is better")
    drawing.legend(LEFT, {"target met": OURS, "missed": MISSED, "target": MARK})
    for tick in TICKS:
        drawing.text(place(tick), y + 4, f"{tick:g}", anchor="middle")
    for section, name, ratio, target in rows(page):
        if section != last:
            last, y = section, y + PITCH + 4
            drawing.text(10, y - 7, section, bold=True)
        start, end = sorted([place(1), place(ratio)])
        drawing.text(LEFT - 8, y + 10, name, anchor="end")
        drawing.bar(LEFT, y, WIDTH, BEHIND)
        drawing.bar(start, y, end - start, OURS if ratio >= target else MISSED)
        drawing.bar(place(target) - 1, y, 2, MARK)
        label = f"{ratio:g}\N{MULTIPLICATION SIGN}"
        drawing.text(LEFT + WIDTH + 8, y + 10, label if ratio >= target else f"{label}, missed")
        y += PITCH
    return drawing.finish(LEFT + WIDTH + 110, y + 8)


if __name__ == "__main__":
    PAGE.with_suffix(".svg").write_text(chart(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
