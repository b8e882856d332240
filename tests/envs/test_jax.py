"""Brax and MuJoCo Playground, through TorchRL's real wrappers."""

import pytest
import torch
from commands import NO_UPDATES, TINY, TINY_TRPO
from folders import replay
from torchrl.envs import StepCounter, TransformedEnv

from torchrl_wpo import fit

RAW = [*NO_UPDATES, "algo.normalize_observations=false", "eval.max_steps=auto", "eval.interval=200"]
ROUTES = {
    "Playground": lambda made: made.playground(),
    "Playground, in two dimensions": lambda made: made.playground((2, 4)),
    "Playground, with no batch": lambda made: made.playground(()),
    "Playground, transformed": lambda made: TransformedEnv(made.playground(), StepCounter()),
    "Brax, with a StepCounter": lambda made: TransformedEnv(made.brax(), StepCounter(made.LIMIT)),
    "Brax, with its own limit": lambda made: made.limited_brax(),
    "Brax, with no batch": lambda made: made.limited_brax(batch=()),
    "Brax, restarting itself": lambda made: made.limited_brax(restarts=True),
}


@pytest.fixture
def made():
    return pytest.importorskip("jax_envs", exc_type=ImportError)


@pytest.mark.parametrize("route", ROUTES)
def test_only_ended_copies_restart_and_the_time_limit_is_bootstrapped(route, made, tmp_path):
    result = fit(ROUTES[route](made), *RAW, folder=tmp_path)
    rows = replay(tmp_path)
    seen, after = rows["observation"], rows["next"]
    length, time = seen.unbind(-1)
    terminated = time + 1 == length
    done = terminated | (time + 1 == made.LIMIT)
    assert (done & ~terminated).any()
    assert torch.equal(after["reward"][:, 0], time + 1)
    assert torch.equal(after["terminated"][:, 0], terminated)
    assert torch.equal(after["done"][:, 0], done)
    is_lost = done[:, None] & ("restarting" in route)
    assert torch.equal(after["observation"], seen.where(is_lost, seen + torch.tensor([0, 1])))
    assert result.metrics["eval/episode_length"] <= made.LIMIT


def test_a_bare_task_of_brax_gets_the_limit_of_its_trainers(made, tmp_path):
    result = fit(
        made.brax(made.BraxTask(ends=False)), *NO_UPDATES, "eval.max_steps=auto", folder=tmp_path
    )
    assert result.metrics["eval/episode_length"] == 1000


@pytest.mark.parametrize("algo", [TINY, TINY_TRPO], ids=["wpo", "trpo"])
def test_the_actor_reads_only_what_a_deployed_one_has(algo, made, tmp_path, capsys):
    assert fit(made.playground, *algo, folder=tmp_path / "a").policy.in_keys == ["state"]
    assert "the critic reads 'privileged_state' [4]" in capsys.readouterr().out
    assert fit(made.brax, *algo, folder=tmp_path / "b").policy.in_keys == ["observation"]
