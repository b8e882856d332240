"""What a run says of itself as it starts, and what it records of its choices."""

from pathlib import Path
from typing import Any

from torchrl_wpo.config.algorithms import NPGConfig
from torchrl_wpo.config.schema import Config
from torchrl_wpo.runs.environments import RunEnvs
from torchrl_wpo.trainers.learners.base import Learner


def summary(cfg: Config, learner: Learner, folder: Path) -> str:
    agent, update, weights = learner.agent, learner.update, learner.loss.named_parameters()
    actor = sum(weight.numel() for weight in agent.parameters())
    critic = sum(x.numel() for name, x in weights if name.startswith(("qvalue_net", "critic_net")))
    seen = [", ".join(map(str, view.observations.fields)) for view in agent.views]
    rows = {
        "environment": cfg.env.title,
        "observation": "; the critic reads ".join(seen),
        "action": str(agent.observations.spaces.action),
        "networks": f"algo={cfg.algo.name} policy={cfg.policy.name} network={cfg.network.name}, "
        f"with {actor:,} weights in the actor and {critic:,} in the critic",
        "device": str(learner.device),
        "precision": "bfloat16" if getattr(update, "bfloat16", False) else "float32",
        "compiled": "yes" if getattr(update, "compiles", False) else "no",
    }
    if isinstance(algo := cfg.algo, NPGConfig):
        size = min(algo.batch_size or algo.frames_per_batch, algo.frames_per_batch)
        rows["updates"] = f"algo.epochs={algo.epochs}, with a natural step for every {size:,} rows"
    rows["folder"] = str(folder)
    return "\n".join(f"{name:<12} {text}" for name, text in rows.items())


def choices(cfg: Config, learner: Learner, envs: RunEnvs) -> dict[str, Any]:
    """What each key that may be ``auto`` has come to. The saved config keeps the word itself."""
    update, agent = learner.update, learner.agent
    switches = {"compile": "compiles", "cuda_graph": "captures", "bfloat16": "bfloat16"}
    usual = {
        "policy": "gaussian" if agent.actions.dimensions else "categorical",
        "network": "cnn" if agent.observations.image_fields else "mlp",
    }
    names = {key: getattr(cfg, key).name for key in usual}
    return {
        "device": str(learner.device),
        "update": {key: getattr(update, name, False) for key, name in switches.items()},
        **{key: usual[key] if name == "auto" else name for key, name in names.items()},
        "algo": learner.chosen,
        "eval": {
            "max_steps": (envs.judge or envs.own_task).episodes().max_steps,
            "share_env": bool(envs.shared),
        },
    }
