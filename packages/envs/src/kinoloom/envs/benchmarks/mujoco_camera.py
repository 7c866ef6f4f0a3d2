"""Small pictures of a MuJoCo scene, quickly, where a processor has to draw them."""

import atexit
import copy
import math
import weakref
from functools import cache
from typing import Any

import mujoco
import numpy as np
from numpy.typing import NDArray

_OVERSAMPLED_BELOW = 480
"""Smaller pictures are drawn at twice the size and averaged, so that they show moves of less than a pixel.
On a processor that costs a fraction of what multisampling does."""
_DETAIL = 0.5
"""Meshes lose what is finer than this share of a pixel, a metre from the camera."""
_MANY_FACES = 2000
_EMPTY_SCENE = '<mujoco><visual><quality shadowsize="0" offsamples="0"/></visual></mujoco>'


@cache
def shared_context() -> Any:
    """The one OpenGL context of this process."""
    context = mujoco.GLContext(1, 1)
    atexit.register(context.free)  # Left to the garbage collector, it would outlive its display.
    context.make_current()
    # Without a display, GLFW fails only when it is used.
    mujoco.MjrContext(mujoco.MjModel.from_xml_string(_EMPTY_SCENE), mujoco.mjtFontScale.mjFONTSCALE_50).free()
    return context


class Camera:
    """Draws any copy of `model` from one of its cameras, without shadows and reflections."""

    def __init__(self, model: Any, name: str, size: int) -> None:
        self._factor = 2 if size < _OVERSAMPLED_BELOW else 1
        self._side = side = size * self._factor
        drawn = copy.copy(model)
        drawn.vis.global_.offwidth = drawn.vis.global_.offheight = side
        drawn.vis.quality.offsamples = drawn.vis.quality.shadowsize = 0
        pixel = 2 * math.tan(math.radians(model.cam(name).fovy[0]) / 2) / size
        for mesh in np.flatnonzero(model.mesh_facenum > _MANY_FACES):
            _coarsen(drawn, int(mesh), _DETAIL * pixel)

        shared_context().make_current()
        self._buffers = mujoco.MjrContext(drawn, mujoco.mjtFontScale.mjFONTSCALE_50)
        weakref.finalize(self, _free, self._buffers).atexit = False
        self._scene, self._options = mujoco.MjvScene(model, maxgeom=1000), mujoco.MjvOption()
        for effect in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            self._scene.flags[effect] = False
        self._view = mujoco.MjvCamera()
        self._view.type, self._view.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, model.cam(name).id

    def picture(self, model: Any, data: Any) -> NDArray[np.uint8]:
        """[size, size, 3], with the top row first."""
        shared_context().make_current()
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(model, data, self._options, None, self._view, everything, self._scene)
        area = mujoco.MjrRect(0, 0, self._side, self._side)
        pixels = np.empty((self._side, self._side, 3), np.uint8)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._buffers)
        mujoco.mjr_render(area, self._scene, self._buffers)
        mujoco.mjr_readPixels(pixels, None, area, self._buffers)
        if self._factor == 2:
            rows = np.add(pixels[::2], pixels[1::2], dtype=np.uint16)
            pixels = ((rows[:, ::2] + rows[:, 1::2] + 2) >> 2).astype(np.uint8)
        return pixels[::-1]


def _free(buffers: Any) -> None:
    shared_context().make_current()
    buffers.free()


def _coarsen(model: Any, mesh: int, cell: float) -> None:
    """Merge a mesh's vertices within each cell of a grid, and drop the faces that vanish."""
    first, start = model.mesh_vertadr[mesh], model.mesh_faceadr[mesh]
    vertices = model.mesh_vert[first : first + model.mesh_vertnum[mesh]]
    span = slice(start, start + model.mesh_facenum[mesh])
    cells = np.unique(np.floor(vertices / cell) @ [1.0, 2.0**16, 2.0**32], return_inverse=True)[1]
    means = np.stack([np.bincount(cells, axis) for axis in vertices.T], 1) / np.bincount(cells)[:, None]
    vertices[:] = means[cells]
    corners = cells[model.mesh_face[span]]
    kept = np.flatnonzero((corners != np.roll(corners, 1, 1)).all(1))
    for table in (model.mesh_face, model.mesh_facenormal, model.mesh_facetexcoord):
        table[start : start + len(kept)] = table[span][kept]
    model.mesh_facenum[mesh] = len(kept)
