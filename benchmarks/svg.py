"""The bars and labels of the charts."""

from html import escape

OURS, BEHIND, MARK = "#2b6cb0", "#d5dae1", "#e8890c"


class Drawing:
    def __init__(self) -> None:
        self._parts: list[str] = []

    def text(self, x: float, y: float, words: str, *, anchor: str = "start", bold: bool = False) -> None:
        style = f'text-anchor="{anchor}"' + ' font-weight="bold"' * bold
        self._parts.append(f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>')

    def bar(self, x: float, y: float, width: float, fill: str) -> None:
        self._parts.append(f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="12" fill="{fill}"/>')

    def legend(self, x: float, fills: dict[str, str]) -> None:
        for name, fill in fills.items():
            self.bar(x, 12, 12, fill)
            self.text(x + 17, 22, name)
            x += 40 + 7 * len(name)

    def finish(self, width: int, height: int) -> str:
        size = f'width="{width}" height="{height}"'
        head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
        return "\n".join([head, f'<rect {size} fill="white"/>', *self._parts, "</svg>\n"])
