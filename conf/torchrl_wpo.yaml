defaults:
  - _self_
  - algo: wpo
  - policy: auto
  - network: auto
  - logger: csv
  - collector: local
  - preset: null # or fast, sample_efficient, many_envs or paper
  - override hydra/job_logging: none

# A size that is auto follows the algorithm and the number of copies. A run saves the number.
total_frames: auto # environment steps, repeats included, rounded up to a batch
seed: 0
device: auto # cuda if there is one, else cpu
resume: null # a run's folder, in which to go on
init_from: null # a run's folder, from whose networks and normalisers a new run starts
demonstrations: null # an .npz, or a Minari data set's id or folder; half of each batch is theirs
summary: true # print what the run is as it starts, and say when it compiles
progress: true # show the progress bar
callbacks: null # import paths, or {_target_: IMPORT_PATH, KEYWORD: VALUE}; in a list, or by name
log_interval: auto # frames between two rows of metrics

env:
  name: Pendulum-v1 # a Gymnasium id, MODULE:ID, dm_control/DOMAIN-TASK, or an MDP's FILE.npz
  factory: null # the import path of a callable that makes an environment or a batched simulator
  kwargs: {} # add one with +env.kwargs.NAME=VALUE
  action_repeat: 1
  num_envs: ??? # in each worker; each algo sets it
  observations: null # the names of the arrays that the actor reads; null is all, or its own group
  critic_observations: null # those that the critic reads; null is the actor's, or its own group
  wrappers: [] # Gymnasium wrappers, then TorchRL transforms, as {_target_: IMPORT_PATH, KEYWORD: VALUE}
  frame_stack: 1 # the networks see this many of the latest observations
  pixels: false # dm_control: true renders 84×84 pictures for the actor, or give their side
  info: [] # keys of info to log, as train/KEY and eval/KEY; success needs no naming
  from_python: false # fit sets this for an environment that no config can name

update: # auto, true or false; for the algos that step with Adam
  compile: auto # wpo and sac, from 10,000 updates (100,000 on CUDA), if there is a compiler
  cuda_graph: auto # wpo and sac, on CUDA
  bfloat16: auto # wpo and sac, on a CPU that has the instructions

eval:
  interval: auto # frames; null is a tenth of total_frames, and so is auto unless that costs too much
  episodes: 10 # 0 turns evaluation off
  max_steps: auto # ends an episode; auto is the environment's own limit, or else the next key
  steps_without_limit: auto # 10,000, or fewer in a short run
  share_env: auto # evaluate in the training environments; auto does so where a copy is costly or impossible
  seed: 1000000 # apart from the run's, so that every run meets the same episodes
  metric: return # it chooses the best checkpoint, and a sweep's job returns it
  direction: auto # maximize or minimize; auto minimises only return_std and optimality_gap
  video: false # film the first episode of each evaluation
  env: # the task on which a policy is evaluated; null is as in training
    name: null
    factory: null
    kwargs: {} # add one with +eval.env.kwargs.NAME=VALUE
    wrappers: null
    from_python: false

stop:
  eval_return: null # end the run once an evaluation reaches this return
  seconds: null # end the run after this much training, its earlier parts included

checkpoint:
  interval: auto # frames; a run also saves at its start, at its end and on a signal
  keep: 3

hydra:
  output_subdir: null # Hydra would overwrite an existing run's files before we can refuse
  run:
    dir: ${wpo.if:${resume},.,outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  help:
    header: Train a policy with WPO, NPG, TRPO or a baseline.
