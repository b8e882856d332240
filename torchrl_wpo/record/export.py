"""Saving a trained policy as a program for torch alone."""

from pathlib import Path
from typing import Any

import torch

from torchrl_wpo.envs.agent import Agent


def export_policy(agent: Agent, env: Any, path: Path) -> None:
    """Save the map from a batch of raw observations to actions, the normaliser included."""
    sample = env.observation_spec_unbatched.zero([2])
    example = tuple(sample.get(key).cpu() for key in agent.observations.keys)
    batch = torch.export.Dim("batch")
    shapes = {"observations": tuple({0: batch} for _ in example)}
    torch.export.save(torch.export.export(agent, example, dynamic_shapes=shapes), path)
