"""A loss, networks, an optimiser and a buffer of the user's own, in a learner and in a run."""

from functools import partial

import pytest
import torch
from commands import TINY, TINY_ON_POLICY, TINY_TRPO, call, refusal, resume, run, run_evaluate
from folders import actor_weights, chosen, config, metric, saved
from own_loops import FEW, OFF, QUICK, Anchored, Target, error_of, own_actor, own_critic, train
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import (
    LazyTensorStorage,
    ListStorage,
    RandomSampler,
    ReplayBuffer,
    TensorDictReplayBuffer,
)
from torchrl.envs import GymEnv, RewardScaling
from torchrl.modules import MultiAgentMLP, ValueOperator
from torchrl.objectives import (
    A2CLoss,
    ClipPPOLoss,
    DiscreteSACLoss,
    KLPENPPOLoss,
    ReinforceLoss,
    SACLoss,
)

from torchrl_wpo import NPGLoss, RunError, WPOLoss, fit, load
from torchrl_wpo import train as train_command
from torchrl_wpo.learners import OffPolicyLearner, OnPolicyLearner

TEAM = {"group": ("agents",), "agents": (3,)}


@pytest.mark.parametrize(
    ("parts", "layout"),
    [
        ("loss", {}),
        ("actor", {}),
        ("critic", TEAM),
        ("actor critic", TEAM),
        ("actor critic loss", {}),
        ("optimizer replay", TEAM),
    ],
)
def test_an_off_policy_learner_learns_with_the_users_parts(parts, layout):
    env = Target(**layout)
    offered = {
        "loss": SACLoss,
        "actor": own_actor(env),
        "critic": own_critic(env),
        "optimizer": partial(torch.optim.RAdam, lr=0.02),
        "replay": TensorDictReplayBuffer(storage=LazyTensorStorage(500)),
    }
    learner = OffPolicyLearner(
        env, total_frames=1200, **OFF | {x: offered[x] for x in parts.split()}
    )
    train(learner, env, 1200)
    assert error_of(offered["actor"] if "actor" in parts else learner.policy, env) < 0.15


@pytest.mark.parametrize("parts", ["actor", "critic", "actor critic", "loss", "actor critic loss"])
def test_an_on_policy_learner_learns_with_the_users_parts(parts):
    env = Target(**TEAM)
    actor = own_actor(env, return_log_prob="critic" in parts)
    offered = {"actor": actor, "critic": own_critic(env, of_actions=False), "loss": ClipPPOLoss}
    own = {"epochs": 3} if "loss" in parts else {"critic_steps": 3, "loss": {"max_kl": 0.05}}
    learner = OnPolicyLearner(
        env, total_frames=1, **QUICK | own | {x: offered[x] for x in parts.split()}
    )
    train(learner, env, 3000, each=200)
    assert error_of(actor if "actor" in parts else learner.policy, env) < 0.2


def test_torchrls_discrete_loss_and_plain_modules():
    env = GymEnv("CartPole-v1")
    for parts in ({"loss": DiscreteSACLoss}, {"actor": nn.Linear, "critic": nn.Linear(6, 1)}):
        learner = OffPolicyLearner(env, total_frames=60, **FEW | parts)
        before = [weight.clone() for weight in learner.loss.parameters()]
        train(learner, env, 60, each=20)
        assert not any(map(torch.equal, before, learner.loss.parameters()))


def test_a_partials_keywords_take_the_place_of_the_recipes():
    loss = partial(WPOLoss, num_qvalue_nets=3, alpha_init=0.5, fixed_alpha=True, ensemble="mean")
    learner = OffPolicyLearner(env := Target(), total_frames=100, loss=loss, **FEW)
    assert train(learner, env, 100)[-1]["alpha"] == pytest.approx(0.5)
    assert (learner.loss.num_qvalue_nets, learner.loss.ensemble) == (3, "mean")


def test_a_subclass_that_changes_nothing_changes_nothing():
    results = []
    for loss in (None, type("Same", (WPOLoss,), {})):
        torch.manual_seed(0)
        options = FEW | {"loss": loss, "actor_interval": 3}
        results.append(
            train(OffPolicyLearner(env := Target(), total_frames=100, **options), env, 100)
        )
    assert results[0] == results[1]


def test_a_term_on_the_critics_counts_in_every_update_and_the_actor_still_waits():
    class Shrunk(WPOLoss):
        def forward(self, batch):
            bias = self.qvalue_network_params["module", "output", "bias"]
            return super().forward(batch).set("loss_bias", 1e9 * (bias - 5).square().sum())

    options = FEW | {"loss": Shrunk, "actor_interval": 4, "warmup_frames": 0, "lr": 0.01}
    learner = OffPolicyLearner(env := Target(), total_frames=100, **options)
    bias = learner.loss.qvalue_network_params["module", "output", "bias"]
    before = bias.clone()
    train(learner, env, 100)
    assert (bias - before).mean().item() == pytest.approx(20 * 0.01, rel=0.1)
    assert {int(x["step"]) for x in learner.update.optimizer.state.values()} == {5, 20}


def test_a_loss_gets_the_keys_that_it_lists():
    class Curious(WPOLoss):
        def _set_in_keys(self):
            super()._set_in_keys()
            self.in_keys = [*self._in_keys, ("next", "cue")]

        def forward(self, batch):
            return super().forward(batch).set("cue", batch["next", "cue"].mean())

    learner = OffPolicyLearner(env := Target(), total_frames=100, loss=Curious, **FEW)
    assert train(learner, env, 100)[-1]["cue"] == pytest.approx(5, abs=0.2)


class Prioritised(RandomSampler):
    """TorchRL's own needs an extension that some builds of torch lack. Odd rows weigh nothing."""

    def __init__(self):
        super().__init__()
        self.updates = []

    def sample(self, storage, batch_size):
        self.index, _ = super().sample(storage, batch_size)
        return self.index, {"priority_weight": (self.index % 2 == 0).float()}

    def update_priority(self, index, priority, storage=None):
        assert torch.equal(index, self.index)
        self.updates.append(priority)


@pytest.mark.parametrize("kind", [ReplayBuffer, TensorDictReplayBuffer])
@pytest.mark.parametrize("compiles", [False, True])
def test_a_prioritised_buffer_weighs_its_rows_and_gets_their_errors(kind, compiles, compiled):
    replay = kind(storage=LazyTensorStorage(100), sampler=Prioritised(), batch_size=16)
    options = FEW | {"actor_interval": 2, "update": {"compile": compiles}, "replay": replay}
    learner, weights = OffPolicyLearner(env := Target(), total_frames=100, **options), []
    if not compiles:
        learner.loss.register_forward_pre_hook(lambda _, x: weights.append(x[0]["priority_weight"]))
    train(learner, env, 100)
    updates = torch.stack(replay.sampler.updates)
    assert updates.shape == (16, 16)
    assert len(updates.unique()) > 100
    assert compiles or set(torch.cat(weights).tolist()) == {0, 1}
    assert len(compiled) == 2 * compiles


@pytest.mark.parametrize(
    "make",
    [
        lambda: ReplayBuffer(storage=ListStorage(150)),
        lambda: TensorDictReplayBuffer(storage=LazyTensorStorage(150, ndim=2), dim_extend=1),
        lambda: ReplayBuffer(
            storage=LazyTensorStorage(150), transform=RewardScaling(0, 2, [("next", "reward")])
        ),
    ],
)
def test_a_buffer_holds_the_environments_own_keys_and_is_saved(make):
    env = Target(length=5)
    first, second = (
        OffPolicyLearner(env, total_frames=200, replay=make(), n_steps=2, **FEW) for _ in "ab"
    )
    assert train(first, env, 200)[-1]
    assert first.replay.sample(50)["push"].min() >= 200
    second.load_state_dict(first.state_dict())
    for key in ("push", ("next", "reward")):
        assert torch.equal(*(x.replay[:][key].flatten().sort().values for x in (first, second)))
    assert train(second, env, 100)[-1]


def test_rows_that_were_in_the_buffer_before_are_learned_from():
    env, replay = Target(), ReplayBuffer(storage=LazyTensorStorage(2000))
    for batch in Collector(env, None, frames_per_batch=1000, total_frames=1000):
        replay.extend(batch.reshape(-1))
    with pytest.raises(RunError, match="n_steps=1"):
        OffPolicyLearner(env, total_frames=10, replay=replay, n_steps=3)
    options = OFF | {"warmup_frames": 0, "updates_per_step": 20, "averaging_steps": 0}
    learner = OffPolicyLearner(env, total_frames=20, replay=replay, **options)
    train(learner, env, 20, each=20)
    assert error_of(learner.policy, env) < 0.15


ANCHORED = "+algo.loss._target_=own_loops.Anchored"
BUFFER = [
    "algo.replay._target_=torchrl.data.TensorDictReplayBuffer",
    "algo.replay.storage={_target_:torchrl.data.LazyTensorStorage,max_size:250}",
]


def test_a_sweep_varies_the_keywords_of_a_loss_whose_outputs_are_logged_and_trained(tmp_path):
    place = [f"hydra.sweep.dir={tmp_path}", "hydra.sweep.subdir=${algo.loss.weight}"]
    call(
        train_command, "-m", *TINY, ANCHORED, "algo.loss.weight=0,2", "update.compile=auto", *place
    )
    for weight, moves in ((0, False), (2, True)):
        folder = tmp_path / str(weight)
        assert metric(folder, "train/weight")[-1][1] == weight
        assert metric(folder, "train/rows/count")[-1][1] == 16
        assert (saved(folder)["learner"]["loss"]["anchor"] < 1) == moves
        assert metric(folder, "train/loss_anchor")[-1][1] <= weight


@pytest.mark.parametrize(
    "parts",
    [
        [
            ANCHORED,
            "algo.optimizer._target_=torch.optim.SGD",
            "algo.optimizer.momentum=0.9",
            *BUFFER,
        ],
        ["+algo.loss._target_=torchrl.objectives.SACLoss", "algo.optimizer=torch.optim.AdamW"],
    ],
)
def test_a_run_with_parts_from_its_config_resumes_and_loads_with_no_trust(parts, tmp_path):
    run(tmp_path, *TINY, *parts)
    before = actor_weights(tmp_path)
    assert resume(tmp_path, *TINY, *parts, "total_frames=400")["frames"] == 400
    assert not torch.equal(actor_weights(tmp_path), before)
    group = saved(tmp_path)["learner"]["update"]["optimizer"]["param_groups"][0]
    assert group.get("momentum") == 0.9 or group["weight_decay"] == 0.01
    assert load(tmp_path).predict([1.0, 0.0, 0.0]).shape == (1,)
    run_evaluate(tmp_path)
    assert "cannot change" in refusal(resume, tmp_path, "algo.loss._target_=torchrl_wpo.WPOLoss")


def test_parts_from_python_are_pickled_and_only_an_actor_needs_trust(tmp_path):
    parts = {
        "loss": partial(Anchored, weight=3.0),
        "optimizer": partial(torch.optim.RMSprop, lr=1e-4),
        "replay": ReplayBuffer(storage=LazyTensorStorage(1000)),
        "actor": nn.Linear(3, 2),
    }
    result = fit(*TINY, "update.compile=auto", folder=tmp_path, **parts)
    assert len(parts["replay"]) == 300
    assert config(tmp_path)["algo"]["loss"]["_target_"] == "python"
    assert not any(chosen(tmp_path)["update"].values())
    with pytest.raises(RunError, match=r"actor\.pkl.*trust"):
        load(tmp_path)
    seen = [1.0, 0.0, 0.0]
    assert load(tmp_path, actor=nn.Linear(3, 2)).predict(seen) == result.policy.predict(seen)
    resume(tmp_path, "total_frames=400")
    assert (metric(tmp_path, "train/weight")[-1], metric(tmp_path, "train/lr")[-1]) == (
        (400, 3),
        (400, 1e-4),
    )
    (tmp_path / "loss.pkl").unlink()
    assert "pass loss= again" in refusal(resume, tmp_path)


def pulled(kind):
    class Pulled(kind):
        def forward(self, batch):
            scale = self.actor_network.get_dist(batch.copy()).stddev.mean()
            return super().forward(batch).set("loss_scale", 1e3 * scale.log())

    return Pulled


@pytest.mark.parametrize(
    ("base", "kind"), [(TINY_TRPO, NPGLoss), ([*TINY_ON_POLICY, "algo=ppo"], ClipPPOLoss)]
)
def test_an_on_policy_run_trains_a_further_term_on_the_actor(base, kind, tmp_path):
    fit(*base, "algo.lr=0.2", loss=pulled(kind), folder=tmp_path)
    resume(tmp_path, "total_frames=400")
    terms = [value for _, value in metric(tmp_path, "train/loss_scale")]
    assert (torch.tensor(terms).diff() < -50).all()


def test_a_natural_step_needs_a_natural_loss(tmp_path):
    with pytest.raises(RunError, match="algo=ppo"):
        fit(*TINY_TRPO, loss=ClipPPOLoss, folder=tmp_path)


@pytest.mark.parametrize(
    ("callbacks", "frames", "value"),
    [
        (["callbacks=[own_loops.noting]"], 300, 1),
        (
            [
                "callbacks=[{_target_:own_loops.noting,value:2},{_target_:own_loops.Stopper,frames:200}]"
            ],
            200,
            2,
        ),
        (["callbacks.probe._target_=own_loops.noting", "callbacks.probe.value=3"], 300, 3),
    ],
)
def test_callbacks_come_from_the_config_and_stay_on_resume(callbacks, frames, value, tmp_path):
    assert run(tmp_path, *TINY, *callbacks)["frames"] == frames
    more = resume(tmp_path, "total_frames=400")["frames"]
    assert metric(tmp_path, "probe/value")[-1] == (more, value)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("callbacks=[own_loops.Stopper]", "callbacks.0 cannot be made"),
        ("callbacks=[{_target_:own_loops.noting,valu:2}]", "callbacks.0"),
        ("+algo.loss._target_=own_loops.Nothing", "own_loops.Nothing"),
        (f"{ANCHORED} algo.loss.wait=2", "Anchored takes no such keyword"),
        (
            "+algo.loss._target_=torchrl.objectives.SACLoss algo.loss.ensemble=min",
            "SACLoss takes no",
        ),
        ("algo.optimizer={_target_:torch.optim.SGD,lr:0.1} algo.lr=0.2", "no effect"),
        ("algo.optimizer={_target_:torch.optim.SGD,speed:1}", "speed"),
        ("algo.center_values=false", "not a config key"),
    ],
)
def test_a_wrong_part_is_named_before_anything_is_written(overrides, words, tmp_path):
    assert words in refusal(run, tmp_path / "run", *TINY, *overrides.split())
    assert not list(tmp_path.iterdir())


class OwnTemperature(SACLoss):
    def __init__(self, actor, critic):
        super().__init__(actor, critic, alpha_init=0.2, target_entropy=-1.0)


@pytest.mark.parametrize("loss", [OwnTemperature, partial(SACLoss, min_alpha=1e-4)])
def test_alpha_stays_sane_in_a_loss_that_sets_or_limits_it(loss):
    learner = OffPolicyLearner(env := Target(), total_frames=60, **FEW | {"loss": loss})
    learner.loss._alpha  # noqa: B018, as a call of the loss would, it applies the limit
    train(learner, env, 60, each=20)
    assert 1e-4 < learner.loss.log_alpha.exp() < 0.3


@pytest.mark.parametrize("shares", [True, False])
def test_the_twins_of_a_multi_agent_critic_differ(shares):
    env = Target(**TEAM)
    network = MultiAgentMLP(2, 1, 3, centralized=True, share_params=shares, num_cells=[8])
    critic = ValueOperator(network, [env.seen, env.acted], [("agents", "worth")])
    learner = OffPolicyLearner(env, total_frames=60, **FEW | {"critic": critic})
    train(learner, env, 60, each=20)
    assert not any(
        torch.equal(*x)
        for x in learner.loss.qvalue_network_params.parameters()
        if x.ndim > 3 - shares
    )


@pytest.mark.parametrize("make", [OffPolicyLearner, OnPolicyLearner])
def test_a_critic_that_also_writes_its_features_learns_the_return_in_its_own_unit(make):
    env = Target().append_transform(RewardScaling(loc=20.0, scale=0.0))
    keys = ["cue", "push"] if make.is_off_policy else ["cue"]
    features = TensorDictModule(lambda *inputs: inputs[0] / 5, keys, ["hidden"])
    critic = TensorDictSequential(
        features, TensorDictModule(nn.Linear(1, 1), ["hidden"], ["worth"])
    )
    options = (OFF if make.is_off_policy else QUICK) | {"critic": critic, "lr": 0.2}
    learner = make(env, total_frames=800, **options)
    train(learner, env, 800)
    weights = learner.loss.qvalue_network_params[0] if make.is_off_policy else TensorDict()
    critic = learner.loss.qvalue_network if make.is_off_policy else critic
    batch = env.rand_action(env.reset()).set("learner_action", torch.zeros(10, 1))
    with weights.to_module(critic):
        assert critic(batch)["worth"].mean().item() == pytest.approx(20, rel=0.1)


@pytest.mark.parametrize("loss", [A2CLoss, KLPENPPOLoss, ReinforceLoss])
def test_torchrls_other_on_policy_losses_move_the_actor(loss):
    learner = OnPolicyLearner(env := Target(), total_frames=1, **QUICK | {"loss": loss})
    before = [weight.clone() for weight in learner.agent.network.parameters()]
    train(learner, env, 200)
    assert not any(map(torch.equal, before, learner.agent.network.parameters()))


def test_a_reward_is_checked_where_both_networks_are_the_users():
    env = Target()
    parts = {"actor": own_actor(env), "critic": own_critic(env)}
    learner = OffPolicyLearner(env, total_frames=60, **FEW | parts)
    batch = env.rollout(1, learner.policy).detach()
    with pytest.raises(RunError, match="The reward is not finite"):
        learner.learn(batch.set(("next", "reward"), batch["cue"] / 0))
    assert not len(learner.replay)
