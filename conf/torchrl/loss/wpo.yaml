# For TorchRL's SAC trainer config. Add any other keyword of WPOLoss with +loss.NAME=VALUE.
_target_: torchrl_wpo.trainers.torchrl_configs.make_wpo_loss
actor_network: null
qvalue_network: null
_convert_: all # lists and mappings reach the loss as Python's own
gamma: null
num_samples: 1
antithetic: false
control_variate: false
velocity: identity
transport: latent
fisher: distribution
