"""One run of a sweep. It may be in another process or on another machine, so it touches no file."""

import argparse
import copy
import hashlib
import io
import json
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any, NamedTuple

import cloudpickle
from rl_zoo3 import ALGOS
from rl_zoo3.exp_manager import ExperimentManager

from sb3_robust.planning import episode_return
from sb3_robust.zoo import register
from sb3_robust.zoo.shifts import Shift, curve_of, policy_to_score, table_of, unshifted_env_maker


@dataclass(frozen=True)
class Run:
    algo: str
    env_id: str
    entry: dict[str, Any]
    """The zoo config's entry, with this run's set and R."""
    seed: int
    shifts: list[Shift]
    n_eval_episodes: int
    gym_packages: list[str]

    @property
    def variant(self) -> tuple[str, float]:
        """The set and R. With R = 0, all sets are the same."""
        contamination = self.entry.get("contamination", 0.0)
        return (self.entry["uncertainty_set"] if contamination else "none"), contamination

    @cached_property
    def name(self) -> str:
        """It changes with every setting, so that a kept result is never taken for another run's."""
        # A Python config may hold arrays and functions, whose repr is cut short or holds an address.
        settings = json.dumps(vars(self), sort_keys=True, default=lambda value: cloudpickle.dumps(value).hex())
        digest = hashlib.sha256(settings.encode()).hexdigest()
        uncertainty_set, contamination = self.variant
        return f"{uncertainty_set}_{contamination:g}_seed{self.seed}_{digest[:10]}"


class Outcome(NamedTuple):
    name: str
    error: str | None
    files: dict[str, bytes]
    """By suffix. The scores, as "json", come last, since they mark the run as finished."""


def build(run: Run) -> tuple[Any, int, list[Any]]:
    """The untrained model, its number of steps and its callbacks, as ``train`` would make them."""
    register()
    for package in run.gym_packages:
        import_module(package)
    manager = ExperimentManager(argparse.Namespace(), run.algo, run.env_id, "", seed=run.seed, verbose=0)
    processed = manager._preprocess_hyperparams(copy.deepcopy(run.entry))
    hyperparameters, manager.env_wrapper, callbacks, manager.vec_env_wrapper = processed
    env = manager.create_envs(manager.n_envs, no_log=True)
    hyperparameters = manager._preprocess_action_noise(hyperparameters, {}, env)
    return ALGOS[run.algo](env=env, seed=run.seed, device="cpu", **hyperparameters), manager.n_timesteps, callbacks


def _score(model: Any, run: Run, shift: Shift) -> dict[str, Any]:
    make_env = unshifted_env_maker(run.env_id, run.entry)
    tables = [table_of(shift.perturbation(make_env(), level)) for level in shift.levels]
    exact = [episode_return(table, policy_to_score(model)) for table in tables if table and table.max_episode_steps]
    if len(exact) == len(tables):
        return {"returns": exact, "n_capped": [0] * len(exact)}
    curve = curve_of(model, make_env, shift, run.n_eval_episodes, run.seed)
    return {"returns": curve.means.tolist(), "n_capped": curve.n_capped.tolist()}


def perform(run: Run) -> Outcome:
    try:
        model, n_timesteps, callbacks = build(run)
        with closing(model.get_env()):
            model.learn(n_timesteps, callback=callbacks)
            scores = {shift.name: _score(model, run, shift) for shift in run.shifts}
        saved = io.BytesIO()
        model.save(saved)
        files = {"zip": saved.getvalue()}
        if normalizer := model.get_vec_normalize_env():
            files["vecnormalize.pkl"] = cloudpickle.dumps(normalizer)
    except Exception as error:  # Whatever one run does, the others go on.
        return Outcome(run.name, f"{type(error).__name__}: {error}", {})
    return Outcome(run.name, None, {**files, "json": json.dumps(scores).encode()})
