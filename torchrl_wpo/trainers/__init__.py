"""The loop of a run, its learners and its steppers. They take objects and numbers."""

import sys

from torchrl_wpo.geometry.ranks import across_ranks
from torchrl_wpo.trainers._moved import MovedModules
from torchrl_wpo.trainers.steppers.line_search import LineSearchStepper

__all__ = ["LineSearchStepper", "across_ranks"]

sys.meta_path.append(MovedModules())
