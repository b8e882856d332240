# Mean returns at 100,000 frames, from the result files of the GitHub repositories
# DAVIAN-Robotics/SimbaV2, danielpalenicek/xqc, Holiday-Robot/FlashSAC and dmksjfl/DR.Q.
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
sample_efficient:
  BRO:
    dm_control/cartpole-swingup_sparse: 797
    dm_control/cheetah-run: 531
    dm_control/finger-spin: 979
    dm_control/finger-turn_easy: 633
    dm_control/hopper-stand: 862
    dm_control/pendulum-swingup: 819
    dm_control/quadruped-run: 693
    dm_control/walker-run: 672
  SimbaV2:
    dm_control/cartpole-swingup_sparse: 558
    dm_control/cheetah-run: 602
    dm_control/finger-spin: 745
    dm_control/finger-turn_easy: 662
    dm_control/hopper-stand: 507
    dm_control/pendulum-swingup: 826
    dm_control/quadruped-run: 813
    dm_control/walker-run: 693
  DR.Q:
    dm_control/cartpole-swingup_sparse: 392
    dm_control/cheetah-run: 638
    dm_control/finger-spin: 819
    dm_control/finger-turn_easy: 301
    dm_control/hopper-stand: 347
    dm_control/pendulum-swingup: 680
    dm_control/quadruped-run: 845
    dm_control/walker-run: 610
