"""TRPO with an LSTM, on CartPole with the velocities hidden. Only memory can recover them.

python examples/recurrent_actor.py
python examples/recurrent_actor.py --forget   # the same networks, with no memory between steps
"""

import argparse

import gymnasium as gym
import numpy as np
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType, GymWrapper, InitTracker, TransformedEnv
from torchrl.envs.utils import set_exploration_type
from torchrl.modules import MLP, LSTMModule, ProbabilisticActor, ValueOperator
from torchrl.objectives.value import GAE

from torchrl_wpo import NPGLoss
from torchrl_wpo.trainers import LineSearchStepper

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--forget", action="store_true")
parser.add_argument("--frames", type=int, default=100_000)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
torch.manual_seed(args.seed)

lstm = LSTMModule(2, 32, in_key="observation", out_key="memory")
layers = [lstm, TensorDictModule(MLP(32, 2, num_cells=[32]), ["memory"], ["logits"])]
# The critic reads the LSTM's state as the collector stored it, so it needs no memory of its own.
critic = TensorDictSequential(
    TensorDictModule(nn.Flatten(-2), ["recurrent_state_h"], ["past"]),
    ValueOperator(MLP(2 + 32, 1, num_cells=[64, 64]), ["observation", "past"]),
)
if args.forget:  # every step counts as the start of an episode, with a blank memory
    keys = lstm.in_keys[1:]
    layers.insert(0, TensorDictModule(lambda h, c, start: (0 * h, 0 * c, start | True), keys, keys))
    critic = ValueOperator(MLP(2, 1, num_cells=[64, 64]))
actor = ProbabilisticActor(
    TensorDictSequential(*layers),
    in_keys=["logits"],
    distribution_class=torch.distributions.Categorical,
    return_log_prob=True,
)


def hide_velocities(env: gym.Env) -> gym.Env:
    """Leaves the cart's position and the pole's angle, of about the same size."""
    space = gym.spaces.Box(-np.inf, np.inf, (2,))
    return gym.wrappers.TransformObservation(env, lambda x: x[::2] * np.float32([1, 10]), space)


def make_env(count: int, seed: int) -> TransformedEnv:
    """InitTracker marks where episodes start, and the primer carries the memory between steps."""
    options = {"autoreset_mode": "Disabled"}
    carts = gym.make_vec("CartPole-v1", count, "sync", options, [hide_velocities])
    env = TransformedEnv(GymWrapper(carts, categorical_action_encoding=True), InitTracker())
    env.set_seed(seed)
    return env.append_transform(lstm.make_tensordict_primer())


advantage = GAE(gamma=0.99, lmbda=0.95, value_network=critic)
loss = NPGLoss(actor, critic, damping=0.01, normalize_advantage=True, entropy_bonus=False)
stepper = LineSearchStepper(loss, critic_steps=40)
env = make_env(40, args.seed)
for number, batch in enumerate(
    Collector(env, actor, frames_per_batch=4000, total_frames=args.frames)
):
    batch["next", "reward"] *= 0.02  # so that the critic's targets lie between 0 and 2
    with torch.no_grad():
        advantage(batch)
    # The last dimension is time, so never shuffle it. Each sequence starts from its stored memory.
    stepper(batch.reshape(-1, 25))
    print(f"{4000 * (number + 1)} frames: {int(batch['next', 'terminated'].sum())} falls")

with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
    fallen = make_env(20, 1000).rollout(500, actor, break_when_any_done=False)["next", "terminated"]
steps_up = (fallen.cumsum(1) - fallen.long() == 0).sum(1).float()
print(f"return over 20 episodes: {steps_up.mean():.0f}")
