"""The results as a Markdown table and as a bar chart."""

from typing import Any

from svg import BEHIND, MARK, OURS, Drawing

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
    drawing, y, work = Drawing(), 40, None
    drawing.text(10, 22, "Time; shorter is better")
    drawing.legend(left, {"fastdecode": OURS, "best peer = 100%": BEHIND, "floor": MARK})
    for row in rows:
        if row["work"] != work:
            work, y = row["work"], y + pitch + 4
            drawing.text(10, y - 7, work, bold=True)
        share = row["ms"]["fastdecode"] / best_peer(row)
        drawing.text(left - 8, y + 10, row["input"], anchor="end")
        drawing.bar(left, y, span, BEHIND)
        drawing.bar(left, y, span * share, OURS)
        drawing.bar(left + span * row["floor_ms"] / best_peer(row) - 1, y, 3, MARK)
        drawing.text(left + width + 8, y + 10, f"{1 / share:.2f}\N{MULTIPLICATION SIGN}")
        y += pitch
    return drawing.finish(left + width + 60, y + 8)
