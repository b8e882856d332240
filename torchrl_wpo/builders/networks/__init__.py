"""The table of networks. Each has a file here and a file in ``conf/network``."""

from torchrl_wpo.builders.networks import encoded, mlp
from torchrl_wpo.builders.networks.record import Network

NETWORKS: dict[str, Network] = {
    "auto": encoded.AUTO,
    "mlp": mlp.MLP,
    "cnn": encoded.CNN,
    "lstm": encoded.LSTM,
    "gru": encoded.GRU,
    "custom": encoded.CUSTOM,
}
