"""A sheet of histograms, one for each dimension, as PNG or SVG."""

import html
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kinoloom.runtime.terminal import printable

from ...stats.passes import ColumnStats
from .report import by_step

SUFFIXES = (".png", ".svg")

_ACROSS, _BINS, _BAR = 5, 50, 4
_MARGIN, _LINE, _HEIGHT, _FONT = 20, 18, 70, 12
_WIDTH = _BINS * _BAR
_SHEET_WIDTH = _MARGIN + _ACROSS * (_WIDTH + _MARGIN)
_INK, _FILL, _MARK = "#222222", "#4c78a8", "#e45756"


@dataclass
class _Sheet:
    height: int = _MARGIN
    boxes: list[tuple[float, float, float, float, str]] = field(default_factory=list)
    """Left, top, width, height and colour."""
    labels: list[tuple[float, float, str, bool]] = field(default_factory=list)
    """X, baseline, text, and whether the text ends at x."""

    def line(self, text: str) -> None:
        self.labels.append((_MARGIN, self.height + _FONT, printable(text), False))
        self.height += _LINE + 6


def draw(measured: Mapping[str, ColumnStats], path: Path) -> None:
    sheet = _Sheet()
    sheet.line("Red lines mark q01 and q99. Far tails are cut off; min and max stand above each histogram.")
    for name, column in measured.items():
        sheet.line(f"{name}, all steps together" if column.per_step else name)
        arrays = by_step(column)
        lows = [arrays[key].min(0) for key in ("min", "q01")]
        highs = [arrays[key].max(0) for key in ("q99", "max")]
        cell = 2 * _LINE + _HEIGHT + _MARGIN
        for dimension, (values, *marks) in enumerate(zip(column.distribution, *lows, *highs, strict=True)):
            row, place = divmod(dimension, _ACROSS)
            left = _MARGIN + place * (_WIDTH + _MARGIN)
            _histogram(sheet, left, sheet.height + row * cell, dimension, values, marks)
        sheet.height += math.ceil(len(column.distribution) / _ACROSS) * cell
    (_write_svg if path.suffix.lower() == ".svg" else _write_png)(sheet, path)


def _histogram(
    sheet: _Sheet, left: int, top: int, dimension: int, values: NDArray[Any], marks: list[float]
) -> None:
    least, q01, q99, greatest = marks
    extent = f"constant {least:.4g}" if least == greatest else f"{least:.4g} to {greatest:.4g}"
    sheet.labels.append((left, top + _FONT, f"[{dimension}]  {extent}", False))
    floor = top + _LINE + _HEIGHT
    sheet.boxes.append((left, floor, _WIDTH, 1, _INK))
    if least == greatest:
        return
    reach = (q99 - q01) or np.inf
    low, high = max(least, q01 - reach), min(greatest, q99 + reach)
    counts, _ = np.histogram((values.astype(np.float64) - low) / (high - low), _BINS, (0, 1))
    for index in np.flatnonzero(counts).tolist():
        height = math.ceil(_HEIGHT * counts[index] / counts.max())
        sheet.boxes.append((left + index * _BAR, floor - height, _BAR, height, _FILL))
    for mark in (q01, q99):
        sheet.boxes.append(
            (left + round((mark - low) / (high - low) * _WIDTH), top + _LINE, 1, _HEIGHT, _MARK)
        )
    sheet.labels.append((left, floor + _LINE - 2, f"{low:.4g}", False))
    sheet.labels.append((left + _WIDTH, floor + _LINE - 2, f"{high:.4g}", True))


def _write_svg(sheet: _Sheet, path: Path) -> None:
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_SHEET_WIDTH}" height="{sheet.height}" '
        f'font-family="sans-serif" font-size="{_FONT}" fill="{_INK}">',
        '<rect width="100%" height="100%" fill="white"/>',
        *(
            f'<rect x="{x}" y="{y}" width="{w}" height="{h}" fill="{fill}"/>'
            for x, y, w, h, fill in sheet.boxes
        ),
        *(
            f'<text x="{x}" y="{y}" text-anchor="{"end" if ends else "start"}">{html.escape(text)}</text>'
            for x, y, text, ends in sheet.labels
        ),
        "</svg>\n",
    ]
    path.write_text("\n".join(parts), encoding="utf-8")


def _write_png(sheet: _Sheet, path: Path) -> None:
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("RGB", (_SHEET_WIDTH, sheet.height), "white")
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(_FONT)
    for x, y, width, height, fill in sheet.boxes:
        pen.rectangle((x, y, x + width - 1, y + height - 1), fill)
    for x, y, text, ends in sheet.labels:
        pen.text((x, y), text, _INK, font, anchor="rs" if ends else "ls")
    image.save(path, "PNG")
