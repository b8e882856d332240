"""Offers ``loss=wpo`` and ``loss=npg`` to TorchRL's own trainer configs, and to others that ask.

Hydra imports this file in every application of the environment, so it imports nothing of ours.
"""

import sys
from importlib.util import find_spec
from pathlib import Path

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin

_SIGNS = ("torchrl.trainers.algorithms.configs", "torchrl_wpo.trainers.torchrl_configs")


class TorchRLWPOLosses(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        # In any other application, a "loss" group would capture a plain key of that name.
        if sys.modules.keys().isdisjoint(_SIGNS):
            return
        spec = find_spec("torchrl_wpo")
        if spec is not None and spec.origin is not None:
            package = Path(spec.origin).parent
            conf = package / "conf" if (package / "conf").is_dir() else package.parent / "conf"
            search_path.append("torchrl_wpo", f"file://{conf / 'torchrl'}")
