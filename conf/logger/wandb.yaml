backend: wandb
project: ${oc.env:WANDB_PROJECT,torchrl_wpo}
entity: null # null is WANDB_ENTITY, or your default
group: null # null is WANDB_RUN_GROUP, or the experiment's name
name: null # null is WANDB_NAME, or EXPERIMENT-ALGO-ENV-SEED
tags: [] # none is WANDB_TAGS
offline: false # WANDB_MODE=offline does the same
artifact: false # log the exported policy as an artifact at the end
