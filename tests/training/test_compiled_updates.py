"""A compiled update takes the steps of an eager one, and a run goes on if it cannot compile."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from commands import TINY, TINY_ON_POLICY, TINY_TRPO, resume, run
from cue import with_form
from folders import actor_weights, chosen, saved
from update_options import FAMILIES, FEW_ROWS, LOSS_OPTIONS

from torchrl_wpo import WPOLoss, fit

# It is long enough for update.compile=auto to compile, and it ends at its first evaluation.
WORTH_COMPILING = [
    *TINY,
    "update.compile=auto",
    "total_frames=1e6",
    "eval.interval=200",
    "stop.eval_return=-1e9",
]
ONE_CRITIC = "algo.loss.num_qvalue_nets=1"  # a smaller graph is quicker to trace
OWN_FAMILY = (
    "policy=custom policy.head=toy_envs.head policy.distribution=pipelines.Logistic"
    " policy.parameters=[centre,width]"
)


def loss_tensors(folder, frames=None):
    state = saved(folder, frames)["learner"]["loss"]
    return {key: value for key, value in state.items() if torch.is_tensor(value)}


def eager_and_compiled(folder, *overrides):
    """The loss's state after each of the two runs."""
    for switch in ("false", "true"):
        run(folder / switch, *overrides, f"update.compile={switch}")
    return loss_tensors(folder / "false"), loss_tensors(folder / "true")


@pytest.mark.parametrize("family", [*FAMILIES, OWN_FAMILY])
@pytest.mark.parametrize("options", LOSS_OPTIONS)
def test_a_traced_update_is_the_eager_one(family, options, compiled, tmp_path):
    overrides = [*FEW_ROWS, *family.split(), *LOSS_OPTIONS[options], ONE_CRITIC]
    expected, actual = eager_and_compiled(tmp_path, *overrides)
    assert len(compiled) == 1
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "overrides",
    [
        [*TINY, "algo.loss.kl_mean_bound=0.1", "algo.actor_hidden=[16,16]"],
        [
            *TINY,
            *with_form("Square", side=16),
            "network.channels=[4]",
            "algo.critic_normalization=batch",
        ],
        [*TINY, ONE_CRITIC, "network=gru", "network.memory_size=4", "network.sequence_length=4"],
        [*TINY_ON_POLICY, "algo=ppo", "algo.epochs=3", "algo.loss.entropy_coeff=0.1"],
    ],
)
def test_a_traced_run_is_the_eager_one_through_a_resume(overrides, compiled, tmp_path):
    for switch in ("false", "true"):
        switches = [f"update.compile={switch}", "update.bfloat16=false", "eval.interval=1e6"]
        switches += ["algo.lr_schedule=cosine"]
        run(tmp_path / switch, *overrides, *switches)
        resume(tmp_path / switch, "total_frames=400", "algo.lr=0.01")
    assert compiled
    expected, actual = (actor_weights(tmp_path / switch) for switch in ("false", "true"))
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-3)


def test_the_trainers_compiled_update_is_its_eager_one(short_stacks, tmp_path):
    """By the real compiler, with targets, and with a range of values that moves afterwards."""
    with torch._inductor.config.patch(fallback_random=True):
        moving = ["algo.loss.alpha_init=3e4", "checkpoint.interval=48"]  # a bonus beyond the range
        expected, actual = eager_and_compiled(tmp_path, *FEW_ROWS, *moving)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    assert chosen(tmp_path / "true")["update"]["compile"] is True
    scale = "critic_objective.radius"
    assert (actual[scale] / loss_tensors(tmp_path / "true", 48)[scale]).log().abs() > 0.1


VELOCITY_CALLS = []


def counted_velocity(gradient):
    VELOCITY_CALLS.append(None)
    return gradient


def test_auto_does_not_trace_a_velocity_of_the_users(tmp_path):
    VELOCITY_CALLS.clear()
    long = ["update.compile=auto", "total_frames=1e6", "algo.actor_interval=1"]
    velocity = f"algo.loss.velocity={__name__}.counted_velocity"
    fit(*TINY, *long, velocity, callbacks=lambda report: report.frames >= 300, folder=tmp_path)
    assert len(VELOCITY_CALLS) == 10
    assert chosen(tmp_path)["update"]["compile"] is False


def test_a_run_says_so_before_it_compiles(tmp_path, capsys, monkeypatch, short_stacks):
    said = []

    def compile(graph, inputs, **options):
        said.append(capsys.readouterr().out)
        return graph

    monkeypatch.setattr("torch._inductor.standalone_compile", compile)
    fit(*TINY, ONE_CRITIC, "update.compile=true", folder=tmp_path)
    assert ["Compiling the update" in text for text in said] == [True, False]


def test_auto_goes_on_without_a_compiler_that_fails_and_says_so(
    tmp_path, monkeypatch, capfd, short_stacks
):
    def broken(graph, inputs, **options):
        raise RuntimeError("Python.h: No such file or directory\n" + "more\n" * 100)

    monkeypatch.setattr("torch._inductor.standalone_compile", broken)
    run(tmp_path, *WORTH_COMPILING)
    errors = capfd.readouterr().err
    assert errors.count("cannot be compiled") == 1
    assert len(errors.splitlines()) < 4
    assert chosen(tmp_path)["update"]["compile"] is False


def test_a_compiler_that_fails_costs_no_second_step_on_a_batch(tmp_path, monkeypatch, short_stacks):
    def broken(graph, inputs, **options):
        raise RuntimeError("no compiler")

    monkeypatch.setattr("torch._inductor.standalone_compile", broken)
    for switch in ("auto", "false"):
        run(
            tmp_path / switch, *WORTH_COMPILING, "update.bfloat16=false", f"update.compile={switch}"
        )
    actual, expected = (saved(tmp_path / x)["learner"]["update"] for x in ("auto", "false"))
    torch.testing.assert_close(actual["optimizer"]["state"], expected["optimizer"]["state"])


def test_a_run_trains_in_a_thread_while_another_traces(compiled, before_each_call, tmp_path):
    frames = []

    def train_beside(loss, batch):
        if torch.compiler.is_compiling() and not frames:
            frames.append(None)
            with ThreadPoolExecutor() as pool:
                assert not pool.submit(lambda: bool(torch.compiler.is_compiling())).result()
                for name, overrides in {"wpo": TINY, "trpo": TINY_TRPO}.items():
                    frames.append(
                        pool.submit(fit, *overrides, folder=tmp_path / name).result().frames
                    )

    before_each_call(WPOLoss, "critic_loss", train_beside)
    frames.append(fit(*TINY, "update.compile=true", folder=tmp_path / "traced").frames)
    assert frames == [None, 300, 300, 300]


def test_a_bug_is_not_taken_for_a_compiler_that_fails(tmp_path, monkeypatch, short_stacks):
    monkeypatch.setattr("torch._inductor.standalone_compile", lambda graph, *_, **__: graph.slip)
    with pytest.raises(AttributeError, match="slip"):
        run(tmp_path, *WORTH_COMPILING)
