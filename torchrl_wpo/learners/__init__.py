"""The recipes as objects, which learn from the batches of any TorchRL collector."""

from torchrl_wpo.learners.off_policy import OffPolicyLearner
from torchrl_wpo.learners.on_policy import OnPolicyLearner

__all__ = ["OffPolicyLearner", "OnPolicyLearner"]
