"""The table of algorithms. Each has a file here and a file in ``conf/algo``."""

from torchrl_wpo.builders.algorithms import log_linear, npg, ppo, sac, wpo
from torchrl_wpo.builders.algorithms.record import Algorithm

ALGORITHMS: dict[str, Algorithm] = {
    "wpo": wpo.WPO,
    "trpo": npg.NPG,
    "npg": npg.NPG,
    "sac": sac.SAC,
    "ppo": ppo.PPO,
    "log_linear_npg": log_linear.LOG_LINEAR_NPG,
    "q_npg": log_linear.Q_NPG,
}
