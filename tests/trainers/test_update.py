"""The update stepper: eager and compiled."""

import pytest
import torch
from commands import TINY, build
from pipelines import transitions, weights
from steppers import stepper, trained

from torchrl_wpo.trainers.steppers.watcher import Watcher


def test_the_trainers_compiled_update_is_its_eager_one(tmp_path):
    """With batch normalisation and projection. A second loss must get its own graph."""
    batches = [transitions(16).set("action", torch.rand(16, 1)) for _ in range(4)]
    for options in ([], ["algo.gamma=0.1", "algo.tau=0.01", "algo.loss.loss_function=l2"]):
        states = []
        for switch in ("false", "true"):
            overrides = [
                f"update.compile={switch}",
                "update.bfloat16=false",
                "algo.loss.control_variate=true",
            ]
            learner = build(tmp_path, *TINY, *overrides, *options).learner
            for scale, part in ((2, batches[:2]), (5, batches[2:])):  # it changes after compiling
                learner.reward_scaler.scale.fill_(scale)
                trained(learner.update, part, critics=not options)
            states.append(
                {k: v for k, v in learner.loss.state_dict().items() if torch.is_tensor(v)}
            )
        torch.testing.assert_close(*states, atol=1e-5, rtol=1e-4)


def test_a_compiled_update_follows_later_changes_to_its_loss(monkeypatch):
    compiled = []

    def compile_lightly(function, options, **keywords):
        compiled.append(function)
        return compile(function, backend="eager", options=options, **keywords)

    compile = torch.compile
    monkeypatch.setattr(torch, "compile", compile_lightly)
    update, batch = stepper("tanh", "cpu", compile=True), transitions(8)
    assert [update(batch)["alpha"] > 0.9 for _ in range(3)] == [True] * 3
    assert len(compiled) == 1
    update.loss.entropy_bonus = False
    layer = update.loss.actor_network[0].module[0][0].requires_grad_(False)
    before = weights(layer)
    assert [update(batch)["alpha"] for _ in range(2)] == [0, 0]
    assert torch.equal(weights(layer), before)


@pytest.mark.parametrize(
    "change",
    [
        lambda loss: setattr(loss, "damping", 0.5),
        lambda loss: setattr(loss, "loss_function", "l2"),
        lambda loss: setattr(loss, "kl_mean_weight", 2.0),
        lambda loss: setattr(loss, "control_variate", True),
        lambda loss: loss.set_keys(priority="error"),
        lambda loss: loss.make_value_estimator(gamma=0.5),
        lambda loss: loss.qvalue_network.eval(),
        lambda loss: loss.log_alpha.requires_grad_(False),
    ],
)
def test_each_kind_of_change_is_noticed_once(change):
    loss = stepper("tanh", "cpu", options={"kl_mean_weight": 1.0}).loss
    watcher = Watcher(loss)
    loss(transitions(4))
    assert not watcher.changed()
    change(loss)
    assert [watcher.changed(), watcher.changed()] == [True, False]


def test_the_target_actor_waits_while_only_the_critics_train(tmp_path):
    update = build(tmp_path, *TINY, "algo.loss.kl_mean_weight=1", "algo.tau=0.1").learner.update
    loss, batch = update.loss, transitions(16).set("action", torch.rand(16, 1))
    update(batch)
    targets = [loss.target_actor_network_params, loss.target_qvalue_network_params]
    before = [target.data.clone() for target in targets]
    update.critics(batch)
    assert [(now == old).all() for now, old in zip(targets, before, strict=True)] == [True, False]
