"""A zoo of actors, from what torch, tensordict and TorchRL offer. Adding one takes one line."""

from dataclasses import dataclass, field

import tensordict.nn as td_nn
import torch
import zoo_parts as parts
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import distributions as D
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torchrl import modules as rl
from torchrl.envs import ExplorationType, set_exploration_type
from zoo_parts import Call, checkpointed, hooked, joint, on_rows

from torchrl_wpo import modules as ours

FEATURES, WIDTH, AGENTS = 3, 4, 3
NAMES = ["loc", "scale"]


@dataclass
class Case:
    """An actor with two actions, and the layout of its batches.

    ``gaussian`` says that it is a diagonal Gaussian, so that SAC's gradient is WPO's.
    ``exact`` says that its Fisher matrix is not estimated from samples.
    """

    actor: nn.Module
    shape: tuple = (6,)
    group: tuple = ()
    gaussian: bool = True
    exact: bool = True
    extras: dict = field(default_factory=dict)

    def key(self, name):
        return (*self.group, name) if self.group else name

    @property
    def states(self):
        return (*self.shape, AGENTS) if self.group else self.shape

    def observations(self, dtype):
        batch = TensorDict(batch_size=self.shape)
        if self.group:
            batch[self.group] = TensorDict(batch_size=self.states)
        batch[self.key("observation")] = torch.randn(*self.states, FEATURES, dtype=dtype)
        if "is_init" in self.actor.in_keys:  # episodes also begin inside the sequences
            count = torch.Size(self.shape).numel()
            batch["is_init"] = (torch.arange(count) % 3 == 0).reshape(*self.shape, 1)
        for key, make in self.extras.items():
            value = make(*self.states)
            batch[key] = value.to(dtype) if value.is_floating_point() else value
        return batch

    @torch.no_grad()
    def rollout(self, dtype=torch.float64):
        """A fresh on-policy batch, which also serves as transitions."""
        batch, column = self.observations(dtype), (*self.states, 1)
        with rl.set_recurrent_mode(True), set_exploration_type(ExplorationType.DETERMINISTIC):
            dist = self.actor.get_dist(batch.copy())
        batch[self.key("action")] = action = dist.sample()
        batch[self.key("action_log_prob")] = dist.log_prob(action)
        batch["advantage"], batch["value_target"] = torch.randn(2, *column, dtype=dtype)
        batch["next"] = self.observations(dtype)
        batch["next", "reward"] = torch.randn(column, dtype=dtype)
        batch["next", "done"] = batch["next", "terminated"] = torch.rand(column) < 0.2
        return batch

    def critic(self, action=False, centralized=True):
        keys, size, out = [self.key("observation")], FEATURES, "state_value"
        if action:
            keys, size, out = [*keys, self.key("action")], FEATURES + 2, "state_action_value"
        if self.group:
            network = rl.MultiAgentMLP(
                size, 1, AGENTS, centralized=centralized, share_params=False, num_cells=[4]
            )
        else:
            network = rl.MLP(size, 1, num_cells=[4])
        return TensorDictModule(network, keys, [out])


def _actor(
    modules, in_keys, kind=rl.TanhNormal, cls=rl.ProbabilisticActor, action="action", **options
):
    return cls(
        TensorDictSequential(*modules),
        in_keys=in_keys,
        out_keys=[action],
        distribution_class=kind,
        distribution_kwargs=options,
        return_log_prob=True,
    )


def _gaussian_head(width=WIDTH, key="hidden"):
    return TensorDictModule(nn.Sequential(nn.Linear(width, 4), NormalParamExtractor()), key, NAMES)


def _stem(*layers):
    return TensorDictModule(
        nn.Sequential(nn.Linear(FEATURES, WIDTH), *layers), "observation", "hidden"
    )


def layer(*layers, width=WIDTH, **case):
    """Layers from ``WIDTH`` features to ``width``, between a linear stem and a Gaussian head."""
    return Case(_actor([_stem(*layers), _gaussian_head(width)], NAMES), **case)


def module(tensordict_module, width=WIDTH, **case):
    """A TensorDict module from ``"hidden"`` to ``"embed"``, between a stem and a Gaussian head."""
    return Case(_actor([_stem(), tensordict_module, _gaussian_head(width, "embed")], NAMES), **case)


def memory(kind, shape=(2, 4), width=WIDTH, **options):
    return module(
        kind(WIDTH, WIDTH, in_key="hidden", out_key="embed", **options), width, shape=shape
    )


def gaussian(kind, cls=rl.ProbabilisticActor, case=None, **options):
    """A distribution that takes ``loc`` and ``scale``."""
    return Case(_actor([_stem(), _gaussian_head()], NAMES, kind, cls, **options), **(case or {}))


def family(kind, names, head=None, size=4, exact=True, extras=None, **options):
    """A distribution over what ``head`` makes of ``size`` features, and over ``extras``."""
    head, extras = head or nn.Identity(), extras or {}
    network = nn.Sequential(nn.Linear(WIDTH, getattr(head, "in_features", size)), head)
    actor = _actor(
        [_stem(), TensorDictModule(network, "hidden", names)], [*names, *extras], kind, **options
    )
    return Case(actor, gaussian=False, exact=exact, extras=extras)


def team(network, kind=rl.TanhNormal, names=NAMES, **case):
    keys = [("agents", name) for name in names]
    body = nn.Sequential(network, NormalParamExtractor()) if len(names) > 1 else network
    actor = _actor(
        [TensorDictModule(body, [("agents", "observation")], keys)],
        keys,
        kind,
        action=("agents", "action"),
    )
    return Case(actor, **{"shape": (2,), "group": ("agents",), **case})


def team_mlp(shared, centralized=False, **options):
    return rl.MultiAgentMLP(
        FEATURES, 4, AGENTS, centralized=centralized, share_params=shared, num_cells=[3], **options
    )


def team_conv():
    network = rl.MultiAgentConvNet(
        AGENTS, False, False, in_features=1, num_cells=[2], kernel_sizes=1, strides=1
    )
    return nn.Sequential(Call(lambda f, x: f(x[..., None, None, :]), network), nn.Linear(6, 4))


def shared_trunk():
    head = rl.ProbabilisticActor(
        _gaussian_head(), NAMES, distribution_class=rl.TanhNormal, return_log_prob=True
    )
    value = rl.ValueOperator(nn.Linear(WIDTH, 1), ["hidden"])
    return Case(rl.ActorValueOperator(_stem(nn.Tanh()), head, value).get_policy_operator())


def scale_in_the_keywords():
    scale = nn.Parameter(torch.full((2,), 0.7))
    loc = TensorDictModule(nn.Linear(WIDTH, 2), "hidden", "loc")
    actor = _actor([_stem(), loc], ["loc"], rl.IndependentNormal, scale=scale)
    actor.scale = scale
    return Case(actor)


def bounds_from_the_batch():
    extras = {"low": lambda *n: -1 - torch.rand(*n, 2), "high": lambda *n: 1 + torch.rand(*n, 2)}
    return Case(_actor([_stem(), _gaussian_head()], [*NAMES, *extras]), extras=extras)


def mask(*states):
    return torch.rand(*states, 4).index_fill(-1, torch.tensor(0), 1) > 0.3


def attend(attention, x):
    return attention(*[x.reshape(-1, 2, 2)] * 3, need_weights=False)[0].reshape(x.shape)


def bag(table, x):
    return x + table((x.reshape(-1, WIDTH) > 0).long()).reshape(x.shape)


def warp(x):
    picture = torch.arange(9.0, dtype=x.dtype).reshape(1, 1, 3, 3).sin()
    moved = F.grid_sample(picture, x.tanh().reshape(1, 1, -1, 2), align_corners=True)
    return moved.reshape(*x.shape[:-1], 2)


def positive():
    return Call(lambda x: (2 + F.softplus(x)).chunk(2, -1))


def square():
    return nn.Linear(WIDTH, WIDTH)


# fmt: off
ZOO = {
    # torch.nn
    "perceptron": lambda: layer(nn.Tanh(), square(), nn.ELU()),
    "activations": lambda: layer(nn.PReLU(), nn.GELU(), nn.Mish(), nn.SiLU(), nn.Softsign()),
    "hard_activations": lambda: layer(nn.Hardswish(), nn.Hardsigmoid(), nn.ReLU(inplace=True)),
    "random_activation": lambda: layer(nn.RReLU()),
    "dropout": lambda: layer(nn.Dropout(0.5), nn.AlphaDropout(0.2)),
    "batch_norm": lambda: layer(nn.BatchNorm1d(WIDTH)),
    "layer_norms": lambda: layer(nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH), nn.GroupNorm(1, WIDTH)),
    "convolution": lambda: layer(on_rows(nn.Sequential(nn.Conv2d(1, 4, 2, padding=1), nn.MaxPool2d(2)), 1, 2, 2)),
    "bilinear": lambda: layer(Call(lambda f, x: f(x, x), nn.Bilinear(WIDTH, WIDTH, WIDTH))),
    "sparse_embedding": lambda: layer(Call(lambda f, x: x * f((x[..., 0] > 0).long()), nn.Embedding(2, WIDTH, sparse=True))),
    "embedding_bag": lambda: layer(Call(bag, nn.EmbeddingBag(2, WIDTH))),
    "attention": lambda: layer(Call(attend, nn.MultiheadAttention(2, 1, batch_first=True))),
    "transformer_layer": lambda: layer(on_rows(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1, 4)),
    "gru_over_features": lambda: layer(on_rows(Call(lambda f, x: f(x)[0], nn.GRU(2, 2, 2, batch_first=True, dropout=0.5)), 2, 2)),
    "lstm_cell": lambda: layer(Call(lambda f, x: f(x)[0], nn.LSTMCell(WIDTH, WIDTH))),
    "lazy": lambda: layer(nn.LazyLinear(WIDTH)),
    "weight_norm": lambda: layer(parametrizations.weight_norm(square())),
    "spectral_norm": lambda: layer(parametrizations.spectral_norm(square())),
    "spectral_norm_hook": lambda: layer(nn.utils.spectral_norm(square())),
    "orthogonal": lambda: layer(parametrizations.orthogonal(square())),
    "grid_sample": lambda: layer(Call(warp), width=2),
    "distances": lambda: layer(Call(lambda f, x: torch.cdist(x, f.weight), square())),
    # How weights are held and used
    "tied_weights": lambda: layer(parts.tied(WIDTH)),
    "layer_used_twice": lambda: layer(*[square(), nn.Tanh()] * 2),
    "aliased_weight": lambda: layer(parts.Aliased(WIDTH)),
    "own_modes": lambda: layer(parts.CustomNoisy(WIDTH), parts.CustomDropout(), parts.CustomNormalizer(WIDTH)),
    "frozen_layer": lambda: layer(square().requires_grad_(False)),
    "unused_layer": lambda: layer(Call(lambda f, x: x, square())),
    "detached_encoder": lambda: layer(Call(torch.detach), square()),
    "scale_in_the_keywords": scale_in_the_keywords,
    # Code that torch.func cannot follow
    "checkpoint": lambda: layer(checkpointed(nn.Sequential(square(), nn.Dropout(0.5), nn.Tanh()), False)),
    "reentrant_checkpoint": lambda: layer(checkpointed(nn.Sequential(square(), nn.Tanh()), True)),
    "numpy_hook": lambda: layer(hooked(square(), "register_forward_hook", lambda m, x, y: y.detach().numpy().sum() and None)),
    "backward_hook": lambda: layer(hooked(square(), "register_full_backward_hook", lambda m, x, y: None)),
    "kept_activation": lambda: layer(parts.Remembering(WIDTH, WIDTH)),
    "once_differentiable": lambda: layer(Call(parts.OnceCubed.apply)),
    "numpy_backward": lambda: layer(Call(lambda x: x + parts.NumpySine.apply(x))),
    "sparse_product": lambda: layer(Call(lambda x: (torch.eye(WIDTH, dtype=x.dtype).to_sparse_csr() @ x.T).T)),
    "scripted": lambda: layer(torch.jit.script(square())),
    "compiled_layer": lambda: layer(torch.compile(square(), backend="aot_eager")),
    # tensordict.nn
    "state_independent_scale": lambda: Case(_actor([TensorDictModule(nn.Sequential(nn.Linear(FEATURES, 2), td_nn.AddStateIndependentNormalScale(2)), "observation", NAMES)], NAMES)),
    "tensordict_params": lambda: layer(Call(lambda p, x: x * p["gain"], td_nn.TensorDictParams(TensorDict(gain=torch.rand(WIDTH))))),
    "ensemble": lambda: module(TensorDictModule(Call(lambda f, x: f(TensorDict(x=x, batch_size=x.shape[:1]))["y"].mean(0), td_nn.EnsembleModule(TensorDictModule(square(), "x", "y"), 2)), "hidden", "embed")),
    # torchrl.modules
    "mlp": lambda: layer(rl.MLP(WIDTH, WIDTH, num_cells=[3], norm_class=nn.LayerNorm, norm_kwargs={"normalized_shape": 3})),
    "conv_net": lambda: layer(on_rows(rl.ConvNet(1, num_cells=[4], kernel_sizes=2, strides=1), 1, 2, 2)),
    "noisy_linear": lambda: layer(rl.NoisyLinear(WIDTH, WIDTH, std_init=1.0, use_exploration_type=False)),
    "batch_renorm": lambda: layer(rl.BatchRenorm1d(WIDTH)),
    "simplicial_norm": lambda: layer(rl.SimplicialNormalization(2)),
    "consistent_dropout": lambda: module(rl.ConsistentDropoutModule(0.5, ["hidden", "keep"], ["embed", "keep"]), extras={"keep": lambda *n: 2.0 * (torch.rand(*n, WIDTH) < 0.5)}),
    "shared_trunk": shared_trunk,
    # Memory
    "lstm": lambda: memory(rl.LSTMModule),
    "gru": lambda: memory(rl.GRUModule),
    "lstm_in_python": lambda: memory(rl.LSTMModule, python_based=True),
    "gru_on_one_sequence": lambda: memory(rl.GRUModule, shape=(8,)),
    "deep_lstm_with_dropout": lambda: memory(rl.LSTMModule, num_layers=2, dropout=0.5),
    "lstm_that_recomputes": lambda: memory(rl.LSTMModule, recurrent_backend="scan", recurrent_recompute="full"),
    "causal_transformer": lambda: memory(rl.TransformerModule, (2, 6), num_heads=2, max_seq_len=8, dim_feedforward=4),
    # Several agents
    "shared_agents": lambda: team(team_mlp(True)),
    "separate_agents": lambda: team(team_mlp(False)),
    "centralised_agents": lambda: team(team_mlp(False, centralized=True)),
    "agents_without_td_params": lambda: team(team_mlp(False, use_td_params=False)),
    "agents_in_time": lambda: team(team_mlp(True), shape=(1, 2)),
    "convolutional_agents": lambda: team(team_conv()),
    "discrete_agents": lambda: team(team_mlp(False), D.Categorical, ["logits"], gaussian=False),
    "laplace_agents": lambda: team(team_mlp(True), joint(D.Laplace), gaussian=False, exact=False),
    "cauchy_agents": lambda: team(team_mlp(True), joint(D.Cauchy), gaussian=False, exact=False),
    # Continuous distributions
    "independent_normal": lambda: gaussian(rl.IndependentNormal),
    "bounded": lambda: gaussian(rl.TanhNormal, low=torch.tensor([0.0, -3]), high=torch.tensor([2.0, 1])),
    "bounds_from_the_batch": bounds_from_the_batch,
    "tanh_loc": lambda: gaussian(rl.TanhNormal, tanh_loc=True, upscale=0.5),
    "harmless_subclass": lambda: gaussian(parts.Renamed),
    "own_tanh_transform": lambda: gaussian(parts.CustomSquashed),
    "own_get_dist": lambda: gaussian(rl.TanhNormal, parts.CustomGetDist),
    "overriding_subclass": lambda: gaussian(parts.Wider, case={"gaussian": False, "exact": False}),
    "flipped_action": lambda: gaussian(parts.flipped),
    "no_broadcasting": lambda: gaussian(parts.FirstDimension, case={"gaussian": False, "exact": False}),
    "cholesky": lambda: family(ours.TanhMultivariateNormal, ["loc", "scale_tril"], ours.CholeskyHead(2)),
    "covariance": lambda: family(D.MultivariateNormal, ["loc", "covariance_matrix"], Call(lambda x: (x[..., :2], x[..., 2:, None] * x[..., None, 2:] + torch.eye(2)))),
    "beta": lambda: family(joint(D.Beta), ["concentration1", "concentration0"], positive()),
    "gamma": lambda: family(joint(D.Gamma), ["concentration", "rate"], positive(), exact=False),
    "dirichlet": lambda: family(D.Dirichlet, ["concentration"], Call(lambda x: 2 + F.softplus(x)), size=2, exact=False),
    # Discrete distributions
    "categorical": lambda: family(D.Categorical, ["logits"]),
    "probabilities": lambda: family(D.Categorical, ["probs"], nn.Softmax(-1)),
    "one_hot": lambda: family(rl.OneHotCategorical, ["logits"]),
    "masked": lambda: family(rl.MaskedCategorical, ["logits"], extras={"mask": mask}),
    "masked_one_hot": lambda: family(rl.MaskedOneHotCategorical, ["logits"], extras={"mask": mask}),
    "padded_indices": lambda: family(rl.MaskedCategorical, ["logits"], extras={"indices": lambda *n: torch.tensor([3, 1, -1]).repeat(*n, 1)}, padding_value=-1, use_cross_entropy=False),
    "ordinal": lambda: family(rl.Ordinal, ["scores"]),
    "multi_discrete": lambda: family(joint(D.Categorical), ["logits"], nn.Unflatten(-1, (2, 2))),
    "bernoulli": lambda: family(joint(D.Bernoulli), ["logits"]),
    "softened_categorical": lambda: family(parts.Softened, ["logits"]),
    "numbered_from_one": lambda: family(parts.FromOne, ["logits"], exact=False),
}
# fmt: on


def build(name, dtype=torch.float64):
    """The case, with its lazy layers made and its random layers in evaluation mode."""
    case = ZOO[name]()
    case.actor.to(dtype)
    set_random_layers(case.actor, training=False)
    case.rollout(dtype)
    return case


def set_random_layers(actor, *, training):
    """Dropout and normalisation. Stored noise is part of the policy, and stays on."""
    for part in actor.modules():
        if not isinstance(part, rl.NoisyLinear | rl.ConsistentDropout | parts.CustomNoisy):
            part.training = training
