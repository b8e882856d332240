"""The table of policy families. Each has a file here and a file in ``conf/policy``."""

from torchrl_wpo.builders.families import beta, cholesky, custom, gaussian, mixture
from torchrl_wpo.builders.families.record import Family

FAMILIES: dict[str, Family] = {
    "auto": gaussian.AUTO,
    "gaussian": gaussian.GAUSSIAN,
    "cholesky": cholesky.CHOLESKY,
    "mixture": mixture.MIXTURE,
    "beta": beta.BETA,
    "custom": custom.CUSTOM,
}
