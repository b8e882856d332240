"""The examples of a swap, run briefly."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def numbers_printed(capsys, monkeypatch, name, arguments, pattern):
    monkeypatch.setattr(sys, "argv", [name, *arguments.split()])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return [float(number) for number in re.findall(pattern, capsys.readouterr().out)]


def test_ppo_swapped_for_trpo(capsys, monkeypatch):
    arguments = "--frames 4000"
    first, second = numbers_printed(
        capsys, monkeypatch, "swap_ppo_for_trpo.py", arguments, r"return (\d+)"
    )
    assert second > first


def test_several_agents(capsys, monkeypatch):
    pytest.importorskip("vmas")
    rewards = numbers_printed(
        capsys, monkeypatch, "several_agents.py", "--updates 3", r"steps (\S+)"
    )
    assert rewards[2] > rewards[0]


def test_a_recurrent_actor():
    # After one step the likeliest action turns on tiny margins, so it gets a process of its own.
    command = [sys.executable, EXAMPLES / "recurrent_actor.py", "--frames", "4000"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    (steps,) = map(float, re.findall(r"episodes: (\d+)", printed))
    assert steps > 12  # an untrained policy repeats one action, and lasts 9 or 10


def test_a_flow_holds_both_good_actions():
    # The actions' shares turn on the last bits of every step, so it gets a process of its own.
    command = [sys.executable, EXAMPLES / "flow_two_actions.py", "--updates", "500"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    lower, upper, reward = map(float, re.findall(r"(?:action|reward): (-?[\d.]+)", printed))
    assert min(lower, upper) > 25
    assert reward > -0.085  # the best policy at this temperature gets −0.05
