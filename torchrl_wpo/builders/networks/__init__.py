"""The table of networks. Each has a file here and a file in ``conf/network``."""

from torchrl_wpo.builders.networks import mlp
from torchrl_wpo.builders.networks.record import Network

NETWORKS: dict[str, Network] = {
    "mlp": mlp.MLP,
}
