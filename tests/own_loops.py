"""TorchRL tasks and networks as a user has them, and the three lines that train on them."""

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator

from torchrl_wpo import WPOLoss

QUICK = {
    "actor_hidden": [32],
    "critic_hidden": [32, 32],
    "lr": 5e-3,
    "device": "cpu",
    "update": {"bfloat16": False},
}
OFF = QUICK | {"warmup_frames": 200, "batch_size": 64, "updates_per_step": 0.5}
OFF |= {"actor_interval": 1, "averaging_steps": 50}
FEW = OFF | {"warmup_frames": 20, "batch_size": 8, "updates_per_step": 0.2}


class Target(EnvBase):
    """It shows x from U(−0.6, 0.6), far from 0, and pays −((a − 300)/100 − x)² for a in [200, 400].

    With ``agents``, each of a team has its own x. Its keys lie below ``group``.
    """

    def __init__(self, copies=(10,), group=(), agents=(), length=1, device=None):
        super().__init__(batch_size=copies, device=device)
        self.group, self.rows, self.length, self.time = group, (*copies, *agents), length, 0
        self.seen, self.acted, self.paid = ((*group, x) for x in ("cue", "push", "reward"))

        def nested(name, spec):
            specs = Composite({name: spec}, shape=self.rows)
            return Composite({group: specs}, shape=copies) if group else specs

        self.observation_spec = nested("cue", Unbounded((*self.rows, 1)))
        self.full_action_spec = nested("push", Bounded(200.0, 400.0, (*self.rows, 1)))
        self.full_reward_spec = nested("reward", Unbounded((*self.rows, 1)))
        self.done_spec = Categorical(2, (*copies, 1), dtype=torch.bool)

    def _set_seed(self, seed):
        pass

    def _reset(self, state):
        self.time = 0
        return self._observe()

    def _observe(self):
        shown = self.observation_spec.zero()
        return shown.set(self.seen, 1.2 * torch.rand(*self.rows, 1, device=self.device) + 4.4)

    def _step(self, state):
        self.time += 1
        reward = -((state[self.acted] - 300) / 100 - (state[self.seen] - 5)).square()
        done = torch.full((*self.batch_size, 1), self.time == self.length, device=self.device)
        return self._observe().set(self.paid, reward).update({"done": done, "terminated": done})


def error_of(policy, env):
    """The root mean square of the miss. A blind policy has 0.35."""
    with set_exploration_type(ExplorationType.DETERMINISTIC), torch.no_grad():
        steps = env.rollout(10, policy, break_when_any_done=False)
    return float((-steps["next", env.paid].mean()).sqrt())


def train(learner, env, frames, each=100, **options):
    """The metrics of each batch."""
    collector = Collector(
        env, learner.policy, frames_per_batch=each, total_frames=frames, **options
    )
    return [learner.learn(batch) for batch in collector]


class Centred(nn.Module):
    """A user's network must itself bring its inputs near 0."""

    def __init__(self, outputs):
        super().__init__()
        self.layers = MLP(out_features=outputs, num_cells=[32, 32], activation_class=nn.ReLU)

    def forward(self, cue, *push):
        return self.layers(cue - 5, *((x - 300) / 100 for x in push))


def own_actor(env, **options):
    names = {"loc": (*env.group, "loc"), "scale": (*env.group, "scale")}
    network = nn.Sequential(Centred(2), NormalParamExtractor())
    return ProbabilisticActor(
        TensorDictModule(network, [env.seen], list(names.values())),
        in_keys=names,
        out_keys=[env.acted],
        distribution_class=TanhNormal,
        distribution_kwargs={"low": 200.0, "high": 400.0},
        **options,
    )


def own_critic(env, *, of_actions=True):
    keys = [env.seen, env.acted] if of_actions else [env.seen]
    return ValueOperator(Centred(1), keys, [(*env.group, "worth")])


class Anchored(WPOLoss):
    """A researcher's subclass, with a term and a weight of its own."""

    def __init__(self, *networks, weight=1.0, **keywords):
        super().__init__(*networks, **keywords)
        self.weight, self.anchor = weight, nn.Parameter(torch.ones(()))

    def forward(self, batch):
        extras = {"loss_anchor": self.weight * self.anchor.square(), "weight": float(self.weight)}
        return super().forward(batch).update(TensorDict(extras | {"rows": {"count": len(batch)}}))


class Stopper:
    def __init__(self, frames):
        self.frames = frames

    def __call__(self, report):
        return report.frames >= self.frames


def noting(report, value=1.0):
    report.metrics["probe/value"] = value
