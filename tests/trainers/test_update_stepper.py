"""``UpdateStepper`` takes the steps of a user's own eager loop, with any of TorchRL's losses."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl import objectives
from torchrl.data import Bounded, Categorical
from torchrl.modules import MLP, Actor, ProbabilisticActor, QValueActor, TanhNormal, ValueOperator
from torchrl.objectives import HardUpdate, SoftUpdate

from torchrl_wpo import NPGLoss, WPOLoss
from torchrl_wpo.trainers import UpdateStepper

SPEC = Bounded(-1, 1, (2,))
mlp = partial(MLP, num_cells=[8])


def actor():
    network = TensorDictModule(
        nn.Sequential(mlp(3, 4), NormalParamExtractor()), ["observation"], ["loc", "scale"]
    )
    return ProbabilisticActor(
        network, ["loc", "scale"], spec=SPEC, distribution_class=TanhNormal, return_log_prob=True
    )


def chooser():
    network = TensorDictModule(mlp(3, 2), ["observation"], ["logits"])
    kind = torch.distributions.Categorical
    return ProbabilisticActor(network, ["logits"], distribution_class=kind, return_log_prob=True)


def critic():
    return ValueOperator(mlp(5, 1), ["observation", "action"])


LOSSES = {
    "wpo": lambda: WPOLoss(actor(), critic()),
    "sac": lambda: objectives.SACLoss(actor(), critic()),
    "td3": lambda: objectives.TD3Loss(Actor(mlp(3, 2)), critic(), action_spec=SPEC),
    "ddpg": lambda: objectives.DDPGLoss(Actor(mlp(3, 2)), critic()),
    "dqn": lambda: objectives.DQNLoss(QValueActor(mlp(3, 2), spec=Categorical(2))),
    "iql": lambda: objectives.IQLLoss(actor(), critic(), ValueOperator(mlp(3, 1))),
    "cql": lambda: objectives.CQLLoss(actor(), critic()),
    "crossq": lambda: objectives.CrossQLoss(actor(), critic()),
    "ppo": lambda: objectives.ClipPPOLoss(
        actor(), ValueOperator(mlp(3, 1)), normalize_advantage=True
    ),
    "discrete ppo": lambda: objectives.ClipPPOLoss(chooser(), ValueOperator(mlp(3, 1))),
    "discrete sac": lambda: objectives.DiscreteSACLoss(
        chooser(),
        ValueOperator(mlp(3, 2), out_keys=["action_value"]),
        action_space="categorical",
        num_actions=2,
    ),
    "a2c": lambda: objectives.A2CLoss(actor(), ValueOperator(mlp(3, 1))),
    "npg": lambda: NPGLoss(actor(), ValueOperator(mlp(3, 1)), cg_iterations=2),
}


def batch_for(name, rows=8):
    values = {key: torch.randn(rows, 1) for key in ("advantage", "value_target")}
    values |= {"observation": torch.randn(rows, 3), "action_log_prob": -torch.ones(rows)}
    is_discrete = name == "dqn" or "discrete" in name
    values["action"] = torch.randint(2, (rows,)) if is_discrete else SPEC.rand((rows,)) / 2
    values["next"] = {"observation": torch.randn(rows, 3), "reward": torch.randn(rows, 1)}
    values["next"] |= dict.fromkeys(["done", "terminated"], torch.rand(rows, 1) < 0.2)
    return TensorDict(values, [rows])


def own_loop(loss, optimizer, updater):
    def update(batch):
        out = loss(batch)
        optimizer.zero_grad()
        sum(value for key, value in out.items() if key.startswith("loss")).backward()
        optimizer.step()
        if updater is not None:
            updater.step()
        return out

    return update


def compare(name, updater, optimizer=None, between=lambda loss, step: None, **options):
    """Both loops' weights after eight steps, and the last outputs and priorities, are the same."""
    results = []
    for is_ours in (False, True):
        torch.manual_seed(0)
        loss = LOSSES[name]()
        has_targets = any(key.startswith("target_") for key, _ in loss.named_children())
        targets = updater(loss) if has_targets else None
        if is_ours:
            own = optimizer and optimizer(loss.parameters(), lr=1)
            update = UpdateStepper(loss, lr=0.01, target_updater=targets, optimizer=own, **options)
        else:
            update = own_loop(
                loss, (optimizer or partial(torch.optim.Adam, lr=0.01))(loss.parameters()), targets
            )
        for step in range(8):
            between(loss, step)
            out = update(batch := batch_for(name))
        state = {key: x for key, x in loss.state_dict().items() if torch.is_tensor(x)}
        results.append(
            [state, out.detach().to_dict(), batch.select("td_error", strict=False).to_dict()]
        )
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-3)


soft = partial(SoftUpdate, tau=0.1)


@pytest.mark.parametrize("name", LOSSES)
def test_a_recorded_update_is_the_users_own(name, compiled):
    compare(name, soft, compile=True)
    assert len(compiled) == 1


@pytest.mark.parametrize("compiles", [False, True])
def test_an_optimiser_and_an_updater_that_count_in_python(compiles, compiled):
    hard = partial(HardUpdate, value_network_update_interval=3)
    compare("dqn", hard, compile=compiles)
    compare("sac", soft, partial(torch.optim.NAdam, lr=0.01), compile=compiles)
    assert len(compiled) == 2 * compiles


def test_a_setting_that_changes_is_followed(compiled, caplog):
    def once(loss, step):
        loss.loss_function = "l2" if step < 4 else "l1"

    def always(loss, step):
        loss.policy_noise = step / 10

    compare("dqn", soft, between=once, compile=True)
    assert (len(compiled), caplog.text) == (2, "")
    compare("td3", soft, between=always, compile=True)
    assert caplog.text.count("keep changing") == 1


def test_a_counter_inside_a_network_goes_on_counting(compiled, caplog):
    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(3, 2)
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    loss = objectives.DQNLoss(QValueActor(Counting(), spec=Categorical(2)), delay_value=False)
    update, layer = UpdateStepper(loss, compile=True), loss.value_network.module[0].module
    for _ in range(12):
        before = layer.calls
        update(batch_for("dqn"))
        assert layer.calls > before
    assert "keep changing" in caplog.text


def test_batches_of_another_size_and_with_text(compiled):
    update = UpdateStepper(LOSSES["dqn"](), compile=True)
    for rows in (8, 8, 8, 5, 5):
        update(batch := batch_for("dqn", rows).set_non_tensor("note", "text"))
        assert len(batch["td_error"]) == rows


@pytest.mark.parametrize("compiles", [False, True])
def test_a_weight_that_is_frozen_and_unfrozen_is_followed(compiles, compiled):
    loss = objectives.DQNLoss(QValueActor(nn.Linear(3, 2), spec=Categorical(2)), delay_value=False)
    weight = next(loss.parameters()).requires_grad_(False)
    update = UpdateStepper(loss, compile=compiles)
    for is_trained in (False, True, False):
        before = weight.requires_grad_(is_trained).clone()
        for _ in range(3):
            update(batch_for("dqn"))
        assert torch.equal(before, weight) != is_trained


def test_the_rate_reaches_an_optimiser_whose_groups_keep_their_proportions():
    def make(weights):
        return torch.optim.SGD([{"params": weights[:1], "lr": 0.1}, {"params": weights[1:]}], lr=1)

    for lr, rates in [(None, [0.1, 1]), (0.5, [0.05, 0.5])]:
        update = UpdateStepper(LOSSES["sac"](), lr=lr, optimizer=make)
        assert [group["lr"] for group in update.optimizer.param_groups] == pytest.approx(rates)


def test_a_trainers_limit_on_the_gradient_holds():
    update = UpdateStepper(loss := LOSSES["sac"](), lr=1, optimizer=torch.optim.SGD)
    before = nn.utils.parameters_to_vector(loss.parameters())
    trainer = SimpleNamespace(clip_norm=0.01, clip_grad_norm=True, replay_buffer=None)
    update.step(trainer, batch_for("sac"))
    step = nn.utils.parameters_to_vector(loss.parameters()) - before
    assert step.norm().item() == pytest.approx(0.01, rel=0.01)
