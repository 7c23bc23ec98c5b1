# RobustPPO. Many environments with short rollouts are what make it quick.

# Where the ranges are known: the parameter adversary, a history, and a critic that sees the draw.
sb3_robust/Drone-v0:
  policy: MlpPolicy
  n_timesteps: !!float 3e6
  n_envs: 128
  normalize: true
  n_steps: 32
  batch_size: 512
  n_epochs: 4
  learning_rate: lin_3e-3
  contamination: 0
  history: 4
  privileged_critic: true
  env_wrapper:
    - sb3_robust.robustness.DomainRandomization:
        adversary: 0.5
        ranges:
          mass: [0.7, 1.4]
          left_gain: [0.85, 1.1]
          right_gain: [0.85, 1.1]
          wind: [-1.5, 1.5]
          delay: [0, 2, int]

# Where they are not: the action adversary, on the nominal pole alone.
CartPole-v1:
  policy: MlpPolicy
  n_timesteps: !!float 1e6
  n_envs: 128
  normalize: true
  n_steps: 32
  batch_size: 512
  n_epochs: 4
  learning_rate: lin_3e-3
  contamination: 0.2

# It needs the extra mujoco. The foot's friction is 2, so the floor's acts only above that.
# Here plain randomization does as well: see docs/results/ppo.md.
Hopper-v5:
  policy: MlpPolicy
  n_timesteps: !!float 2e6
  n_envs: 32
  normalize: true
  n_steps: 128
  batch_size: 512
  n_epochs: 8
  learning_rate: lin_1e-3
  contamination: 0
  history: 2
  privileged_critic: true
  env_wrapper:
    - sb3_robust.robustness.DomainRandomization:
        adversary: 0.5
        ranges:
          body_mass.torso: [0.1, 3]
          geom_friction.floor: [2, 3]
