"""Rendering a dm_control task."""

import torch
from tensordict import TensorDictBase
from torchrl.data import Bounded, Composite
from torchrl.envs import Transform

from torchrl_wpo._errors import RunError

PIXELS = "pixels"


def cannot_render(error: Exception) -> RunError:
    return RunError(
        f"The environment did not render ({error!r}). With no display, MuJoCo needs "
        "MUJOCO_GL=egl or MUJOCO_GL=osmesa."
    )


class Rendered(Transform):
    """Adds the first camera's picture. Drawing is slow, so steps that nobody sees keep the last.

    Args:
        side: the picture's height and width.
        repeat: the steps for which each action is repeated.
    """

    def __init__(self, side: int, repeat: int) -> None:
        super().__init__(in_keys=[], out_keys=[])
        self._side, self._repeat, self._steps = side, repeat, 0

    def _draw(self) -> None:
        try:
            picture = self.parent.physics.render(self._side, self._side, camera_id=0)
        except Exception as error:  # each OpenGL backend fails in its own way
            raise cannot_render(error) from error
        self._picture = torch.from_numpy(picture.copy())

    def _reset(self, before: TensorDictBase, state: TensorDictBase) -> TensorDictBase:
        self._steps = 0
        self._draw()
        return state.set(PIXELS, self._picture)

    def _step(self, before: TensorDictBase, state: TensorDictBase) -> TensorDictBase:
        self._steps += 1
        if self._steps % self._repeat == 0 or state.get("done").any():
            self._draw()
        return state.set(PIXELS, self._picture)

    def transform_observation_spec(self, spec: Composite) -> Composite:
        spec[PIXELS] = Bounded(0, 255, (self._side, self._side, 3), dtype=torch.uint8)
        return spec
