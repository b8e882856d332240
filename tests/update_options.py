"""The settings under which a compiled or a captured update is compared with an eager one."""

from commands import TINY

# Six batches of 16 frames, each followed by one whole update. The action has two numbers.
FEW_ROWS = [
    *TINY,
    "env.factory=batched_envs.Drift",
    "total_frames=96",
    "algo.frames_per_batch=16",
    "algo.warmup_frames=0",
    "algo.updates_per_step=0.0625",
    "algo.actor_interval=1",
    "update.bfloat16=false",
    "eval.interval=1e6",
    "eval.max_steps=1",
]
FAMILIES = [
    "policy=gaussian",
    "policy=cholesky",
    "policy=low_rank",
    "policy=mixture",
    "policy=beta",
    "policy=gaussian +env.kwargs.bounded=false",
    "policy=cholesky +env.kwargs.bounded=false policy.limit=entries",
    "policy=mixture +env.kwargs.bounded=false",
]
LOSS_OPTIONS = {
    "per state": [
        "algo.loss.control_variate=true",
        "algo.loss.num_samples=6",
        "algo.loss.antithetic=true",
        "algo.loss.velocity=radial",
    ],
    "over the weights": ["algo.loss.fisher=parameters", "algo.loss.cg_iterations=2"],
}
