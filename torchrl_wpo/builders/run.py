"""Building a whole run from its config."""

import copy
import random
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch

from torchrl_wpo._errors import RunError
from torchrl_wpo.builders.agents import make_agent
from torchrl_wpo.builders.algorithms import ALGORITHMS
from torchrl_wpo.builders.collectors import check_collector, make_collector
from torchrl_wpo.builders.devices import find_device
from torchrl_wpo.builders.environments import MAX_EVAL_ENVS, check_step, make_base_env, make_env
from torchrl_wpo.builders.loggers import make_destination
from torchrl_wpo.builders.schema import Config
from torchrl_wpo.collectors.evaluation import Episodes, episode_returns
from torchrl_wpo.envs.finite_mdp import FiniteMDP
from torchrl_wpo.record.run_folder import RunFolder
from torchrl_wpo.trainers.loop import Loop
from torchrl_wpo.trainers.reporter import Reporting


class Run(Loop):
    """Everything that a config describes. Building it checks the config, and writes nothing."""

    def __init__(self, cfg: Config, folder: RunFolder) -> None:
        self.cfg = cfg
        algorithm, device = ALGORITHMS[cfg.algo.name], find_device(cfg)
        destination = make_destination(cfg)
        check_collector(cfg)
        self.eval_env = make_env(cfg.env, min(cfg.eval.episodes, MAX_EVAL_ENVS))
        base_env = make_base_env(cfg.env)
        check_step(base_env, cfg.env)
        mdp = FiniteMDP.from_env(base_env, cfg.algo.gamma) if cfg.env.action_repeat == 1 else None
        random.seed(cfg.seed)
        np.random.seed(cfg.seed % 2**32)
        torch.manual_seed(cfg.seed)
        try:
            # Acting is quicker on the CPU, and workers read this copy during an update.
            acting = make_agent(cfg, self.eval_env)
            learner = algorithm.make_learner(cfg, copy.deepcopy(acting).to(device), device)
        except (TypeError, ValueError, RuntimeError) as error:  # options, or too large a network
            raise RunError(f"algo={cfg.algo.name} policy={cfg.policy.name}: {error}") from error
        self._sampler = algorithm.make_sampler(cfg, acting, base_env, mdp)
        base_env.close()
        episodes = Episodes(cfg.eval.episodes, cfg.eval.max_steps, cfg.eval.seed)
        reporting = Reporting(
            task=cfg.env.title,
            algorithm=cfg.algo.name,
            unit=self._sampler.unit if self._sampler else "frame",
            total=cfg.total_frames,
            log_interval=cfg.log_interval,
            eval_interval=cfg.eval.interval or max(cfg.total_frames // 10, 1),
            show_progress=cfg.progress,
            destination=destination,
            evaluate=partial(episode_returns, env=self.eval_env, plan=episodes),
            mdp=mdp,
        )
        super().__init__(
            learner,
            acting,
            self.make_collector,
            folder,
            reporting,
            settings=destination.settings,
            seed=cfg.seed,
            action_repeat=cfg.env.action_repeat,
            save_interval=cfg.checkpoint.interval,
            keep=cfg.checkpoint.keep,
        )

    def make_collector(self, seed: int) -> Any:
        if self._sampler is None:
            return make_collector(self.cfg, self.acting, self.learner.n_steps, seed)
        self._sampler.set_seed(seed)
        return self._sampler

    def train(self, *, resume: bool) -> dict[str, Any]:
        with closing(self.eval_env):
            return super().train(resume=resume)
