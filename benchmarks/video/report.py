"""The results as a Markdown table and as a bar chart."""

from typing import Any

Row = dict[str, Any]  # work, input, target, floor_ms, and "ms" and "setting" by reader.
PEERS = ["torchcodec", "decord", "PyAV", "video-reader-rs"]


def best_peer(row: Row) -> float:
    return min(row["ms"][peer] for peer in PEERS if peer in row["ms"])


def table(rows: list[Row]) -> str:
    lines = [
        ["Work", "Video", *PEERS, "fastdecode", "Floor", "Against best peer", "Target", "Over floor"],
        ["---", "---", *["--:"] * 9],
    ]
    for row in rows:
        ours, floor = row["ms"]["fastdecode"], row["floor_ms"]
        times = [row["ms"].get(reader) for reader in [*PEERS, "fastdecode"]] + [floor]
        cells = ["fails" if ms is None else f"{ms:.{(ms < 10) + (ms < 100)}f}" for ms in times]
        ratios = [f"**{best_peer(row) / ours:.2f}**", f"{row['target']:g}", f"{ours / floor - 1:+.0%}"]
        lines.append([row["work"], row["input"], *cells, *ratios])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(rows: list[Row]) -> str:
    """For each row, our time and the floor as shares of the best peer's time."""
    left, width, pitch = 190, 420, 17
    times = [(max(row["ms"]["fastdecode"], row["floor_ms"]), best_peer(row)) for row in rows]
    span = width / max([1, *(longest / peer for longest, peer in times)])
    parts, y, work = [], 40, None

    def text(x: float, y: float, words: str, extra: str = "") -> None:
        parts.append(f'<text x="{x:.0f}" y="{y:.0f}" {extra}>{words}</text>')

    def bar(x: float, y: float, width: float, fill: str) -> None:
        parts.append(f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="12" fill="{fill}"/>')

    legend = [(0, "#2b6cb0", "fastdecode"), (110, "#d5dae1", "best peer = 100%"), (260, "#e8890c", "floor")]
    for x, fill, name in legend:
        bar(left + x, 12, 12, fill)
        text(left + x + 17, 22, name)
    text(10, 22, "Time; shorter is better")
    for row in rows:
        if row["work"] != work:
            work, y = row["work"], y + pitch + 4
            text(10, y - 7, work, 'font-weight="bold"')
        share = row["ms"]["fastdecode"] / best_peer(row)
        text(left - 8, y + 10, row["input"], 'text-anchor="end"')
        bar(left, y, span, "#d5dae1")
        bar(left, y, span * share, "#2b6cb0")
        bar(left + span * row["floor_ms"] / best_peer(row) - 1, y, 3, "#e8890c")
        text(left + width + 8, y + 10, f"{1 / share:.2f}&#215;")
        y += pitch
    size = f'width="{left + width + 60}" height="{y + 8}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
