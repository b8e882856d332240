"""The losses, and their replaceable parts."""

from torchrl_wpo.objectives.critic_objective import CriticObjective
from torchrl_wpo.objectives.npg import NPGLoss
from torchrl_wpo.objectives.wpo import WPOLoss

__all__ = ["CriticObjective", "NPGLoss", "WPOLoss"]
