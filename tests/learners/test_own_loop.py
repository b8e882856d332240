"""The learners, on an environment's own keys and with TorchRL's own collectors."""

import io
from functools import partial

import gymnasium as gym
import pytest
import torch
from action_envs import Signs, TorchSigns
from own_loops import FEW, OFF, QUICK, Target, error_of, train
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.collectors.utils import split_trajectories
from torchrl.data import Binary, Categorical, Composite, MultiStep, ReplayBuffer, Unbounded
from torchrl.envs import (
    ActionMask,
    ExplorationType,
    GymEnv,
    GymWrapper,
    MultiStepTransform,
    SerialEnv,
    StepCounter,
    VmasEnv,
    set_exploration_type,
)

from torchrl_wpo import NPGLoss, RunError, WPOLoss
from torchrl_wpo.learners import OffPolicyLearner, OnPolicyLearner

LAYOUTS = {
    "flat": {},
    "nested": {"group": ("arm", "hand")},
    "team": {"group": ("agents",), "agents": (3,)},
    "grid of copies": {"copies": (2, 5)},
}
KINDS = [partial(OffPolicyLearner, **FEW), partial(OnPolicyLearner, critic_steps=2, device="cpu")]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_off_policy_learner_learns(layout):
    env = Target(**LAYOUTS[layout])
    learner = OffPolicyLearner(env, total_frames=1000, **OFF)
    metrics = train(learner, env, 1000)
    assert metrics[0] == {}
    assert {"loss_actor", "loss_qvalue", "alpha", "lr"} < metrics[-1].keys()
    assert type(learner.loss) is WPOLoss
    assert error_of(learner.policy, env) < 0.15


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_on_policy_learner_learns(layout):
    env = Target(**LAYOUTS[layout])
    learner = OnPolicyLearner(
        env, total_frames=3000, critic_steps=3, loss={"max_kl": 0.05}, **QUICK
    )
    assert 0 < train(learner, env, 3000, each=200)[-1]["kl"] <= 0.05
    assert type(learner.loss) is NPGLoss
    assert error_of(learner.policy, env) < 0.15


@pytest.mark.parametrize("make", KINDS)
@pytest.mark.parametrize(
    "task",
    [
        partial(GymEnv, "CartPole-v1"),
        partial(GymEnv, "CartPole-v1", categorical_action_encoding=True),
        partial(GymEnv, "FrozenLake-v1", categorical_action_encoding=True),
        lambda: GymWrapper(gym.wrappers.ClipAction(gym.make("Pendulum-v1"))),
        lambda: SerialEnv(2, partial(GymEnv, "Pendulum-v1")).append_transform(StepCounter(7)),
    ],
)
def test_gymnasiums_tasks_get_actions_that_lie_in_their_specs(make, task):
    env = task()
    learner = make(env, total_frames=60)
    assert train(learner, env, 60, each=20)[-1]["lr"] > 0
    for kind in (ExplorationType.RANDOM, ExplorationType.DETERMINISTIC):
        with set_exploration_type(kind):
            assert env.action_spec.is_in(learner.policy(env.reset())["action"])


@pytest.mark.parametrize("kind", ["multi-binary", "hybrid", "torch"])
@pytest.mark.parametrize("make", KINDS)
def test_choices_and_mixed_actions(kind, make):
    env = TorchSigns() if kind == "torch" else GymWrapper(Signs(kind))
    learner = make(env, total_frames=60)
    assert train(learner, env, 60, each=20, init_random_frames=20 * learner.is_off_policy)[-1]


@pytest.mark.parametrize("shape", [(), (1,), (4,), (2, 3)])
def test_the_policy_takes_any_batch_and_follows_the_exploration_type(shape):
    env = Target((), ("agents",), (3,))
    policy, state = OffPolicyLearner(env, total_frames=1).policy, env.reset().expand(shape)

    def act(kind):
        with set_exploration_type(kind):
            return policy(state.clone())[env.acted]

    assert act(ExplorationType.RANDOM).shape == (*shape, 3, 1)
    assert not torch.equal(act(ExplorationType.RANDOM), act(ExplorationType.RANDOM))
    assert torch.equal(act(ExplorationType.DETERMINISTIC), act(None))


def rows_given_to(learner):
    rows = []
    learner.loss.register_forward_pre_hook(lambda _, given: rows.append(given[0].clone()))
    return rows


@pytest.mark.parametrize("random_frames", [0, 100, 200])
def test_the_critics_learn_of_the_action_that_was_taken(random_frames):
    """A collector's random frames leave the policy's own record stale."""
    env = Target()
    learner = OffPolicyLearner(env, total_frames=200, normalize_observations=False, **FEW)
    given = rows_given_to(learner)
    train(learner, env, 200, init_random_frames=random_frames)
    rows = torch.cat(given)
    miss = rows["action"] - (rows["observation"] - 5)
    torch.testing.assert_close(rows["next", "reward"], -miss.square(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("form", ["as it is", "flat", "no ids", "padded"])
def test_no_return_joins_two_copies_or_two_episodes(form):
    env = Target((3,), length=7)
    options = {"n_steps": 3, "gamma": 0.5, "warmup_frames": 99, "normalize_observations": False}
    learner = OffPolicyLearner(env, total_frames=30, **FEW | options)
    (batch,) = Collector(env, learner.policy, frames_per_batch=30, total_frames=30)
    reward, expected = batch["next", "reward"].squeeze(-1), {}
    for copy in range(3):
        for time in range(10):
            last = min(time + 2, 6 if time < 7 else 9)
            total = sum(0.5 ** (t - time) * reward[copy, t] for t in range(time, last + 1))
            expected[float(batch["cue"][copy, time])] = (
                float(total),
                last - time + 1,
                float(last == 6),
            )
    if form == "padded":
        batch = split_trajectories(batch, prefix="collector")
    elif form != "as it is":
        batch = batch.exclude("collector" if form == "no ids" else "none").reshape(-1)
    learner.learn(batch)
    assert learner.frames == len(learner.replay) == 30
    for row in learner.replay[:]:
        found = row["next", "reward"], row["steps_to_next_obs"], row["next", "terminated"]
        assert tuple(map(float, found)) == pytest.approx(
            expected[float(row["observation"])], abs=1e-5
        )


@pytest.mark.parametrize("make", KINDS)
@pytest.mark.parametrize(
    "kind", [MultiSyncCollector, partial(MultiSyncCollector, cat_results=0), MultiAsyncCollector]
)
def test_workers_act_with_what_has_been_learned(make, kind, quick_workers):
    learner = make(Target((2,)), total_frames=200)
    collector = kind(
        [partial(Target, (2,))] * 2, learner.policy, frames_per_batch=20, total_frames=200
    )
    try:
        for index, batch in enumerate(collector):
            learner.learn(batch)
            if index >= 2:  # far beyond anything that the first policy would do
                learner.policy.agent.network[0].output.bias.data[0] = 1e3
            collector.update_policy_weights_()
    finally:
        collector.shutdown()
    assert learner.frames == 200
    assert batch["push"].min() > 399


@pytest.mark.parametrize("make", KINDS)
def test_a_learner_goes_on_from_its_state_as_if_unbroken(make):
    env = Target()
    first, second = (make(env, total_frames=400, lr_schedule="linear") for _ in range(2))
    train(first, env, 200)
    torch.save(first.state_dict(), file := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    second.load_state_dict(first.state_dict())  # nor may the two then share a tensor
    results = []
    for learner in (first, second):
        torch.manual_seed(1)
        results.append((train(learner, env, 200), error_of(learner.policy, env)))
    assert results[0] == results[1]


def test_the_recipe_follows_the_task_and_then_the_keywords():
    few, many = (OffPolicyLearner(Target((n,)), total_frames=3e4).recipe for n in (4, 1024))
    assert (few.n_steps, few.batch_size, few.warmup_frames) == (1, 128, 3000)
    assert (many.n_steps, many.batch_size, many.updates_per_step) == (3, 2048, 2 / 1024)
    changed = OffPolicyLearner(Target((1024,)), total_frames=3e4, n_steps=5).recipe
    assert changed == many.model_copy(update={"n_steps": 5})


def test_two_teams_have_a_learner_each():
    pytest.importorskip("vmas")
    env = VmasEnv("simple_tag", num_envs=2, max_steps=5)
    with pytest.raises(RunError, match=r"group=.*'adversary', 'agent'"):
        OffPolicyLearner(env, total_frames=60)
    learners = [
        make(env, total_frames=60, group=x) for make, x in zip(KINDS, env.group_map, strict=True)
    ]
    both = TensorDictSequential(*(learner.policy for learner in learners))
    for batch in Collector(env, both, frames_per_batch=20, total_frames=60):
        metrics = [learner.learn(batch) for learner in learners]
    assert all(metrics)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"actor_hiden": [8]}, "algo.actor_hiden is not a config key"),
        ({"gamma": 2}, "algo.gamma=2"),
        ({"total_frames": None}, "total_frames"),
        ({"name": "trpo"}, "wpo, sac"),
        ({"policy": "mixtur"}, "mixture"),
        ({"network": "lstm"}, "use fit"),
        ({"loss": {"sample": 2}}, "algo.loss.sample"),
        ({"loss": torch.nn.MSELoss()}, "UpdateStepper"),
        ({"optimizer": torch.optim.SGD([torch.zeros(1)])}, "a class or a partial"),
        ({"loss": lambda *networks: None}, "a partial of one"),
        ({"replay": ReplayBuffer(transform=MultiStepTransform(3, 0.9))}, "n_steps"),
        ({"actor": TensorDictModule(torch.nn.Linear(1, 1), ["cue"], ["push"])}, "Probabilistic"),
        ({"replay": []}, "ReplayBuffer"),
        ({"group": "agents"}, "there are none"),
    ],
)
def test_a_wrong_keyword_is_named(keywords, words):
    with pytest.raises(RunError, match=words):
        OffPolicyLearner(Target(), **{"total_frames": 10} | keywords)


def test_a_wrong_batch_is_named_and_changes_nothing():
    env = Target()
    learner = OffPolicyLearner(env, total_frames=10, **FEW)
    batch = env.rollout(3, learner.policy, break_when_any_done=False)
    faults = {
        "replay=": None,
        "'cue'": batch.exclude("cue"),
        "n_steps": MultiStep(0.9, 2)(batch.clone()),
        "The reward is not finite": batch.clone().set(("next", "reward"), batch["cue"] / 0),
    }
    for words, fault in faults.items():
        with pytest.raises(RunError, match=words):
            learner.learn(fault)
    assert learner.frames == len(learner.replay) == 0
    with pytest.raises(RunError, match="GymWrapper"):
        OffPolicyLearner(gym.make("Pendulum-v1"), total_frames=10)


def test_an_on_policy_learner_refuses_actions_that_it_did_not_draw():
    learner = OnPolicyLearner(env := Target(), total_frames=10, **QUICK)
    random = Collector(Target(), learner.policy, frames_per_batch=20, init_random_frames=20)
    for batch in (env.rollout(1, learner.policy), next(iter(random))):
        with pytest.raises(RunError, match="actions that its policy drew"):
            learner.learn(batch)


class Masked(Target):
    def __init__(self):
        super().__init__(copies=())
        self.full_action_spec = Composite(action=Categorical(4))
        self.observation_spec = Composite(cue=Unbounded((1,)), legal=Binary(4, dtype=torch.bool))

    def _observe(self):
        return super()._observe().set("legal", torch.tensor([False, False, True, False]))

    def _step(self, state):
        return self._observe().update({"reward": torch.ones(1), "done": torch.zeros(1).bool()})


def test_a_mask_under_any_key_is_obeyed_inside_a_batch_of_copies():
    env = SerialEnv(2, lambda: Masked().append_transform(ActionMask(mask_key="legal")))
    learner = OffPolicyLearner(env, total_frames=10, **FEW)
    assert (next(iter(Collector(env, learner.policy, frames_per_batch=20)))["action"] == 2).all()


def test_a_preset_follows_the_copies_and_yields_to_a_keyword():
    def recipe(copies, **keywords):
        return OffPolicyLearner(Target((copies,)), total_frames=10**5, **keywords).recipe

    fast, usual = recipe(16, preset="fast", lr=0.1), recipe(4)
    assert (fast.updates_per_step, fast.critic_hidden, fast.lr) == (1 / 4, [128, 128], 0.1)
    assert recipe(1024, preset="fast").updates_per_step == recipe(1024).updates_per_step
    assert recipe(4, preset="sample_efficient").updates_per_step == 4 * usual.updates_per_step
    assert recipe(64, preset="many_envs").frames_per_batch == 8 * 64
    with pytest.raises(RunError, match="recipe for algo=wpo"):
        OnPolicyLearner(Target(), total_frames=10, preset="sample_efficient")


def test_the_fast_preset_adapts_to_the_task_as_the_default_does():
    env = Target()
    assert OffPolicyLearner(env, total_frames=10, preset="fast").recipe.critic_bins == 48
    env.action_spec_unbatched = Categorical(1000)
    assert OffPolicyLearner(env, total_frames=10, preset="fast").recipe.critic_bins == 1


def test_weight_decay_shrinks_the_critics_matrices_alone():
    weights = []
    for decay in (0, 20):
        torch.manual_seed(0)
        options = FEW | {"weight_decay": decay, "updates_per_step": 0.1}
        train(learner := OffPolicyLearner(env := Target(), total_frames=30, **options), env, 30, 10)
        weights.append(list(learner.loss.qvalue_network_params.parameters()))
    for plain, decayed in zip(*weights, strict=True):
        torch.testing.assert_close(decayed, plain * (0.9 if plain.ndim > 2 else 1))


def test_an_on_policy_learner_learns_of_the_draw_and_not_of_the_clipped_action():
    learner = OnPolicyLearner(env := Target(), total_frames=10, name="ppo", **QUICK)
    given = rows_given_to(learner)
    train(learner, env, 100)
    assert torch.cat(given)["action"].abs().max() > 1
