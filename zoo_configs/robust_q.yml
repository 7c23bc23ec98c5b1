# RobustQLearning. With no learning_rate, the step size falls with each pair's visits.

FrozenLake-v1:
  policy: TabularPolicy
  n_timesteps: !!float 5e5
  uncertainty_set: action
  contamination: 0.1

FrozenLake8x8-v1:
  policy: TabularPolicy
  n_timesteps: !!float 5e6
  # Actions differ little here, so smaller steps than the default's tell them apart sooner.
  visit_horizon: 1
  visit_decay: 0.6
  uncertainty_set: action
  contamination: 0.1

# The cliffs have no time limit of their own, and evaluation would never end.
CliffWalking-v1:
  policy: TabularPolicy
  n_timesteps: !!float 1e6
  uncertainty_set: adjacent
  contamination: 0.1
  env_kwargs:
    max_episode_steps: 200

CliffWalkingSlippery-v1:
  policy: TabularPolicy
  n_timesteps: !!float 2e6
  uncertainty_set: adjacent
  contamination: 0.02
  env_kwargs:
    max_episode_steps: 200

Taxi-v4:
  policy: TabularPolicy
  n_timesteps: !!float 1e6
  uncertainty_set: action
  contamination: 0.02

Blackjack-v1:
  policy: TabularPolicy
  n_timesteps: !!float 5e5
  gamma: 1.0
  visit_decay: 0.9
  # A hand lasts a step or two.
  visit_horizon: 1
  uncertainty_set: action
  contamination: 0.02
  exploration_final_eps: 0.5

CartPole-v1:
  policy: TabularPolicy
  n_timesteps: !!float 5e5
  learning_rate: lin_0.5
  uncertainty_set: action
  contamination: 0.3
  policy_kwargs:
    bins: [6, 8, 16, 16]
    # Where an episode ends. The space's own bounds are twice as wide.
    low: [-2.4, null, -0.21, null]
    high: [2.4, null, 0.21, null]

MountainCar-v0:
  policy: TabularPolicy
  n_timesteps: !!float 2e6
  learning_rate: lin_0.7
  gamma: 0.995
  uncertainty_set: action
  contamination: 0.02
  exploration_initial_eps: 0.3
  exploration_final_eps: 0.2
  policy_kwargs:
    bins: [30, 60]

sb3_robust/Inventory-v0:
  policy: TabularPolicy
  n_timesteps: !!float 2e6
  gamma: 0.95
  learning_rate: lin_0.1
  uncertainty_set: chi_square
  radius: 0.2

sb3_robust/Reservoir-v0:
  policy: TabularPolicy
  n_timesteps: !!float 2e6
  learning_rate: lin_0.2
  uncertainty_set: action
  contamination: 0.2
  policy_kwargs:
    bins: [15, 6]
