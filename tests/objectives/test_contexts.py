"""Actors from the zoo, inside what users wrap around a loss."""

import contextlib
import copy
import threading

import cloudpickle
import pytest
import torch
import zoo
from pipelines import assert_near, backward_step, seeded, total, weights
from torch import nn

from torchrl_wpo import NPGLoss, WPOLoss
from torchrl_wpo.trainers import LineSearchStepper

NAMES = ["perceptron", "checkpoint", "lstm", "separate_agents", "cholesky", "gamma"]
KINDS = ["npg", "wpo", "wpo_over_weights"]
everywhere = pytest.mark.parametrize(("name", "kind"), [(n, k) for n in NAMES for k in KINDS])


def make(name, kind, dtype=torch.float32, **options):
    """A loss, its actor, a batch, and the key of the actor's term."""
    case = zoo.build(name, dtype)
    critic, batch = case.critic(action=kind != "npg").to(dtype), case.rollout(dtype)
    if kind == "npg":
        return NPGLoss(case.actor, critic, **options), case.actor, batch, "loss_objective"
    if kind == "wpo_over_weights":
        options = {"fisher": "parameters", "damping": 0.1, **options}
    loss = WPOLoss(case.actor, critic, target_entropy=-2.0, delay_qvalue=False, **options)
    return loss, case.actor, batch, "loss_actor"


@everywhere
def test_offloading_inference_and_copies_leave_the_step_as_it_is(name, kind):
    loss, actor, batch, key = make(name, kind, torch.float64)
    for context in (torch.inference_mode, torch.no_grad):
        with context():
            assert total(loss(batch.clone())).isfinite()
    expected = backward_step(seeded(loss, batch)[key], actor)
    for twin in (copy.deepcopy(loss), cloudpickle.loads(cloudpickle.dumps(loss))):
        assert_near(
            backward_step(seeded(twin, batch)[key], twin.actor_network_params), expected, 1e-6
        )
    with torch.autograd.graph.save_on_cpu():
        out = seeded(loss, batch)
    assert_near(backward_step(out[key], actor), expected, 1e-6)


@everywhere
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_autocast_keeps_the_direction(name, kind, half):
    if name == "lstm" and kind == "wpo":
        pytest.skip("oneDNN has no half-precision LSTM on some processors")
    loss, actor, batch, key = make(name, kind)
    expected = backward_step(seeded(loss, batch)[key], actor)
    with torch.autocast("cpu", half):
        out = seeded(loss, batch)
    assert_near(backward_step(out[key], actor), expected, 1e-4 if kind == "npg" else 0.1)


@everywhere
def test_a_frozen_actor_leaves_the_critic_to_train(name, kind):
    loss, actor, batch, _ = make(name, kind)
    actor.requires_grad_(False)
    before = weights(actor), weights(loss)
    total(loss(batch)).backward()
    out = LineSearchStepper(loss)(batch)
    assert (out["step_size"], out["rejected"]) == (0, 0)
    assert torch.equal(weights(actor), before[0])
    assert not torch.equal(weights(loss), before[1])


@pytest.mark.parametrize(
    "name", [*NAMES, "reentrant_checkpoint", "noisy_linear", "gru_on_one_sequence"]
)
@pytest.mark.parametrize("kind", ["npg", "wpo_over_weights"])
def test_the_stepper_takes_the_whole_batchs_step_in_chunks(name, kind):
    results, largest = [], []
    for chunk_size in (None, 1):
        torch.manual_seed(0)
        loss, actor, batch, _ = make(name, kind, torch.float64, damping=10.0, cg_iterations=3)
        loss.entropy_bonus = kind == "npg"  # with it, one noisy sample may point downhill
        zoo.set_random_layers(actor, training=kind == "npg")
        batch["priority_weight"] = torch.rand(batch.shape, dtype=torch.float64)
        stem = next(m for m in actor.modules() if isinstance(m, nn.Linear))
        rows, start = [], weights(loss)
        stem.register_forward_pre_hook(lambda _, inputs, rows=rows: rows.append(len(inputs[0])))
        stepper = LineSearchStepper(loss, chunk_size=chunk_size, critic_steps=2, step_size=0.5)
        assert seeded(stepper, batch)["rejected"] == 0
        results.append(weights(loss) - start)
        largest.append(max(rows))
    assert_near(results[1], results[0], 1e-5)
    assert largest == [len(batch), 3 if name == "gru_on_one_sequence" else 1]


@pytest.mark.parametrize("kind", ["npg", "wpo_over_weights"])
def test_the_stepper_learns_inside_autocast(kind):
    changes, rejected = [], []
    for context in (contextlib.nullcontext(), torch.autocast("cpu", torch.bfloat16)):
        torch.manual_seed(0)
        options = {"max_kl": 0.002} if kind == "npg" else {"entropy_bonus": False, "damping": 10.0}
        loss, actor, batch, _ = make("perceptron", kind, **options)
        sgd = lambda weights: torch.optim.SGD(weights, 0.05)  # noqa: E731
        stepper = LineSearchStepper(loss, optimizer=sgd, critic_steps=5, step_size=0.3)
        start = weights(loss)
        with context:
            for _ in range(3):
                rejected.append(stepper(batch)["rejected"].item())
                with torch.no_grad():  # a collector in the same block must see the new weights
                    loc = actor(batch.copy())["loc"]
        assert_near(loc.float(), actor(batch.copy())["loc"].detach(), 0.03)
        changes.append(weights(loss) - start)
    assert rejected[3:] == rejected[:3] != [1, 1, 1]
    assert_near(*changes, 0.05)


def test_tiny_advantages_keep_their_direction_under_a_grad_scaler():
    case = zoo.build("perceptron", torch.float32)
    case.shape = (4096,)
    batch, loss = case.rollout(torch.float32), NPGLoss(case.actor, entropy_bonus=False)
    batch["advantage"] *= 1e-4
    expected, start = backward_step(loss(batch)["loss_objective"], case.actor), weights(case.actor)
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(loss.parameters(), 1.0)
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16):
        value = loss(batch)["loss_objective"]
    scaler.scale(value).backward()
    scaler.step(optimizer)
    assert_near(weights(case.actor) - start, expected, 1e-3)


def test_a_tiny_action_gradient_survives_float16():
    loss, actor, batch, key = make("perceptron", "wpo", entropy_bonus=False)
    loss.qvalue_network_params["module", "2", "weight"].data *= 1e-7
    expected = backward_step(seeded(loss, batch)[key], actor)
    with torch.autocast("cpu", torch.float16):
        out = seeded(loss, batch)
    assert_near(backward_step(1e9 * out[key], actor) / 1e9, expected, 0.02)


def test_half_precision_weights_are_solved_for_in_float32():
    case = zoo.build("perceptron", torch.bfloat16)
    batch, wide = case.rollout(torch.bfloat16), copy.deepcopy(case.actor).float()
    steps = [
        backward_step(NPGLoss(actor, entropy_bonus=False)(rows)["loss_objective"], actor).float()
        for actor, rows in ((case.actor, batch), (wide, batch.float()))
    ]
    assert_near(*steps, 0.01)


@pytest.mark.parametrize("kind", KINDS)
def test_two_threads_leave_the_actor_its_weights_and_its_mode(kind):
    loss, actor, batch, _ = make("perceptron", kind)
    actor.train()
    before, errors = list(actor.parameters()), []

    def work(call):
        try:
            for _ in range(15):
                call(batch.copy())
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=work, args=[loss]) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not errors
    assert all(now is old for now, old in zip(actor.parameters(), before, strict=True))
    assert all(module.training for module in actor.modules())


@pytest.mark.parametrize("wrap", ["compile", "module"])
def test_the_stepper_takes_a_wrapped_loss(wrap):
    results = []
    for wrapped in (False, True):
        torch.manual_seed(0)
        loss, _, batch, _ = make("categorical", "npg", cg_iterations=2)
        if wrapped and wrap == "compile":
            torch.compiler.reset()
            loss = torch.compile(loss, fullgraph=torch.__version__ >= "2.13", backend="aot_eager")
        elif wrapped:
            loss = nn.Sequential(loss)
        stepper = LineSearchStepper(loss, critic_steps=2)
        assert [stepper(batch)["rejected"] for _ in range(2)] == [0, 0]
        results.append(weights(loss))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    with pytest.raises(TypeError, match="NPGLoss, a WPOLoss"):
        LineSearchStepper(loss.forward)
