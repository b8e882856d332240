"""What a run tells its user: rows of metrics, the progress bar, the curve and the result."""

from typing import Any

from tqdm import tqdm

from torchrl_wpo.trainers import config
from torchrl_wpo.trainers.agent import Agent
from torchrl_wpo.trainers.curves import save_curves
from torchrl_wpo.trainers.evaluation import episode_returns
from torchrl_wpo.trainers.finite_mdp import FiniteMDP
from torchrl_wpo.trainers.loggers import Loggers
from torchrl_wpo.trainers.metrics import Metrics
from torchrl_wpo.trainers.progress import Progress
from torchrl_wpo.trainers.run_folder import RunFolder
from torchrl_wpo.trainers.samplers import policy_table


class Reporter:
    """Evaluates ``agent`` in ``env``, and against ``mdp`` if there is one, as a run goes."""

    def __init__(
        self,
        cfg: config.Config,
        folder: RunFolder,
        progress: Progress,
        agent: Agent,
        env: Any,
        mdp: FiniteMDP | None,
    ) -> None:
        self.metrics = Metrics()
        self._cfg, self._folder, self._progress = cfg, folder, progress
        self._agent, self._env, self._mdp = agent, env, mdp
        self._exact = isinstance(cfg.algo, config.LogLinear) and cfg.algo.exact
        self._unit = "iteration" if self._exact else "frame"
        self._loggers = Loggers(cfg, folder, progress.run_id, progress.frames)
        self._bar = tqdm(
            total=cfg.total_frames,
            initial=progress.frames,
            unit=self._unit,
            disable=not cfg.progress,
        )
        self._last_row = (progress.frames, progress.tick())
        self._evaluation: dict[str, float] = {}
        self._result: dict[str, Any] | None = None

    def advance(self, before: int) -> None:
        """Report on a batch that began at frame ``before``."""
        cfg, progress = self._cfg, self._progress
        self._bar.update(progress.frames - before)
        interval = cfg.eval.interval or max(cfg.total_frames // 10, 1)
        evaluate = progress.frames >= cfg.total_frames or progress.crossed(interval, before)
        if not (evaluate or progress.crossed(cfg.log_interval, before)):
            return
        row = self.metrics.take()
        if evaluate:
            row |= self._evaluate()
        if self._mdp is not None:
            row["eval/optimality_gap"] = self._mdp.gap(policy_table(self._agent))
        frames, seconds = self._last_row
        self._last_row = (progress.frames, progress.tick())
        row["time/frames_per_second"] = (progress.frames - frames) / (progress.seconds - seconds)
        self._loggers.log(row, progress.frames)
        shown = self._evaluation.get("eval/return", row.get("train/return"))
        if shown is not None:
            self._bar.set_postfix({"return": f"{shown:.1f}"}, refresh=False)

    def _evaluate(self) -> dict[str, float]:
        returns = episode_returns(self._agent, self._env, self._cfg.eval)
        self._evaluation = {
            "eval/return": float(returns.mean()),
            "eval/return_std": float(returns.std(correction=0)),
        }
        return self._evaluation

    def finish(self) -> dict[str, Any]:
        """Write the learning curve and ``result.json``."""
        evaluation = self._evaluation or self._evaluate()
        self._result = {
            "frames": self._progress.frames,
            "eval_return": evaluation["eval/return"],
            "eval_return_std": evaluation["eval/return_std"],
            "seconds": self._progress.tick(),
        }
        if self._mdp is not None:
            self._result["optimality_gap"] = self._mdp.gap(policy_table(self._agent))
        ylabel, names = "return", {"training": "train/return", "evaluation": "eval/return"}
        if self._exact:
            ylabel, names = "optimality gap", {self._cfg.algo.name: "eval/optimality_gap"}
        curves = {label: self._folder.read_metric(name) for label, name in names.items()}
        groups = {label: [curve] for label, curve in curves.items() if curve}
        panels = {self._cfg.env.title: groups}
        save_curves(self._folder.path / "learning_curve.png", panels, f"{self._unit}s", ylabel)
        self._folder.write_result(self._result)
        return self._result

    def close(self) -> None:
        self._bar.close()
        self._loggers.close(self._result)
