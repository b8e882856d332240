"""A run's folder, read as a config."""

from torchrl_wpo.builders.config import parse_config
from torchrl_wpo.builders.schema import Config
from torchrl_wpo.record.run_folder import RunFolder


class SavedRun(RunFolder):
    def read_config(self) -> Config:
        return parse_config(self.read_values())

    def write_config(self, cfg: Config) -> None:
        self.write_values(cfg.model_dump(exclude_unset=True))
