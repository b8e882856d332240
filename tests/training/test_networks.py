"""Images, memory, chosen observations, wrappers and the user's own networks."""

import ctypes.util
import functools
import os
import threading

import cue
import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml
from commands import TINY, TINY_ON_POLICY, TINY_TRPO, refusal, run, run_evaluate, start
from folders import metric, replay, saved
from torch import nn

from torchrl_wpo import RunError, fit, load

SMALL = ["network.channels=[8,8]", "network.image_features=16"]
MEMORY = ["network.memory_size=16", "network.sequence_length=4"]
BLIND = -0.22


@pytest.mark.parametrize(
    ("overrides", "form"),
    [
        ([*cue.WPO, "network.random_shift=1"], {"layout": "chw"}),
        (cue.TRPO, {"layout": "hw"}),
        ([*cue.TRPO, "total_frames=4800"], {"beside": True}),
    ],
)
def test_a_cue_in_an_image_is_learned(overrides, form, tmp_path):
    make = functools.partial(cue.Square, 16, **form)
    assert fit(make, *overrides, *SMALL, folder=tmp_path).eval_return > BLIND / 3


@pytest.mark.parametrize(
    "overrides",
    [
        [*cue.WPO, "network=lstm", *MEMORY, "total_frames=1500"],
        [*cue.TRPO, "network=gru", *MEMORY, "total_frames=6000"],
        [*cue.TRPO, "env.frame_stack=3", "total_frames=6000"],
    ],
)
def test_a_cue_that_must_be_remembered_is_learned(overrides, tmp_path):
    assert fit(lambda: cue.Delayed(2), *overrides, folder=tmp_path).eval_return > BLIND / 3


class Privileged(cue.Cue):
    """The actor may see the cue. The critic may also see the luck that is added to the reward."""

    def __init__(self):
        super().__init__()
        self.observation_space = gym.spaces.Dict(cue=cue.box(), luck=cue.box())
        self.show = self.both

    def both(self, c):
        self.luck = self.np_random.uniform(-1, 1)
        return {"cue": np.float32([c]), "luck": np.float32([self.luck])}


@pytest.mark.parametrize("overrides", [cue.WPO, cue.TRPO])
def test_a_critic_reads_what_the_deployed_actor_never_sees(overrides, tmp_path):
    keys = ["env.observations=cue", "env.critic_observations=[cue,luck]"]
    done = fit(Privileged, *overrides, *keys, folder=tmp_path)
    assert done.eval_return > BLIND / 3
    assert load(tmp_path).in_keys == ["cue"]
    assert load(tmp_path).predict({"cue": [0.5]}) == pytest.approx(0.5, abs=0.25)
    variance = saved(tmp_path)["agent"]["privileged.normalizer.variance"]
    assert variance.tolist() == pytest.approx([0.64 / 3, 1 / 3], rel=0.15)


ALGORITHMS = [
    [*TINY, "algo.updates_per_step=0.02"],
    [*TINY, "algo=sac", "algo.updates_per_step=0.02", "algo.critic_normalization=layer"],
    TINY_TRPO,
    [*TINY_TRPO, "algo=npg"],
    ["algo=ppo", *TINY_ON_POLICY, "algo.epochs=2"],
]


@pytest.mark.parametrize("overrides", ALGORITHMS)
@pytest.mark.parametrize("critic", ["null", "sign", "camera"])
def test_every_algorithm_trains_and_resumes_every_part(overrides, critic, tmp_path):
    parts = ["network=lstm", *SMALL, *MEMORY, "env.frame_stack=2"]
    parts += ["env.num_envs=10", "eval.interval=1e6"]
    make = lambda: cue.Square(16, beside=True)  # noqa: E731
    seen = []
    fit(
        make,
        *overrides,
        *parts,
        f"env.critic_observations={critic}",
        total_frames=200,
        folder=tmp_path,
    )
    before = load(tmp_path)
    after = fit(make, resume=tmp_path, total_frames=400, callbacks=seen.append).policy
    assert [report.frames for report in seen] == [300, 400]
    for (name, old), new in zip(before.named_parameters(), after.parameters(), strict=True):
        assert new.isfinite().all()
        assert not torch.equal(old, new) or "weight_hh" in name, name  # an episode has one step


class Encoder(nn.Sequential):
    def __init__(self, in_features, width=6):
        super().__init__(nn.Linear(in_features, width), nn.Dropout(0.1), nn.Tanh())


class Critic(nn.Module):
    def __init__(self, observation_size, action_size):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(observation_size + action_size, 32), nn.ReLU(), nn.Linear(32, 1)
        )

    def forward(self, observation, action):
        return self.layers(torch.cat([observation, action], -1)).squeeze(-1)


def lazy(outputs):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(32), nn.ReLU(), nn.Linear(32, outputs))


@pytest.mark.parametrize(
    ("overrides", "parts"),
    [
        (cue.WPO, {"encoder": Encoder, "critic": Critic}),
        (cue.WPO, {"critic": lambda size, out_features: lazy(out_features)}),
        (cue.TRPO, {"encoder": lazy(4), "critic": lazy(1)}),
    ],
)
def test_own_networks_learn_and_load_only_with_trust(overrides, parts, tmp_path):
    done = fit(cue.Cue, *overrides, **parts, folder=tmp_path)
    assert done.eval_return > BLIND / 3
    wanted = done.policy.predict([0.3])
    assert load(tmp_path, trust="encoder" in parts).predict([0.3]) == wanted
    if "encoder" in parts:
        with pytest.raises(RunError, match=r"network\.encoder=encoder\.pkl.*trust=True"):
            load(tmp_path)
        assert load(tmp_path, encoder=parts["encoder"]).predict([0.3]) == wanted
    assert fit(resume=tmp_path, total_frames=done.frames + 1).frames > done.frames


def test_an_encoder_that_cannot_be_pickled_is_passed_again(tmp_path):
    lock = threading.Lock()
    make = lambda size: lock and Encoder(size)  # noqa: E731
    fit(*TINY_TRPO, encoder=make, folder=tmp_path)
    with pytest.raises(RunError, match="pass encoder= again"):
        load(tmp_path, trust=True)
    assert load(tmp_path, encoder=make).predict(np.ones(3)).shape == (1,)


def test_own_networks_from_the_command_line(tmp_path):
    targets = [f"network.encoder._target_={__name__}.Encoder", "network.encoder.width=3"]
    run(tmp_path, *TINY, "network=custom", *targets, f"network.critic={__name__}.Critic")
    (encoder,) = (x for x in load(tmp_path, trust=True).modules() if isinstance(x, Encoder))
    assert encoder[0].out_features == 3
    assert "trust=true" in refusal(run_evaluate, tmp_path)
    assert fit(*TINY, "network=custom", *targets, resume=tmp_path, total_frames=400).frames == 400


@pytest.mark.parametrize(
    "planted",
    [
        {"network": {"encoder": {"_target_": "planted.Encoder"}}},
        {"network": {"critic": {"_target_": "planted.Critic"}}},
        {"env": {"wrappers": ["planted.Wrapper"]}},
        {
            "env": {
                "wrappers": [
                    {"_target_": "gymnasium.wrappers.TimeLimit", "x": {"_target_": "planted.f"}}
                ]
            }
        },
    ],
)
def test_a_strangers_run_executes_nothing(planted, trained, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit('it ran')")
    monkeypatch.syspath_prepend(tmp_path)
    values = yaml.safe_load((trained / "config.yaml").read_text())
    for section, changes in planted.items():
        values[section] |= changes
    (trained / "config.yaml").write_text(yaml.safe_dump(values))
    if "critic" in planted.get("network", ()):  # nothing but training builds a critic
        load(trained).evaluate()
        run_evaluate(trained)
    else:
        with pytest.raises(RunError, match="trust=True"):
            load(trained).evaluate()
        assert "trust=true" in refusal(run_evaluate, trained)
    fit(*TINY, total_frames=100, init_from=trained, folder=tmp_path / "new")


@pytest.mark.parametrize(
    ("overrides", "parts", "message"),
    [
        ([], {"encoder": nn.Linear(7, 2)}, r"network\.encoder is given .* \[3, 3\], and fails"),
        ([], {"encoder": nn.LSTM(3, 2)}, "must return one tensor"),
        ([], {"encoder": lambda size: None}, "must make a torch.nn.Module"),
        ([], {"encoder": lambda size, depth: None}, "'depth'"),
        ([], {"critic": lazy(2)}, "gives 2 numbers for each row"),
        (["network=mlp"], {"encoder": Encoder}, "network=mlp takes no encoder"),
        (["network=custom"], {}, "needs network.encoder"),
        (["network=cnn"], {}, "needs an image"),
        (["network.random_shift=2"], {}, "the networks read none"),
        (["env.critic_observations=[x]"], {}, "env.critic_observations names 'x'"),
        (["env.wrappers=[gymnasium.wrappers.TimeLimit]"], {}, "max_episode_steps"),
        (["env.pixels=true"], {}, "AddRenderObservation"),
    ],
)
def test_what_cannot_be_built_is_refused_by_name(overrides, parts, message, tmp_path):
    with pytest.raises(RunError, match=message):
        fit(*TINY, *overrides, **parts, folder=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_wrappers_and_transforms_apply_in_order_and_need_no_trust(tmp_path):
    wrappers = [
        {"_target_": "gymnasium.wrappers.ClipReward", "min_reward": 1, "max_reward": 1},
        {"_target_": "torchrl.envs.RewardScaling", "loc": 0, "scale": 3},
        {"_target_": "torchrl.envs.StepCounter", "max_steps": 4},
    ]
    done = fit(*TINY, **{"env.wrappers": wrappers}, folder=tmp_path)
    assert metric(tmp_path, "train/episode_length")[-1][1] == 4
    assert done.metrics["eval/episode_length"] == 4
    assert done.eval_return == load(tmp_path).evaluate().mean() < 0  # the task's own
    assert replay(tmp_path)["next", "reward"].unique().tolist() == [3]


def render_with_no_display():
    os.environ["MUJOCO_GL"] = "osmesa"  # it is read once, on import


def test_a_dm_control_task_is_rendered_to_pixels(tmp_path):
    pytest.importorskip("dm_control")
    if not ctypes.util.find_library("OSMesa"):
        pytest.skip("Rendering with no display needs OSMesa.")
    overrides = [*TINY, *SMALL, "env.pixels=24", "env.frame_stack=2", "env.action_repeat=8"]
    overrides += ["env.critic_observations=[position,velocity]", "algo.updates_per_step=0.1"]
    overrides += ["env.name=dm_control/cartpole-swingup", "env.num_envs=1", "eval.max_steps=2"]
    overrides += ["algo.frames_per_batch=20", "eval.interval=1e6"]
    process = start(*overrides, f"hydra.run.dir={tmp_path}", prepare=render_with_no_display)
    process.join()
    assert process.exitcode == 0
    policy = load(tmp_path)
    assert policy.in_keys == ["pixels"]
    assert saved(tmp_path)["agent"]["image_normalizers.0.variance"].min() > 1e-3
    assert policy.predict(np.zeros((5, 24, 24, 3), np.uint8)).shape == (5, 1)


def test_shifting_every_feature_alike_does_not_change_a_jointly_normalised_critics_loss(tmp_path):
    """So the encoder's gradient must not push that way, or its features collapse."""
    gradients = []

    def keep(module, inputs, features):
        if isinstance(module, Encoder) and features.requires_grad:
            features.register_hook(gradients.append)

    one_update = ["total_frames=200", "algo.updates_per_step=0.01", "update.bfloat16=false"]
    with nn.modules.module.register_module_forward_hook(keep):
        fit(*TINY, *one_update, "algo.critic_normalization=batch", encoder=Encoder, folder=tmp_path)
    of_states, of_next_states = (gradient.sum(0) for gradient in gradients)
    assert (of_states + of_next_states).norm() < 1e-3 * of_states.norm()
