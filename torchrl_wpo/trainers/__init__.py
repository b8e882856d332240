"""Steppers, which take one whole update of a loss, in your own loop or in TorchRL's ``Trainer``."""

from torchrl_wpo._torch.ranks import across_ranks
from torchrl_wpo.trainers.line_search import LineSearchStepper
from torchrl_wpo.trainers.update import UpdateStepper

__all__ = ["LineSearchStepper", "UpdateStepper", "across_ranks"]
