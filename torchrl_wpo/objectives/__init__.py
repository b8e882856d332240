"""The losses, and their replaceable parts."""

from torchrl_wpo.objectives.critic_objective import CategoricalObjective, CriticObjective
from torchrl_wpo.objectives.npg import NPGLoss
from torchrl_wpo.objectives.wpo import WPOLoss

__all__ = ["CategoricalObjective", "CriticObjective", "NPGLoss", "WPOLoss"]
