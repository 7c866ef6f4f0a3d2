"""A LeRobot dataset that has pictures, depth maps and text in its tables."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from kinoloom.data_io import LeRobotWriter

WRIST, DEPTH, TOP = (f"observation.images.{name}" for name in ("wrist", "depth", "top"))


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return {"bytes": file.getvalue(), "path": "frame.png"}


def write_embedded(root, numbered, broken=None):
    """Three episodes of six steps. Row n shows n, is 800 + n mm deep and says "row n"."""
    with LeRobotWriter(root, 10) as writer:
        for episode in range(3):
            frames = numbered.draw(6 * episode + np.arange(6), 64)
            writer.add_episode("count", {"action": np.eye(6, 2, episode, "f4")}, {TOP: frames})
    pictures = list(map(png, numbered.draw(range(18), 64)))
    if broken is not None:
        pictures[broken]["bytes"] = pictures[broken]["bytes"][:60]
    table = pq.read_table(path := next(root.glob("data/*/*")))
    table = table.append_column(WRIST, pa.array(pictures))
    table = table.append_column(DEPTH, pa.array([png(np.full((8, 8), 800 + n, "u2")) for n in range(18)]))
    pq.write_table(table.append_column("remark", pa.array([f"row {n}" for n in range(18)])), path)
    info, axes = json.loads((root / "meta/info.json").read_text()), ["height", "width", "channels"]
    details = {"is_depth_map": True, "depth_unit": "mm"}
    more = {
        WRIST: {"dtype": "image", "shape": [64, 64, 3], "names": axes},
        DEPTH: {"dtype": "image", "shape": [8, 8, 1], "names": axes, "info": details},
        "remark": {"dtype": "string", "shape": [1], "names": None},
    }
    (root / "meta/info.json").write_text(json.dumps(info | {"features": more | info["features"]}))
    return root
