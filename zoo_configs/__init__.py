"""The packaged rl-zoo configs, installed as ``sb3_robust.zoo_configs``."""
