"""A run's folder, read as a config."""

import logging
from collections.abc import Iterable

import cloudpickle

from torchrl_wpo._errors import RunError
from torchrl_wpo.config.parsing import parse_config
from torchrl_wpo.config.schema import PYTHON, Config
from torchrl_wpo.migrations import upgrade_pickle
from torchrl_wpo.record.run_folder import RunFolder, write_whole

_log = logging.getLogger(__name__)


class SavedRun(RunFolder):
    def read_config(self) -> Config:
        return parse_config(self.read_values())

    def write_modules(self, cfg: Config) -> None:
        """Pickle the networks that came from Python. Their trained weights are in checkpoints."""
        self.path.mkdir(parents=True, exist_ok=True)
        for role, module in cfg.network.objects.items():
            try:
                pickled = cloudpickle.dumps(module)
            except Exception as error:  # each object refuses in its own way
                _log.warning(f"Pass {role}= again to use this run: it cannot be pickled. {error}")
            else:
                write_whole(self.path / f"{role}.pkl", pickled)

    def read_modules(self, cfg: Config, roles: Iterable[str]) -> None:
        """Unpickle those that were not given again. This executes the run's code."""
        for role in roles:
            path = self.path / f"{role}.pkl"
            if (
                role not in cfg.network.objects
                and getattr(cfg.network, role, None) == PYTHON
                and path.exists()
            ):
                try:
                    cfg.network.objects[role] = upgrade_pickle(path.read_bytes())
                except Exception as error:
                    raise RunError(f"{path} cannot be read, so pass {role}=. {error!r}") from error
