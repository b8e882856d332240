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
    npg: {envs: [CartPole-v1], overrides: algo=npg total_frames=40000}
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

# The rates are constant, so a run's curve also gives the result of a shorter run.
on_policy:
  seeds: 3
  overrides: total_frames=1000000 eval.interval=100000
  arms:
    npg:
      envs: &on_policy [HalfCheetah-v4, Hopper-v4, Walker2d-v4, Ant-v4, Humanoid-v4]
      overrides: algo=npg
    ppo: {envs: *on_policy, overrides: algo=ppo update.compile=true}

# A step's length goes with the root of its KL, so NPG's arms lie closer in length than PPO's.
step_sizes:
  seeds: 3
  overrides: total_frames=100000 eval.interval=100000
  arms:
    npg, a tenth: {envs: &sizes [HalfCheetah-v4], overrides: algo=npg algo.loss.max_kl=0.0003}
    npg, ten times: {envs: *sizes, overrides: algo=npg algo.loss.max_kl=0.03}
    ppo, a tenth: {envs: *sizes, overrides: algo=ppo update.compile=true algo.lr=3e-5}
    ppo, ten times: {envs: *sizes, overrides: algo=ppo update.compile=true algo.lr=3e-3}

trpo_short:
  seeds: 3
  arms:
    trpo:
      envs: [HalfCheetah-v4, Hopper-v4, Walker2d-v4, Ant-v4]
      overrides: algo=trpo total_frames=300000 eval.interval=50000

trpo:
  seeds: 3
  overrides: algo.recent_share=0 algo.epochs=1
  arms:
    trpo:
      envs: [HalfCheetah-v4, Hopper-v4, Walker2d-v4, Ant-v4]
      overrides: algo=trpo total_frames=1000000 eval.interval=50000

# With 17 actions, TRPO takes many exact steps on each batch. NPG can take the same.
humanoid:
  seeds: 2
  overrides: eval.interval=200000
  arms:
    trpo: {envs: [Humanoid-v4], overrides: algo=trpo total_frames=3000000}
    npg, exact:
      envs: [Humanoid-v4]
      overrides: algo=npg algo.loss.regression=npg total_frames=1600000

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
        - dm_control/hopper-stand
        - dm_control/dog-stand
      overrides: ""

sample_efficient:
  seeds: 2
  overrides: total_frames=100000 env.action_repeat=2
  arms:
    preset=sample_efficient:
      envs:
        - dm_control/cartpole-swingup_sparse
        - dm_control/cheetah-run
        - dm_control/finger-spin
        - dm_control/finger-turn_easy
        - dm_control/hopper-stand
        - dm_control/pendulum-swingup
        - dm_control/quadruped-run
        - dm_control/walker-run
      overrides: preset=sample_efficient

sparse:
  seeds: 3
  overrides: total_frames=100000 env.action_repeat=2
  arms:
    default:
      envs: &sparse [dm_control/pendulum-swingup, dm_control/cartpole-swingup_sparse]
      overrides: ""
    with the search: {envs: *sparse, overrides: algo.search_frames=auto}

mountain_car:
  seeds: 3
  overrides: total_frames=20000
  arms:
    default: {envs: [MountainCarContinuous-v0], overrides: ""}
    with the search: {envs: [MountainCarContinuous-v0], overrides: algo.search_frames=auto}

# It needs gymnasium-robotics 1.4.2, and so mujoco 3.3.7.
reach:
  seeds: 5
  overrides: >-
    total_frames=6000 eval.interval=2000 eval.episodes=20 algo.gamma=0.95 algo.actor_hidden=[64,64]
    algo.critic_hidden=[64,64] algo.hindsight=false
  arms:
    default: {envs: &reach ["gymnasium_robotics:FetchReach-v4"], overrides: ""}
    with the search: {envs: *reach, overrides: algo.search_frames=auto}

huge_rewards:
  seeds: 3
  overrides: total_frames=10000 eval.interval=500 eval.env.wrappers=[]
  arms:
    three rewards of −10,000:
      envs: [Pendulum-v1]
      overrides: env.wrappers=[benchmarks.huge_rewards.HugeRewards]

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
    algo.many_actions=1e6 algo.loss.ensemble=min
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
    total_frames=4000 eval.interval=500 eval.episodes=50 algo.actor_hidden=[64,64]
    algo.critic_hidden=[64,64]
  arms:
    sac: {envs: &peaks ["benchmarks.peaks:Peaks-v0"], overrides: algo=sac}
    wpo mixture: {envs: *peaks, overrides: policy=mixture}
    wpo mixture reweight: {envs: *peaks, overrides: policy=mixture algo.loss.reweight=1}

# WPO as Pfau et al. ran it. The default has as many frames in the suites above.
paper:
  seeds: 1
  overrides: preset=paper
  arms:
    preset=paper: {envs: [Pendulum-v1], overrides: ""}
    preset=paper, longer:
      envs: [Hopper-v4]
      overrides: total_frames=40000
    preset=paper, repeated:
      envs: [dm_control/cartpole-swingup]
      overrides: total_frames=40000 env.action_repeat=2
    few samples:
      envs: [Hopper-v4]
      overrides: >-
        total_frames=40000 eval.interval=4000 algo.loss.bootstrap=mean algo.loss.bootstrap_samples=1
        algo.loss.num_samples=2
    few samples, four times the updates:
      envs: [Hopper-v4]
      overrides: >-
        total_frames=40000 eval.interval=4000 algo.updates_per_step=1 algo.loss.bootstrap=mean
        algo.loss.bootstrap_samples=1 algo.loss.num_samples=2

# Does the control variate let fewer samples do? Only the named keys differ.
paper_samples:
  seeds: 3
  overrides: preset=paper total_frames=6000 eval.interval=500
  arms:
    20 samples: {envs: [Pendulum-v1], overrides: algo.loss.control_variate=false}
    8 samples:
      envs: [Pendulum-v1]
      overrides: algo.loss.num_samples=8 algo.loss.control_variate=false
    8 samples, control variate:
      envs: [Pendulum-v1]
      overrides: algo.loss.num_samples=8 algo.loss.control_variate=true

# Hybrid actions, on the task of Masson et al. It needs hybrid-platform.
platform:
  seeds: 5
  overrides: total_frames=5000 eval.interval=1000 eval.episodes=30
  arms:
    wpo: {envs: &platform ["gym_platform:Platform-v0"], overrides: ""}
    sac, choice as scores:
      envs: *platform
      overrides: algo=sac env.wrappers=[benchmarks.choice_as_scores.ChoiceAsScores]

# A maze with loops, and so with several routes to a goal. It needs gymnasium-robotics.
maze:
  seeds: 5
  overrides: total_frames=90000 env.action_repeat=10 eval.interval=30000 eval.episodes=30
  arms:
    wpo, mixture:
      envs: &maze ["gymnasium_robotics:PointMaze_MediumDense-v3"]
      overrides: policy=mixture
    sac: {envs: *maze, overrides: algo=sac}
