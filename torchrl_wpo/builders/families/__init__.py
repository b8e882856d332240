"""The table of policy families. Each has a file here and a file in ``conf/policy``."""

from torchrl_wpo.builders.families import beta, cholesky, custom, gaussian, low_rank, mixture
from torchrl_wpo.builders.families.record import Family

FAMILIES: dict[str, Family] = {
    "auto": gaussian.AUTO,
    "gaussian": gaussian.GAUSSIAN,
    "cholesky": cholesky.CHOLESKY,
    "low_rank": low_rank.LOW_RANK,
    "mixture": mixture.MIXTURE,
    "beta": beta.BETA,
    "custom": custom.CUSTOM,
}
