# RobustTDC, in control.

CartPole-v1:
  policy: LinearPolicy
  n_timesteps: !!float 5e5
  learning_rate: lin_0.1
  secondary_learning_rate: lin_0.005
  uncertainty_set: action
  contamination: 0.2
  exploration_final_eps: 0.2
  policy_kwargs:
    features: tiles
    features_kwargs:
      n_tiles: 6

MountainCar-v0:
  policy: LinearPolicy
  n_timesteps: !!float 1e6
  learning_rate: lin_0.3
  secondary_learning_rate: lin_0.005
  uncertainty_set: action
  contamination: 0.1
  exploration_final_eps: 0.1
  policy_kwargs:
    features: tiles
    features_kwargs:
      n_tiles: 12

Acrobot-v1:
  policy: LinearPolicy
  n_timesteps: !!float 1e6
  learning_rate: lin_0.6
  secondary_learning_rate: lin_0.001
  uncertainty_set: action
  contamination: 0.01
  # Every value starts above the truth, which explores by itself.
  exploration_initial_eps: 0.2
  exploration_final_eps: 0.0
  policy_kwargs:
    features: tiles
    features_kwargs:
      n_tilings: 32
      # Coarse in the sines and cosines, fine in the velocities.
      n_tiles: [2, 2, 2, 2, 12, 12]

FrozenLake-v1:
  policy: LinearPolicy
  n_timesteps: !!float 1e6
  learning_rate: lin_0.1
  secondary_learning_rate: lin_0.005
  uncertainty_set: action
  contamination: 0.1
  exploration_final_eps: 0.1

Taxi-v4:
  policy: LinearPolicy
  n_timesteps: !!float 1e6
  learning_rate: lin_0.3
  secondary_learning_rate: lin_0.005
  uncertainty_set: action
  contamination: 0.02
  exploration_final_eps: 0.1

sb3_robust/Inventory-v0:
  policy: LinearPolicy
  n_timesteps: !!float 1e6
  gamma: 0.95
  learning_rate: lin_0.05
  uncertainty_set: action
  contamination: 0.1
  exploration_final_eps: 0.1

sb3_robust/Reservoir-v0:
  policy: LinearPolicy
  n_timesteps: !!float 1e6
  learning_rate: lin_0.2
  uncertainty_set: action
  contamination: 0.2
  exploration_final_eps: 0.1
  policy_kwargs:
    features_kwargs:
      n_tilings: 8
      n_tiles: 4
