"""The update stepper: eager and compiled."""

import copy

import pytest
import torch
from commands import TINY, TINY_ON_POLICY, build, reopened, resume, run
from cue import with_form
from hypothesis import given
from hypothesis import strategies as st
from pipelines import FAMILIES, transitions, weights
from steppers import stepper, trained
from torch.fx.experimental.proxy_tensor import make_fx

from torchrl_wpo.trainers.steppers.products import multiply_with_onednn
from torchrl_wpo.trainers.steppers.watcher import Watcher


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "options",
    [
        {"control_variate": True, "num_samples": 2, "antithetic": True, "velocity": "radial"},
        {"fisher": "parameters", "cg_iterations": 2, "skip_done_states": True},
    ],
)
def test_a_traced_update_is_the_eager_one(family, options, compiled):
    """Each batch is new, and one has another size."""
    batches = [transitions(size) for size in (16, 16, 16, 16, 16, 20)]
    expected, actual = (
        trained(stepper(family, "cpu", options=options, compile=switch), batches, critics=False)
        for switch in (False, True)
    )
    assert len(compiled) == 2
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "overrides",
    [
        [*TINY, "algo.loss.kl_mean_bound=0.1", "algo.actor_hidden=[16,16]", "algo=wpo"],
        [*TINY, *with_form("Square", side=16), "algo.critic_normalization=batch"],
        [*TINY, "network=gru", "network.memory_size=4"],
        [*TINY_ON_POLICY, "algo=ppo", "algo.epochs=2", "algo.loss.entropy_coeff=0.1"],
    ],
)
def test_a_traced_run_is_the_eager_one_through_a_resume(overrides, compiled, tmp_path):
    for switch in ("false", "true"):
        run(tmp_path / switch, *overrides, f"update.compile={switch}", "update.bfloat16=false")
        resume(tmp_path / switch, "total_frames=400")
    assert compiled
    expected, actual = (weights(reopened(tmp_path / switch).agent) for switch in ("false", "true"))
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-3)


def test_a_traced_update_goes_on_from_moments_that_were_loaded(compiled):
    batches, reached = [transitions(16) for _ in range(3)], []
    for switch in (False, True):
        update = stepper("tanh", "cpu", compile=switch)
        trained(update, batches[:1])
        early = copy.deepcopy(update.state_dict())
        trained(update, batches)
        update.load_state_dict(early)
        reached.append(trained(update, batches))
    torch.testing.assert_close(*reached, atol=2e-5, rtol=1e-4)


@given(*[st.sampled_from([1, 16, 40])] * 3, st.sampled_from([None, "row", "whole"]))
def test_products_are_the_same_through_onednn(rows, inner, columns, bias):
    inputs = [torch.randn(inner, rows).T, torch.randn(inner, columns)]
    inputs += {None: [], "row": [torch.randn(columns)], "whole": [torch.randn(rows, columns)]}[bias]

    def product(left, right, *bias):
        return torch.addmm(*bias, left, right) if bias else left @ right

    module = make_fx(product)(*inputs)
    multiply_with_onednn(module.graph)
    module.recompile()
    assert ("torchrl_wpo" in module.code) == (min(rows, inner, columns) > 1 and bias != "whole")
    torch.testing.assert_close(module(*inputs), product(*inputs), atol=1e-4, rtol=1e-4)


def test_the_trainers_compiled_update_is_its_eager_one(tmp_path):
    """By the real compiler, with batch normalisation, projection and targets."""
    batches, states = [transitions(16).set("action", torch.rand(16, 1)) for _ in range(4)], []
    overrides = ["update.bfloat16=false", "algo.tau=0.01", "algo.critic_hidden=[16]"]
    for switch in ("false", "true"):
        learner = build(tmp_path, *TINY, *overrides, f"update.compile={switch}").learner
        for scale, part in ((2, batches[:2]), (5, batches[2:])):  # it changes after compiling
            learner.reward_scaler.scale.fill_(scale)
            trained(learner.update, part)
        states.append({k: v for k, v in learner.loss.state_dict().items() if torch.is_tensor(v)})
    torch.testing.assert_close(*states, atol=1e-5, rtol=1e-4)


def test_a_compiled_update_follows_later_changes_to_its_loss(compiled):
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
