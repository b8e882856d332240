"""Each form in which TorchRL's tests and configs use its losses, against those losses."""

import copy
import dataclasses
from functools import partial

import pytest
import torch
from hydra.utils import instantiate
from manual import ROOT
from omegaconf import OmegaConf
from pipelines import (
    actor_of,
    assert_near,
    backward_step,
    family_actor,
    mlp_critic,
    on_policy_batch,
    seeded,
    total,
    transitions,
)
from tensordict import TensorDict
from tensordict.nn import (
    CompositeDistribution,
    NormalParamExtractor,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
)
from torch import distributions as D
from torch import nn
from torchrl.data import Bounded, Composite, OneHot, Unbounded
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import OneHotCategorical, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import (
    ClipPPOLoss,
    CrossQLoss,
    DiscreteSACLoss,
    SACLoss,
    SoftUpdate,
    ValueEstimators,
)
from zoo_parts import Call, joint

from torchrl_wpo import NPGLoss, WPOLoss
from torchrl_wpo.modules import BatchNormCritic
from torchrl_wpo.trainers import LineSearchStepper

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater", "ignore:.*reduction=")
ARM, LEG = ("action", "arm"), ("action", "leg")
UNSIZED = {"max_kl": None, "damping": 1e7}


def assert_same_outputs(found, expected, **tolerance):
    found = found.select(*expected.keys())
    torch.testing.assert_close(found.to_dict(), expected.to_dict(), **tolerance)


def assert_swaps_for_sac(actor, critic, batch, prepare=lambda loss: None, **options):
    """Every output agrees. So does every gradient, once the entropy's noise is out of the way."""
    theirs, ours = (kind(actor, critic, **options) for kind in (SACLoss, WPOLoss))
    for loss in (theirs, ours):
        prepare(loss)
    ours.load_state_dict(theirs.state_dict())
    assert ours.out_keys == theirs.out_keys or options.get("reduction") == "none"
    assert_same_outputs(*(seeded(loss, batch.clone()) for loss in (ours, theirs)))
    for loss in (theirs, ours):
        loss.log_alpha.data.fill_(-30)
    steps = [backward_step(total(seeded(loss, batch.clone())), loss) for loss in (ours, theirs)]
    assert_near(*steps, 1e-4)


class Split(NormalParamExtractor):
    """Each part's loc, and then each part's scale."""

    def __init__(self, parts):
        super().__init__()
        self.parts = parts

    def forward(self, output):
        return tuple(x for whole in super().forward(output) for x in whole.chunk(self.parts, -1))


class GroupValue(nn.Linear):
    def forward(self, state, action):
        return super().forward(torch.cat([state, *map(action.get, sorted(action.keys()))], -1))


def composite(params, names):
    return CompositeDistribution(params, dict.fromkeys(names, TanhNormal))


def grouped_actor(form, names, trunk=None):
    """Its parts lie under the one key ``"action"``."""
    written = [("params", name, parameter) for parameter in ("loc", "scale") for name in names]
    split = Split(len(names))
    head = nn.Sequential(nn.Linear(3, 4), split)
    body = TensorDictModule(head, ["hidden" if trunk else "observation"], written)
    keywords = {"distribution_map": dict.fromkeys(names, TanhNormal)}
    options = {
        "partial": {"distribution_class": partial(CompositeDistribution, **keywords)},
        "keywords": {"distribution_class": CompositeDistribution, "distribution_kwargs": keywords},
        "function": {"distribution_class": partial(composite, names=names)},
    }[form]
    body = TensorDictSequential(trunk, body) if trunk else body
    return ProbabilisticActor(body, ["params"], ["action"], spec=group_spec(names), **options)


def group_spec(names):
    return Composite(action={name: Bounded(-1, 1, (2 // len(names),)) for name in names})


def group_critic(key="observation"):
    return ValueOperator(GroupValue(5, 1), [key, "action"])


def grouped_batch(names, *shape):
    batch = transitions(*shape)
    parts = batch.pop("action").chunk(len(names), -1)
    return batch.set("action", dict(zip(names, parts, strict=True)))


@pytest.mark.parametrize("form", ["partial", "keywords", "function"])
@pytest.mark.parametrize("names", [["arm"], ["arm", "leg"]])
@pytest.mark.parametrize("shape", [(8,), (2, 4)])
def test_a_composite_action_under_one_group(form, names, shape):
    actor, critic, batch = (
        grouped_actor(form, names),
        group_critic(),
        grouped_batch(names, *shape),
    )
    assert_swaps_for_sac(actor, critic, batch, action_spec=group_spec(names))


@pytest.mark.parametrize("form", ["partial", "keywords"])
@pytest.mark.parametrize("names", [["arm"], ["arm", "leg"]])
def test_such_a_group_needs_no_spec(form, names):
    loss = WPOLoss(grouped_actor(form, names), group_critic())
    assert total(loss(grouped_batch(names, 8))).isfinite()
    assert loss.target_entropy == -2


@pytest.mark.parametrize("form", ["partial", "keywords"])
@pytest.mark.parametrize("names", [["arm"], ["arm", "leg"]])
@pytest.mark.parametrize("separate_losses", [False, True])
def test_such_a_group_with_a_shared_trunk_and_a_plain_spec(form, names, separate_losses):
    trunk = TensorDictModule(nn.Linear(3, 3), ["observation"], ["hidden"])
    critic = TensorDictSequential(trunk, group_critic("hidden"))
    options = {"separate_losses": separate_losses, "action_spec": Unbounded((2,))}
    assert_swaps_for_sac(
        grouped_actor(form, names, trunk), critic, grouped_batch(names, 8), **options
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"delay_actor": True, "delay_value": False, "delay_qvalue": False},
        {"num_qvalue_nets": 4, "loss_function": "l2"},
        {"reduction": "none"},
        {"reduction": "sum", "separate_losses": True},
        {"deactivate_vmap": True, "gamma": None, "priority_key": None},
    ],
)
@pytest.mark.parametrize("has_value_network", [False, True])
def test_both_versions_of_sac(options, has_value_network):
    value = ValueOperator(nn.Linear(3, 1)) if has_value_network else None
    actor, batch = family_actor("tanh"), transitions(8).set("priority_weight", torch.rand(8))
    theirs, ours = (kind(actor, mlp_critic(), value, **options) for kind in (SACLoss, WPOLoss))
    ours.load_state_dict(theirs.state_dict())
    assert set(ours.in_keys) == set(theirs.in_keys)
    for method in [
        "actor_loss",
        *(["value_loss", "qvalue_v1_loss"] if value else ["qvalue_v2_loss"]),
    ]:
        values = (seeded(getattr(loss, method), batch.clone())[0] for loss in (ours, theirs))
        torch.testing.assert_close(*values)
    found, expected = (seeded(loss, batch.clone()) for loss in (ours, theirs))
    assert set(found.keys()) - {"energy_rate"} == set(expected.keys())
    torch.testing.assert_close(found["loss_qvalue"], expected["loss_qvalue"])
    steps = [
        backward_step(x["loss_qvalue"].sum(), y) for x, y in ((found, ours), (expected, theirs))
    ]
    assert_near(*steps, 1e-5)


def test_a_value_network_that_writes_under_its_own_key():
    value = ValueOperator(nn.Linear(3, 1), out_keys=["worth"])
    actor, batch = family_actor("tanh"), transitions(8)
    theirs, ours = (kind(actor, mlp_critic(), value) for kind in (SACLoss, WPOLoss))
    ours.load_state_dict(theirs.state_dict())
    for loss in (theirs, ours):
        loss.set_keys(value="worth")
    found, expected = (seeded(loss, batch.clone()) for loss in (ours, theirs))
    torch.testing.assert_close(found["loss_qvalue"], expected["loss_qvalue"])
    assert found["loss_value"] > 0


def test_a_value_network_serves_a_policy_that_sac_cannot_train():
    value = ValueOperator(nn.Linear(3, 1))
    loss = WPOLoss(family_actor("mixture"), mlp_critic(), value, fisher="parameters")
    before = copy.deepcopy(value)
    LineSearchStepper(loss, target_updater=SoftUpdate(loss, tau=0.1))(transitions(8))
    assert not torch.equal(value.module.weight, before.module.weight)


@pytest.mark.parametrize("estimator", ["TD0", "TD1", "TDLambda"])
@pytest.mark.parametrize("names", [None, ["arm"]])
def test_sacs_value_estimators_on_masked_sequences(estimator, names):
    if names:
        given = grouped_actor("partial", names), group_critic(), grouped_batch(names, 2, 4)
    else:
        given = family_actor("tanh"), mlp_critic(), transitions(2, 4)
    given[2].set(("collector", "mask"), torch.ones(2, 4, dtype=torch.bool)).names = [None, "time"]

    def prepare(loss):
        loss.make_value_estimator(ValueEstimators[estimator])

    assert_swaps_for_sac(*given, prepare, target_entropy=-2.0)


def test_the_state_dict_of_cross_q_loads():
    critic = ValueOperator(BatchNormCritic(5, hidden=[8]), ["observation", "action"])
    theirs, ours = (kind(family_actor("tanh"), critic) for kind in (CrossQLoss, WPOLoss))
    ours.load_state_dict(theirs.state_dict())
    batch = transitions(16)
    losses = (seeded(loss.qvalue_loss, batch.clone())[0] for loss in (ours, theirs))
    torch.testing.assert_close(*losses)


def discrete(kind, **options):
    torch.manual_seed(0)
    actor = actor_of(nn.Linear(3, 4), ["logits"], OneHotCategorical, OneHot(4))
    critic = ValueOperator(nn.Linear(3, 4), ["observation"], ["action_value"])
    options = {"num_actions": 4, "action_space": "one-hot", "target_entropy_weight": 0.5} | options
    return kind(actor, critic, **options)


def discrete_batch(*shape):
    return transitions(*shape).set("action", OneHot(4).rand(shape).long())


@pytest.mark.parametrize(
    "options",
    [
        {"target_entropy": 0.0, "delay_qvalue": False},
        {"reduction": "none"},
        {"reduction": "sum", "skip_done_states": True},
        {"deactivate_vmap": True, "priority_key": None, "action_space": OneHot(4)},
        {"min_alpha": 2.0, "max_alpha": 3.0, "separate_losses": True},
    ],
)
@pytest.mark.parametrize("estimator", ["TD0", "TD1", "TDLambda"])
def test_the_options_of_discrete_sac(options, estimator):
    theirs, ours = (discrete(kind, **options) for kind in (DiscreteSACLoss, WPOLoss))
    for loss in (theirs, ours):
        loss.make_value_estimator(ValueEstimators[estimator])
    batch = discrete_batch(2, 4)
    assert_same_outputs(ours(batch.clone()), theirs(batch.clone()))


def sac(kind, **options):
    torch.manual_seed(0)
    return kind(family_actor("tanh"), mlp_critic(), **options)


def ppo(kind, **options):
    torch.manual_seed(0)
    return kind(family_actor("normal"), ValueOperator(nn.Linear(3, 1)), **options)


PAIRS = {
    "sac": (sac, SACLoss, WPOLoss, transitions),
    "discrete": (discrete, DiscreteSACLoss, WPOLoss, discrete_batch),
    "ppo": (
        ppo,
        ClipPPOLoss,
        NPGLoss,
        lambda n: transitions(n).set("action_log_prob", -torch.ones(n)),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_call_with_keywords_returns_the_same_tuple(name):
    make, *kinds, make_batch = PAIRS[name]
    theirs, ours = map(make, kinds)
    keywords = make_batch(8).flatten_keys("_").to_dict()
    for loss in (theirs, ours):
        loss.set_keys(reward="pay")
    keywords["next_pay"] = keywords.pop("next_reward")
    torch.testing.assert_close(*(seeded(partial(loss, **keywords)) for loss in (ours, theirs)))
    for loss in (theirs, ours):
        loss.select_out_keys(*loss.out_keys[:2])
    torch.testing.assert_close(*(seeded(partial(loss, **keywords)) for loss in (ours, theirs)))


@pytest.mark.parametrize("name", PAIRS)
def test_any_key_can_be_set_on_a_copy_and_the_weights_can_be_drawn_again(name):
    make, stock, kind, _ = PAIRS[name]
    loss = make(kind)
    for field in dataclasses.fields(stock.default_keys):
        twin = copy.deepcopy(loss)
        twin.set_keys(**{field.name: "other"})
        assert getattr(twin.tensor_keys, field.name) == "other"
    before = copy.deepcopy(loss.actor_network_params.to_dict())
    loss.reset_parameters_recursive()
    assert (loss.actor_network_params != TensorDict(before)).all()


def parted_actor(kinds, keys):
    """Two parts, each with one action, which are stored under ``keys``."""
    written = [("params", name, parameter) for parameter in ("loc", "scale") for name in "ab"]
    split = Split(2)
    kind = partial(
        CompositeDistribution,
        distribution_map=dict(zip("ab", kinds, strict=True)),
        name_map=dict(zip("ab", keys, strict=True)),
    )
    body = TensorDictModule(nn.Sequential(nn.Linear(3, 4), split), ["observation"], written)
    return ProbabilisticActor(body, ["params"], keys, distribution_class=kind, return_log_prob=True)


@torch.no_grad()
@set_exploration_type(ExplorationType.RANDOM)
def rollout(actor, *shape):
    return actor(transitions(*shape).exclude("action"))


@pytest.mark.parametrize("keys", [["a", "b"], [ARM, LEG]])
@pytest.mark.parametrize("suffix", ["", "_entropy", "_log_prob"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_an_entropy_coefficient_for_each_part(keys, suffix, reduction):
    def coefficients(suffix):
        named = [
            key + suffix if isinstance(key, str) else (key[0], key[1] + suffix) for key in keys
        ]
        return dict(zip(named, (0.01, 0.5), strict=True))

    actor, critic = parted_actor([joint(D.Normal)] * 2, keys), ValueOperator(nn.Linear(3, 1))
    theirs = ClipPPOLoss(actor, critic, entropy_coeff=coefficients("_entropy"), reduction=reduction)
    ours = NPGLoss(
        actor, critic, entropy_coeff=coefficients(suffix), reduction=reduction, **UNSIZED
    )
    batch = rollout(actor, 2, 4)
    found, expected = ours(batch), theirs(batch)
    assert_same_outputs(found, expected.exclude("ESS", "explained_variance"))
    steps = [
        backward_step((out["loss_objective"] + out["loss_entropy"]).mean(), actor)
        for out in (found, expected)
    ]
    assert_near(1e7 * steps[0], steps[1], 1e-4)
    ours.entropy_coeff = {"nothing": 0.1}
    with pytest.raises(KeyError, match="entropy_coeff has no entry"):
        ours(batch)


@pytest.mark.parametrize("estimator", ["TD0", "TD1", "TDLambda", "GAE", "VTrace"])
@pytest.mark.parametrize("options", [{}, {"functional": False}, {"entropy_coeff": -0.1}])
def test_ppos_value_estimators_run_inside_the_loss(estimator, options):
    theirs, ours = ppo(ClipPPOLoss, **options), ppo(NPGLoss, **options)
    batch = rollout(ours.actor_network, 2, 4).refine_names(None, "time")
    for loss in (theirs, ours):
        loss.make_value_estimator(ValueEstimators[estimator])
    assert_same_outputs(ours(batch), theirs(batch).exclude("ESS", "explained_variance"))


@pytest.mark.parametrize("clip_value", [True, False, 0.5, torch.tensor(0.5)])
def test_ppos_clipping_of_the_value(clip_value):
    theirs, ours = (ppo(kind, clip_value=clip_value) for kind in (ClipPPOLoss, NPGLoss))
    batch = on_policy_batch(ours.actor_network, 8).set("state_value", torch.randn(8, 1))
    assert ours.out_keys == theirs.out_keys
    assert_same_outputs(ours(batch), theirs(batch).apply(torch.squeeze))


@pytest.mark.parametrize("kind", ["npg", "wpo"])
def test_with_no_reduction_the_users_own_weights_shape_the_step(kind):
    if kind == "npg":
        make, key = partial(ppo, NPGLoss), "loss_objective"
    else:
        make, key = partial(sac, WPOLoss, fisher="parameters"), "loss_actor"
    reduced, unreduced = make().double(), make(reduction="none").double()
    batch = transitions(8, dtype=torch.float64)
    batch.update(on_policy_batch(reduced.actor_network, 8, dtype=torch.float64))
    shares = torch.tensor([0.0, 0, 1, 1, 2, 3, 4, 5], dtype=torch.float64) / 16
    values = seeded(unreduced, batch.clone())[key]
    expected = seeded(reduced, batch.set("priority_weight", shares))[key]
    torch.testing.assert_close(values @ shares, expected)
    step = backward_step(values @ shares, unreduced.actor_network)
    assert_near(step, backward_step(expected, reduced.actor_network), 1e-5)
    with pytest.raises(ValueError, match="negative weight"):
        (-values).sum().backward()
    with pytest.raises(ValueError, match="reduction"):
        LineSearchStepper(unreduced)(batch)


def test_weights_that_were_put_into_the_loss_from_outside():
    loss = ppo(NPGLoss)
    batch, params = (
        on_policy_batch(loss.actor_network, 8),
        TensorDict.from_module(loss, as_module=True),
    )
    expected = backward_step(total(loss(batch)), loss)
    with params.to_module(loss):
        out = loss(batch)
    assert_near(backward_step(total(out), loss), expected, 1e-6)


def test_a_policy_and_a_critic_with_no_weights_and_agents_in_their_parts():
    def params(tensordict):
        given = {
            "share": {"concentration": torch.ones(3, 4, 5, 2)},
            "pick": {"logits": torch.ones(3, 4, 7)},
        }
        return tensordict.set(
            "params", TensorDict(agents=TensorDict(given, [3, 4]), batch_size=[3])
        )

    keys = [("agents", "share"), ("agents", "pick")]
    kinds = dict(zip(keys, (joint(D.Dirichlet), D.Categorical), strict=True))
    kind = partial(CompositeDistribution, distribution_map=kinds)
    head = ProbabilisticTensorDictModule(
        ["params"], keys, distribution_class=kind, return_log_prob=True
    )
    actor = ProbabilisticTensorDictSequential(params, head)
    critic = TensorDictModule(lambda x: x[..., :1], [("agents", "seen")], ["state_value"])
    with set_exploration_type(ExplorationType.RANDOM):
        batch = actor(
            TensorDict(
                agents=TensorDict(seen=torch.randn(3, 4, 2), batch_size=[3, 4]), batch_size=[3]
            )
        )
    batch["advantage"], batch["value_target"] = torch.randn(2, 3, 4, 1)
    found, expected = (kind(actor, critic)(batch) for kind in (NPGLoss, ClipPPOLoss))
    assert_same_outputs(found, expected.exclude("ESS", "explained_variance"))


def test_a_critic_with_several_values():
    heads = [("state_value", name) for name in ("task", "safety")]
    network = nn.Sequential(nn.Linear(3, 2), Call(lambda x: x.chunk(2, -1)))
    actor, critic = family_actor("normal"), TensorDictModule(network, ["observation"], heads)
    batch = on_policy_batch(actor, 8)
    batch["value_target"] = {"task": torch.randn(8, 1), "safety": torch.randn(8, 1)}
    expected = ClipPPOLoss(actor, critic).loss_critic(batch.copy())[0]
    found = NPGLoss(actor, critic)(batch)["loss_critic"]
    torch.testing.assert_close(found.to_dict(), expected.apply(torch.mean, batch_size=[]).to_dict())


def from_config(name, stock, networks, **changes):
    """Our loss, from its YAML file with every key of one of TorchRL's configs merged in."""
    configs = pytest.importorskip("torchrl.trainers.algorithms.configs.objectives")
    keys = dataclasses.asdict(getattr(configs, stock)())
    del keys["_target_"]
    ours = OmegaConf.load(ROOT / f"conf/torchrl/loss/{name}.yaml")
    return instantiate(OmegaConf.merge(ours, keys, changes), **networks)


@pytest.mark.parametrize("loss_type", ["clip", "kl", "ppo"])
def test_every_key_of_torchrls_config_of_ppo(loss_type):
    expected = ppo(NPGLoss, clip_epsilon=(0.1, 0.3))
    networks = {"actor_network": expected.actor_network, "critic_network": expected.critic_network}
    loss = from_config(
        "npg", "PPOLossConfig", networks, loss_type=loss_type, clip_epsilon=[0.1, 0.3], gamma=0.9
    )
    batch = on_policy_batch(loss.actor_network, 8)
    assert_same_outputs(loss(batch), expected(batch))
    assert loss.value_estimator.gamma == pytest.approx(0.9)


@pytest.mark.parametrize("name", ["sac", "discrete"])
def test_every_key_of_torchrls_config_of_sac(name):
    make, stock, _, make_batch = PAIRS[name]
    theirs, batch = make(stock), make_batch(8)
    networks = {"actor_network": theirs.actor_network, "qvalue_network": theirs.qvalue_network}
    changes = {"discrete": True, "action_space": "one-hot", "num_actions": 4}
    loss = from_config("wpo", "SACLossConfig", networks, **changes if name == "discrete" else {})
    loss.load_state_dict(theirs.state_dict())
    assert_same_outputs(*(seeded(x, batch.clone()) for x in (loss, theirs)))
