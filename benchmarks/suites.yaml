# Each suite trains every arm on each of its environments, with seeds from 0. A suite's own
# overrides go before those of each arm.
pendulum:
  seeds: 5
  arms:
    default: {envs: [Pendulum-v1], overrides: ""}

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
  overrides: algo.center_values=false algo.recent_share=0
  arms:
    trpo:
      envs: [HalfCheetah-v4, Hopper-v4, Walker2d-v4, Ant-v4, Humanoid-v4]
      overrides: algo=trpo total_frames=1000000 eval.interval=50000
    npg: {envs: [HalfCheetah-v4], overrides: algo=npg total_frames=1000000 eval.interval=50000}

trpo_short:
  seeds: 3
  arms:
    trpo:
      envs: [HalfCheetah-v4, Hopper-v4, Walker2d-v4, Ant-v4]
      overrides: algo=trpo total_frames=300000 eval.interval=50000

mujoco:
  seeds: 3
  arms:
    wpo:
      envs: [Humanoid-v4, Ant-v4, Hopper-v4, Walker2d-v4, HalfCheetah-v4]
      overrides: total_frames=100000

dm_control:
  seeds: 3
  overrides: total_frames=100000 env.action_repeat=2
  arms:
    wpo:
      envs:
        - dm_control/cartpole-swingup
        - dm_control/finger-spin
        - dm_control/walker-run
        - dm_control/cheetah-run
      overrides: ""

dm_control_hard:
  seeds: 3
  overrides: total_frames=100000 env.action_repeat=2
  arms:
    wpo:
      envs:
        - dm_control/pendulum-swingup
        - dm_control/cartpole-swingup_sparse
        - dm_control/hopper-stand
        - dm_control/dog-stand
      overrides: ""

sparse:
  seeds: 3
  arms:
    wpo: {envs: [MountainCarContinuous-v0], overrides: total_frames=20000}

unbounded:
  seeds: 3
  arms:
    unbounded action: {envs: [Pendulum-v1], overrides: "env.wrappers=[gymnasium.wrappers.ClipAction]"}

hybrid:
  seeds: 3
  arms:
    direction and strength:
      envs: [Pendulum-v1]
      overrides: total_frames=10000 env.wrappers=[benchmarks.split_action.SplitAction]

# Where does WPO's step, or a covariance, beat SAC with a diagonal Gaussian? Only the named keys differ.
coupled:
  seeds: 5
  overrides: >-
    algo.many_actions=1e6 algo.loss.ensemble=min algo.reward_rules=extremes
    total_frames=60000 eval.interval=5000
  arms:
    sac:
      envs: &coupled [Humanoid-v4, dm_control/dog-stand, "myosuite:myoHandReachRandom-v0"]
      overrides: algo=sac
    sac cholesky: {envs: *coupled, overrides: algo=sac policy=cholesky policy.max_condition=10}
    wpo cholesky: {envs: *coupled, overrides: policy=cholesky policy.max_condition=10}

# Can a mixture find the best of several peaks, where a Gaussian settles on a wide one?
peaks:
  seeds: 5
  overrides: >-
    algo.reward_rules=extremes
    total_frames=4000 eval.interval=500 eval.episodes=50 algo.actor_hidden=[64,64]
    algo.critic_hidden=[64,64]
  arms:
    sac: {envs: &peaks ["benchmarks.peaks:Peaks-v0"], overrides: algo=sac}
    wpo mixture: {envs: *peaks, overrides: policy=mixture}
    wpo mixture reweight: {envs: *peaks, overrides: policy=mixture algo.loss.reweight=1}
