"""The loop of a run, its learners and its steppers. They take objects and numbers."""

from torchrl_wpo._torch.ranks import across_ranks
from torchrl_wpo.trainers.steppers.line_search import LineSearchStepper

__all__ = ["LineSearchStepper", "across_ranks"]
