# RobustPPO. With ranges, its own defaults apply to all that an entry leaves out.

sb3_robust/Drone-v0:
  n_timesteps: !!float 1e6
  ranges:
    mass: [0.7, 1.4]
    left_gain: [0.85, 1.1]
    right_gain: [0.85, 1.1]
    wind: [-1.5, 1.5]
    delay: [0, 2, int]

# Where the ranges are not known: the action adversary, on the nominal pole alone. At 0.2, seeds differ widely.
CartPole-v1:
  n_timesteps: !!float 1e6
  n_envs: 128
  n_steps: 32
  batch_size: 512
  n_epochs: 4
  learning_rate: lin_3e-3
  contamination: 0.3

# It needs the extra mujoco. The foot's friction is 2, so the floor's acts only above that.
Hopper-v5:
  n_timesteps: !!float 4e6
  n_envs: 64
  n_epochs: 5
  learning_rate: lin_1e-3
  gamma: 0.995
  ent_coef: 0.005
  parameter_adversary: 0.8
  ranges:
    body_mass.torso: [0.1, 3]
    geom_friction.floor: [2, 3]
