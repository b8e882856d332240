# Mean returns at 100,000 frames, from the result files of the GitHub repositories
# DAVIAN-Robotics/SimbaV2, danielpalenicek/xqc and Holiday-Robot/FlashSAC.
mujoco:
  SAC: {HalfCheetah-v4: 6156, Hopper-v4: 1103, Walker2d-v4: 690, Ant-v4: 747, Humanoid-v4: 632}
  XQC: {HalfCheetah-v4: 8597, Hopper-v4: 2828, Walker2d-v4: 3612, Ant-v4: 3018, Humanoid-v4: 3265}
  FlashSAC: {HalfCheetah-v4: 9815, Hopper-v4: 2121, Walker2d-v4: 3299, Ant-v4: 3196, Humanoid-v4: 6138}
dm_control:
  SAC:
    dm_control/cartpole-swingup: 861
    dm_control/finger-spin: 475
    dm_control/walker-run: 111
    dm_control/cheetah-run: 178
  XQC:
    dm_control/cartpole-swingup: 869
    dm_control/finger-spin: 637
    dm_control/walker-run: 661
    dm_control/cheetah-run: 722
