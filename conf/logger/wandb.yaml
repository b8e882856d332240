backend: wandb
project: torchrl_wpo
entity: null
group: null
name: null # null is ALGO-ENV-SEED
tags: []
offline: false # WANDB_MODE=offline does the same
