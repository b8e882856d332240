# Each suite trains every arm on each of its environments, with seeds from 0. A suite's own
# overrides go before those of each arm.
pendulum:
  seeds: 5
  arms:
    default: {envs: [Pendulum-v1], overrides: ""}

families_pendulum:
  seeds: 3
  arms:
    cholesky: {envs: [Pendulum-v1], overrides: policy=cholesky}
    mixture: {envs: [Pendulum-v1], overrides: policy=mixture}

families:
  seeds: 3
  overrides: &regression >-
    algo.loss.loss_function=l2 algo.loss.alpha_init=0.1 algo.tau=0.01 algo.batch_size=256
    algo.actor_interval=1 algo.replay_recency=0 algo.averaging_steps=0
  arms:
    diagonal: {envs: [HalfCheetah-v4], overrides: total_frames=50000}
    cholesky: {envs: [HalfCheetah-v4], overrides: total_frames=50000 policy=cholesky}
    mixture: {envs: [HalfCheetah-v4], overrides: total_frames=50000 policy=mixture}

cartpole:
  seeds: 5
  arms:
    trpo: {envs: [CartPole-v1], overrides: algo=trpo total_frames=40000}
    log_linear_npg: {envs: [CartPole-v1], overrides: algo=log_linear_npg}

exact:
  seeds: 1
  arms:
    q_npg:
      envs: [FrozenLake8x8-v1, Taxi-v4, CliffWalking-v1]
      overrides: algo=q_npg algo.exact=true

frozen_lake:
  seeds: 5
  arms:
    q_npg: {envs: [FrozenLake-v1], overrides: algo=q_npg total_frames=2000000}
    log_linear_npg: {envs: [FrozenLake-v1], overrides: algo=log_linear_npg}

trpo:
  seeds: 3
  arms:
    trpo:
      envs: [HalfCheetah-v4, Hopper-v4, Walker2d-v4]
      overrides: algo=trpo total_frames=1000000 eval.interval=50000
    npg: {envs: [HalfCheetah-v4], overrides: algo=npg total_frames=1000000 eval.interval=50000}

estimators:
  seeds: 2
  overrides: *regression
  arms:
    antithetic:
      envs: [HalfCheetah-v4]
      overrides: total_frames=50000 algo.loss.num_samples=2 algo.loss.antithetic=true

mujoco:
  seeds: 3
  arms:
    wpo:
      envs: &five [Humanoid-v4, Ant-v4, Hopper-v4, Walker2d-v4, HalfCheetah-v4]
      overrides: total_frames=100000
    sac: {envs: *five, overrides: total_frames=100000 algo=sac}

# Each arm changes one thing. The tables set it beside the mujoco suite's curves, at the same frame.
ablation:
  seeds: 3
  overrides: total_frames=30000 eval.interval=10000
  arms:
    cholesky: {envs: &cheetah [HalfCheetah-v4], overrides: policy=cholesky}
    cube_root: {envs: *cheetah, overrides: algo.loss.velocity=cube_root}
    four_samples: {envs: *cheetah, overrides: algo.loss.num_samples=4 algo.loss.antithetic=true}
    kl:
      envs: *cheetah
      overrides: >-
        algo.loss.entropy_bonus=false algo.loss.kl_mean_weight=0.035 algo.loss.kl_scale_weight=500
    one_step: {envs: *cheetah, overrides: algo.n_steps=1}
    untuned: {envs: *cheetah, overrides: update.compile=false update.bfloat16=false}

ablation_humanoid:
  seeds: 3
  overrides: total_frames=100000
  arms:
    cholesky: {envs: [Humanoid-v4], overrides: policy=cholesky}

dm_control:
  seeds: 1
  arms:
    wpo:
      envs: [dm_control/cartpole-swingup, dm_control/walker-walk]
      overrides: total_frames=30000 env.action_repeat=2 eval.interval=15000
