"""Small actors, critics and batches, built as a user would build them."""

import math

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import distributions as D
from torch import nn
from torchrl.data import Bounded
from torchrl.modules import (
    MLP,
    IndependentNormal,
    ProbabilisticActor,
    TanhNormal,
    ValueOperator,
)

from torchrl_wpo import WPOLoss, modules


class Free(nn.Module):
    """A policy whose weights are the distribution's parameters, the same in every state."""

    def __init__(self, *values):
        super().__init__()
        self.values = nn.ParameterList(torch.as_tensor(v, dtype=torch.float64) for v in values)

    def forward(self, observation):
        return tuple(v.expand(*observation.shape[:-1], *v.shape) for v in self.values)


class Known(nn.Module):
    """A critic that is a given function of the action, or of the state and the action."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.offset = nn.Parameter(torch.zeros((), dtype=torch.float64))

    def forward(self, observation, action):
        inputs = (observation, action)[-self.function.__code__.co_argcount :]
        return self.function(*inputs).reshape(*observation.shape[:-1], 1) + self.offset


class Logistic(D.Distribution):
    """A user's own family, with no more than sample and log_prob."""

    arg_constraints = {}  # noqa: RUF012

    def __init__(self, centre, width):
        self.centre, self.width = centre, width
        super().__init__(centre.shape[:-1], centre.shape[-1:], validate_args=False)

    def sample(self, sample_shape=()):
        uniform = torch.rand(*sample_shape, *self.centre.shape, dtype=self.centre.dtype)
        return (self.centre + self.width * uniform.logit(1e-7)).detach()

    def log_prob(self, value):
        z = (value - self.centre) / self.width
        return (-z - 2 * nn.functional.softplus(-z) - self.width.log()).sum(-1)

    @property
    def deterministic_sample(self):
        return self.centre


def actor_of(network, names, kind, spec=None, **options):
    return ProbabilisticActor(
        TensorDictModule(network, ["observation"], list(names)),
        in_keys=list(names),
        spec=spec,
        distribution_class=kind,
        distribution_kwargs=options,
        return_log_prob=True,
    )


def free_actor(kind, options=None, **params):
    return actor_of(Free(*params.values()), params, kind, **(options or {}))


def known_critic(function):
    return [ValueOperator(Known(function), ["observation", "action"])]


def bandit_loss(actor, function, **options):
    options = {"entropy_bonus": False, "target_entropy": -1.0, "delay_qvalue": False, **options}
    return WPOLoss(actor, known_critic(function), num_qvalue_nets=1, **options)


def states(count=1):
    return TensorDict(observation=torch.zeros(count, 1, dtype=torch.float64), batch_size=[count])


def minus_gradient(value, module):
    """The step that a loss asks of a module's weights, as one vector."""
    parts = torch.autograd.grad(value, list(module.parameters()), materialize_grads=True)
    return -torch.cat([part.flatten() for part in parts])


def backward_step(value, module):
    """The step of a module's trainable weights, by the plain backward() that users' loops call."""
    module.zero_grad()
    value.backward(retain_graph=True)
    trainable = [weight for weight in module.parameters() if weight.requires_grad]
    grads = [torch.zeros_like(w) if w.grad is None else w.grad.to_dense() for w in trainable]
    return -torch.cat([grad.flatten() for grad in grads])


def assert_near(actual, expected, tolerance):
    assert expected.norm() > 0
    assert (actual - expected).norm() <= tolerance * expected.norm()


def seeded(call, *args):
    torch.manual_seed(1)
    return call(*args)


def wpo_step(actor, function, batch=None, **options):
    loss = bandit_loss(actor, function, **{"num_samples": 200_000, **options})
    return minus_gradient(loss.actor_loss(states() if batch is None else batch)[0], actor).numpy()


FAMILIES = [
    "tanh",
    "normal",
    "cholesky",
    "tanh_cholesky",
    "low_rank",
    "mixture",
    "tanh_mixture",
    "beta",
    "own",
]


def family_actor(family, observation_dim=3, action_dim=2, hidden=8):
    head, names, kind = {
        "tanh": (NormalParamExtractor(), ["loc", "scale"], TanhNormal),
        "normal": (NormalParamExtractor(), ["loc", "scale"], IndependentNormal),
        "cholesky": (
            modules.CholeskyHead(action_dim, limit="entries"),
            ["loc", "scale_tril"],
            D.MultivariateNormal,
        ),
        "tanh_cholesky": (
            modules.CholeskyHead(action_dim),
            ["loc", "scale_tril"],
            modules.TanhMultivariateNormal,
        ),
        "low_rank": (
            modules.LowRankHead(action_dim, min(action_dim, 2)),
            ["loc", "scale", "factor"],
            modules.TanhLowRankNormal,
        ),
        "mixture": (
            modules.MixtureHead(action_dim, num_components=2),
            ["logits", "loc", "scale"],
            modules.GaussianMixture,
        ),
        "tanh_mixture": (
            modules.MixtureHead(action_dim, num_components=2),
            ["logits", "loc", "scale"],
            modules.TanhGaussianMixture,
        ),
        "beta": (modules.BetaHead(action_dim), ["concentration1", "concentration0"], D.Beta),
        "own": (NormalParamExtractor(), ["centre", "width"], Logistic),
    }[family]
    body = MLP(observation_dim, getattr(head, "in_features", 2 * action_dim), num_cells=[hidden])
    return actor_of(nn.Sequential(body, head), names, kind, Bounded(-1, 1, (action_dim,)))


def mlp_critic(**options):
    return ValueOperator(MLP(5, 1, num_cells=[8], **options), ["observation", "action"])


def transitions(*shape, dtype=torch.float32):
    done = (torch.arange(math.prod(shape)) % 3 == 2).reshape(*shape, 1)
    return TensorDict(
        observation=torch.randn(*shape, 3, dtype=dtype),
        action=torch.rand(*shape, 2, dtype=dtype),
        next={
            "observation": torch.randn(*shape, 3, dtype=dtype),
            "reward": torch.randn(*shape, 1, dtype=dtype),
            "done": done,
            "terminated": done.clone(),
        },
        batch_size=shape,
    )


def total(out):
    return sum(value.sum() for key, value in out.items() if key.startswith("loss"))


def on_policy_batch(actor, *shape, observation_dim=3, dtype=torch.float32):
    batch = TensorDict(
        observation=torch.randn(*shape, observation_dim, dtype=dtype), batch_size=shape
    )
    with torch.no_grad():
        dist = actor.get_dist(batch.copy())
        batch["action"] = dist.sample()
        batch["action_log_prob"] = dist.log_prob(batch["action"])
    batch["advantage"] = torch.randn(*shape, 1, dtype=dtype)
    batch["value_target"] = torch.randn(*shape, 1, dtype=dtype)
    return batch


def weights(module):
    return torch.cat([p.detach().flatten() for p in module.parameters()])
