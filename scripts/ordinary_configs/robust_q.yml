# The best settings without robustness, where tune_zoo.py found other ones than the zoo's.

CartPole-v1:
  n_timesteps: 5e5
  learning_rate: lin_0.2
  contamination: 0
  exploration_final_eps: 0.2
  policy_kwargs:
    bins: [6, 8, 16, 16]
    low: [-2.4, null, -0.21, null]
    high: [2.4, null, 0.21, null]
