"""Wasserstein Policy Optimization and natural policy gradients for TorchRL."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from torchrl_wpo._errors import RunError
from torchrl_wpo.objectives import NPGLoss, WPOLoss

if TYPE_CHECKING:
    from torchrl_wpo.api.policy import load
    from torchrl_wpo.api.training import fit
    from torchrl_wpo.runs.comparison import load_runs

__version__ = "0.5.0"
__all__ = ["NPGLoss", "RunError", "WPOLoss", "fit", "load", "load_runs"]

# These need Hydra and Gymnasium, which a user of the losses alone should not wait for.
_LAZY = {"fit": "api.training", "load": "api.policy", "load_runs": "runs.comparison"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
