# The best settings without robustness, where tune_zoo.py found other ones than the zoo's.

CartPole-v1:
  n_timesteps: 5e5
  learning_rate: lin_0.2
  secondary_learning_rate: lin_0.005
  contamination: 0
  exploration_final_eps: 0.0
  policy_kwargs:
    features_kwargs: {n_tilings: 8, n_tiles: 3}

MountainCar-v0:
  n_timesteps: 1e6
  learning_rate: lin_0.1
  secondary_learning_rate: lin_0.005
  contamination: 0
  exploration_final_eps: 0.2
  policy_kwargs:
    features_kwargs: {n_tilings: 16, n_tiles: 8}
