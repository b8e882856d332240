"""``policy=custom``: a head and a distribution that the user names by their import paths."""

from torchrl_wpo._errors import RunError, locate
from torchrl_wpo.builders.families.record import Family, Parts
from torchrl_wpo.config.schema import Policy
from torchrl_wpo.envs.actions import ActionWriter


class Custom(Policy):
    def imports(self) -> dict[str, str | None]:
        return {"head": self.head, "distribution": self.distribution}


def _make(cfg: Custom, actions: ActionWriter, off_policy: bool) -> Parts:
    if not (cfg.head and cfg.distribution and cfg.parameters):
        raise RunError(
            "policy=custom needs policy.head, policy.distribution and policy.parameters."
        )
    head = locate("policy.head", cfg.head)(actions.size)
    return Parts(head, cfg.parameters, locate("policy.distribution", cfg.distribution))


CUSTOM = Family(_make, Custom, gaussian=None, diagonal=True, capturable=False)
