"""Swing up mjlab's cart-pole, in many copies at once. It takes a GPU if there is one.

    pip install mjlab
    python examples/mjlab_cartpole.py [OVERRIDE ...]

Nothing here is particular to the task. The sizes follow the number of copies, the actor and the
critic read their own groups of observations, and the unbounded action needs no scale.
"""

import sys

from torchrl.envs import MJLabEnv

from torchrl_wpo import fit


def make(task: str = "Mjlab-Cartpole-Swingup", num_envs: int = 64) -> MJLabEnv:
    return MJLabEnv(task, num_envs=num_envs)


if __name__ == "__main__":
    result = fit(make, "algo=trpo", *sys.argv[1:])
    inputs = result.policy.export(result.folder / "policy.pt2")
    print(f"The return is {result.eval_return:.1f}. The exported policy reads {inputs}.")
