defaults:
  - _self_
  - override hydra/job_logging: none

run: null # a run's folder
checkpoint: last # or best, the one with the highest evaluation
episodes: null # null is the run's own eval.episodes, or 10 if that is 0
seed: null # null is the run's own eval.seed
video: false # true writes video.mp4 in the run's folder, or give a path
export: false # true writes policy.pt2 in the run's folder, or give a path that ends in .pt2 or .onnx
float32: false # an ONNX file holds no float64, even if the task's arrays are
wandb: null # send the video to the run in W&B; null does so if the run logged there
trust: false # execute the code that the run names, or holds in a pickle

hydra:
  output_subdir: null
  run:
    dir: .
  help:
    header: Evaluate, film or export a trained policy.
