"""Steppers, hooks, and the building of a run."""

from torchrl_wpo.trainers.line_search import LineSearchStepper

__all__ = ["LineSearchStepper"]
