"""The update stepper: eager, compiled and captured."""

import pytest
import torch
from commands import TINY, build, run
from pipelines import FAMILIES, family_actor, mlp_critic, transitions, weights
from torchrl.objectives import SoftUpdate

from torchrl_wpo import WPOLoss
from torchrl_wpo.trainers.steppers.update import UpdateStepper
from torchrl_wpo.trainers.steppers.watcher import Watcher

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SHIPPED = [family for family in FAMILIES if family != "own"]


def stepper(family, device, lr=1e-3, options=None, **switches):
    torch.manual_seed(0)
    loss = WPOLoss(family_actor(family).to(device), mlp_critic().to(device), **(options or {}))
    return UpdateStepper(loss, lr=lr, after_step=[SoftUpdate(loss, tau=0.01).step], **switches)


def trained(update, batches, critics=True):
    """The weights after a whole update on each batch, and then one of the critics alone."""
    with torch._inductor.config.patch(fallback_random=True):
        for seed, batch in enumerate(batches):
            torch.manual_seed(seed)
            update(batch)
            if critics:
                update.critics(batch)
    return weights(update.loss)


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


class NoReads(torch.utils._python_dispatch.TorchDispatchMode):
    """What a CUDA graph forbids, shown without a GPU."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.overloadpacket.__name__ not in (
            "_local_scalar_dense",
            "is_nonzero",
            "nonzero",
            "masked_select",
            "equal",
            "_linalg_check_errors",
        )
        return function(*args, **(kwargs or {}))


def test_the_trainers_update_reads_no_value_on_the_host(tmp_path):
    update = build(tmp_path, *TINY).learner.update
    batch = transitions(16).set("action", torch.rand(16, 1))
    update(batch)
    with NoReads():
        losses = [update(batch)["loss_actor"], update.critics(batch)["loss_qvalue"]]
    assert torch.stack(losses).isfinite().all()


@pytest.mark.parametrize("family", SHIPPED)
@pytest.mark.parametrize(
    "options",
    [
        {"control_variate": True, "num_samples": 2, "antithetic": True, "velocity": "radial"},
        {"fisher": "parameters", "cg_iterations": 2, "skip_done_states": True},
    ],
)
def test_no_value_is_read_on_the_host(family, options):
    update = stepper(family, "cpu", options=options)
    update(transitions(8))
    with NoReads():
        out = update(transitions(8))
    assert out["loss_actor"].isfinite()


@cuda
@pytest.mark.parametrize("family", SHIPPED)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"control_variate": True, "velocity": "radial"},
        {"fisher": "parameters", "cg_iterations": 2},
    ],
)
def test_cuda_eager_compiled_and_captured_updates_agree(family, options):
    batches = [transitions(64).cuda() for _ in range(10)]
    expected = trained(stepper(family, "cuda", options=options), batches)
    for switches in (
        {"compile": True},
        {"cuda_graph": True},
        {"compile": True, "cuda_graph": True},
    ):
        torch.compiler.reset()
        actual = trained(stepper(family, "cuda", options=options, **switches), batches)
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


@cuda
@pytest.mark.parametrize("compiled", [False, True])
def test_cuda_noise_differs_between_replays(compiled):
    update, batch = (
        stepper("tanh", "cuda", lr=0.0, compile=compiled, cuda_graph=True),
        transitions(8).cuda(),
    )
    entropies = [update(batch)["entropy"].item() for _ in range(12)]
    assert len(set(entropies)) == 12


@cuda
@pytest.mark.parametrize("algo", ["wpo", "trpo", "ppo"])
def test_cuda_training(algo, tmp_path):
    overrides = [f"algo={algo}", "device=cuda", "total_frames=2000", "progress=false"]
    assert run(tmp_path, *overrides)["eval_return"] < 0
