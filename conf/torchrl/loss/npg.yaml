# For TorchRL's PPO trainer config. Add any other keyword of NPGLoss with +loss.NAME=VALUE.
_target_: torchrl_wpo.trainers.torchrl_configs.make_npg_loss
actor_network: null
critic_network: null
_convert_: all # lists and mappings reach the loss as Python's own
gamma: null
max_kl: 0.01
damping: 0.1
cg_iterations: 10
clip_epsilon: auto
