"""
What ``-optimize`` searches.

A trial is scored by its return in the unshifted environment, where robustness only costs. So R and the set are left as
the config has them, and so is gamma: under ``global``, a higher gamma undoes R's shorter horizon.
"""

from typing import Any

import optuna

_STEP_SIZES = ("learning_rate", "secondary_learning_rate")


def to_hyperparameters(sampled_params: dict[str, Any]) -> dict[str, Any]:
    """A trial's parameters, as a config would write them."""
    hyperparameters = dict(sampled_params)
    step_rule = hyperparameters.pop("step_rule")
    if step_rule == "visits":
        hyperparameters["learning_rate"] = None
    elif step_rule == "linear":
        hyperparameters.update({name: f"lin_{sampled_params[name]}" for name in _STEP_SIZES if name in sampled_params})
    return hyperparameters


def _suggest_exploration(trial: optuna.Trial) -> None:
    trial.suggest_float("exploration_fraction", 0.1, 0.9)
    trial.suggest_float("exploration_final_eps", 0.0, 0.3)


def sample_q_learning(trial: optuna.Trial, *_unused: object) -> dict[str, Any]:
    if trial.suggest_categorical("step_rule", ["visits", "linear", "constant"]) == "visits":
        trial.suggest_float("visit_decay", 0.5, 1.0)
    else:
        trial.suggest_float("learning_rate", 0.01, 1.0, log=True)
    _suggest_exploration(trial)
    return to_hyperparameters(trial.params)


def sample_tdc(trial: optuna.Trial, *_unused: object) -> dict[str, Any]:
    trial.suggest_categorical("step_rule", ["linear", "constant"])
    trial.suggest_float("learning_rate", 0.01, 1.0, log=True)
    trial.suggest_float("secondary_learning_rate", 1e-4, 0.1, log=True)
    trial.suggest_float("regularization", 0.1, 3.0, log=True)
    _suggest_exploration(trial)
    return to_hyperparameters(trial.params)


def sample_dqn(trial: optuna.Trial, *_unused: object) -> dict[str, Any]:
    trial.suggest_categorical("step_rule", ["linear", "constant"])
    trial.suggest_float("learning_rate", 1e-4, 5e-3, log=True)
    trial.suggest_categorical("batch_size", [32, 64, 128, 256])
    trial.suggest_int("target_update_interval", 10, 2000, log=True)
    _suggest_exploration(trial)
    return to_hyperparameters(trial.params)


def sample_sac(trial: optuna.Trial, *_unused: object) -> dict[str, Any]:
    trial.suggest_categorical("step_rule", ["linear", "constant"])
    trial.suggest_float("learning_rate", 1e-4, 5e-3, log=True)
    trial.suggest_categorical("batch_size", [64, 128, 256, 512])
    trial.suggest_float("tau", 0.002, 0.05, log=True)
    return to_hyperparameters(trial.params)


def sample_ppo(trial: optuna.Trial, *_unused: object) -> dict[str, Any]:
    trial.suggest_categorical("step_rule", ["linear", "constant"])
    trial.suggest_float("learning_rate", 1e-4, 5e-3, log=True)
    trial.suggest_categorical("n_epochs", [2, 4, 8])
    trial.suggest_float("gae_lambda", 0.8, 0.99)
    trial.suggest_float("clip_range", 0.1, 0.4)
    trial.suggest_float("ent_coef", 1e-6, 0.02, log=True)
    return to_hyperparameters(trial.params)


SAMPLERS = {
    "robust_q": sample_q_learning,
    "robust_tdc": sample_tdc,
    "robust_dqn": sample_dqn,
    "robust_sac": sample_sac,
    "robust_ppo": sample_ppo,
}
