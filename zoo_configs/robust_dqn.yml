# RobustDQN. The step size falls to 0, so that the last model is a settled one.

CartPole-v1:
  policy: MlpPolicy
  n_timesteps: !!float 5e4
  contamination: 0.2
  learning_rate: lin_2.3e-3
  batch_size: 128
  buffer_size: 100000
  learning_starts: 1000
  target_update_interval: 10
  train_freq: 128
  gradient_steps: 64
  exploration_fraction: 0.16
  exploration_final_eps: 0.1
  policy_kwargs: "dict(net_arch=[128, 128], optimizer_kwargs=dict(fused=True))"

Acrobot-v1:
  policy: MlpPolicy
  n_timesteps: !!float 1e5
  n_envs: 16
  contamination: 0.02
  learning_rate: lin_2e-3
  batch_size: 64
  buffer_size: 30000
  learning_starts: 1000
  target_update_interval: 128
  train_freq: 1
  gradient_steps: 4
  exploration_fraction: 0.15
  exploration_final_eps: 0.1
  policy_kwargs: "dict(net_arch=[128, 128], optimizer_kwargs=dict(fused=True))"

# One environment: with 16 side by side, as above, it seldom finds the goal.
MountainCar-v0:
  policy: MlpPolicy
  n_timesteps: !!float 1.5e5
  contamination: 0.02
  learning_rate: lin_4e-3
  batch_size: 128
  buffer_size: 10000
  learning_starts: 1000
  gamma: 0.98
  target_update_interval: 600
  train_freq: 16
  gradient_steps: 8
  exploration_fraction: 0.2
  exploration_final_eps: 0.07
  policy_kwargs: "dict(net_arch=[128, 128], optimizer_kwargs=dict(fused=True))"

# Needs the extra box2d. A larger buffer keeps so many early steps that the lander learns to hover.
LunarLander-v3:
  policy: MlpPolicy
  n_timesteps: !!float 2e5
  n_envs: 16
  contamination: 0.05
  learning_rate: lin_2e-3
  batch_size: 64
  buffer_size: 50000
  learning_starts: 1000
  gamma: 0.995
  target_update_interval: 128
  train_freq: 1
  gradient_steps: 4
  exploration_fraction: 0.15
  exploration_final_eps: 0.1
  policy_kwargs: "dict(net_arch=[256, 256], optimizer_kwargs=dict(fused=True))"
