"""
rl-zoo's ExperimentManager, mended for this package's algorithms. The zoo's own only get their
normalisation statistics saved with them.

With ``playback``, this is all that knows the zoo's private methods.
"""

import copy
from collections import OrderedDict
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import gymnasium as gym
import rl_zoo3
import yaml
from rl_zoo3 import exp_manager
from rl_zoo3.callbacks import TrialEvalCallback
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import (
    BaseCallback,
    CallbackList,
    CheckpointCallback,
    EvalCallback,
    EveryNTimesteps,
)
from stable_baselines3.common.vec_env import VecEnv

from sb3_robust.base.parallel_envs import ParallelEnvs
from sb3_robust.base.robust_model import RobustModel
from sb3_robust.base.saving import saving
from sb3_robust.base.wrapping import with_wrapping_recorded, wrapping_of
from sb3_robust.common.classes import replaced
from sb3_robust.common.processes import checked_n_jobs
from sb3_robust.dqn import RobustDQN
from sb3_robust.envs.legal_actions import InfoMasks, MaskSource, mask_source
from sb3_robust.kernels.sets import overridden
from sb3_robust.perturbations.ranges import RangesByName
from sb3_robust.ppo import RobustPPO
from sb3_robust.ppo.own_envs import counts_for, randomize_in_place, randomized
from sb3_robust.q_learning import RobustQLearning
from sb3_robust.sac import RobustSAC
from sb3_robust.tdc import RobustTDC
from sb3_robust.zoo.config import clean_entry
from sb3_robust.zoo.environments import share_any_adversary, unshifted_env_maker, wrap_in_ranges

ALGORITHMS: dict[str, type[RobustModel]] = {
    "robust_q": RobustQLearning,
    "robust_tdc": RobustTDC,
    "robust_dqn": RobustDQN,
    "robust_sac": RobustSAC,
    "robust_ppo": RobustPPO,
}

_STEPS_WITH_RANGES = 1_000_000


class MaskableTrialEvalCallback(TrialEvalCallback, MaskableEvalCallback):
    """Reports to Optuna what sb3-contrib's evaluation scores."""


class _Save(BaseCallback):
    """Saves a model with the statistics of its moment. The zoo would keep only the last ones."""

    def __init__(self, folder: str, name: str) -> None:
        super().__init__()
        self._folder = folder
        self._name = name

    def _on_step(self) -> bool:
        with saving(self.model, Path(self._folder, self._name.format(steps=self.num_timesteps))) as file:
            self.model.save(file)
        return True


class RobustExperimentManager(exp_manager.ExperimentManager):
    _use_masking: bool | None = None
    _ranges: RangesByName | None = None
    _n_processes = 1

    @property
    def _is_ours(self) -> bool:
        return self.algo in ALGORITHMS

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        if not self._is_ours:
            return super().read_hyperparameters()
        config = Path(self.config)
        is_built_in = config.parent.name == "hyperparams" and config.parent.parent in Path(rl_zoo3.__file__).parents
        if is_built_in:
            self.config = str(files("sb3_robust.zoo_configs") / f"{self.algo}.yml")
        flags = {**self._tuned_settings(), **(self.custom_hyperparams or {})}

        # The zoo would let the flag's keywords replace the config's, and so drop a time limit.
        from_flag = self.env_kwargs
        self.env_kwargs = {}
        self.custom_hyperparams = None
        if is_built_in and self.algo == "robust_ppo" and "ranges" in flags:
            entry = self._built_in_entry_for_ranges(from_flag)
        else:
            entry = self._read_entry()
        entry = clean_entry(ALGORITHMS[self.algo], overridden(entry, flags))
        self.custom_hyperparams = flags
        if flags:
            print(f"Overridden by flags: {flags}")
        self.env_kwargs = {**entry.pop("env_kwargs", {}), **from_flag}
        self.eval_env_kwargs = {**self.env_kwargs, **(self._eval_env_kwargs_args or {})}
        if self.env_kwargs:
            entry["env_kwargs"] = dict(self.env_kwargs)
            self.args.env_kwargs = dict(self.env_kwargs)  # record_video reads them from the saved arguments alone.
        if self.n_timesteps > 0:
            entry["n_timesteps"] = self.n_timesteps
        elif "n_timesteps" not in entry:
            raise ValueError(f"The entry for {self.env_name.gym_id} has no n_timesteps. Add it, or pass -n.")
        return entry, OrderedDict(sorted(entry.items()))

    def _tuned_settings(self) -> dict[str, Any]:
        """Loaded here because the zoo takes trial 0 for no trial."""
        trial_id = self.trial_id
        self.trial_id = None
        if trial_id is None:
            return {}
        if not (self.storage and self.study_name):
            raise ValueError("--trial-id needs the study: give --storage and --study-name too.")
        try:
            return self.load_trial(self.storage, self.study_name, trial_id)
        except LookupError:
            raise ValueError(f"There is no trial {trial_id} of a study {self.study_name!r} there.") from None

    def _built_in_entry_for_ranges(self, env_kwargs: dict[str, Any]) -> dict[str, Any]:
        """RobustPPO's own defaults, unless the built-in config has settings that were chosen for ranges."""
        entry = yaml.safe_load(Path(self.config).read_text()).get(self.env_name.gym_id, {})
        if "ranges" in entry:
            return entry
        with gym.make(self.env_name.gym_id, **env_kwargs) as env:
            is_dict = isinstance(env.observation_space, gym.spaces.Dict)
        return {"policy": "MultiInputPolicy" if is_dict else "MlpPolicy", "n_timesteps": _STEPS_WITH_RANGES}

    def _read_entry(self) -> dict[str, Any]:
        env_id = self.env_name.gym_id
        path = Path(self.config)
        if path.suffix in (".yml", ".yaml"):
            try:
                with open(path, encoding="utf-8") as file:
                    entries = yaml.safe_load(file)
            except UnicodeError as error:
                raise ValueError(f"{path} cannot be read: {error}. Is it saved as UTF-8?") from None
            fallbacks = ("atari", "default") if self._is_atari else ("default",)
            names = [name for name in (env_id, *fallbacks) if name in (entries or ())]
            if isinstance(entries, dict) and not names:
                raise ValueError(
                    f"{path} has no entry for {env_id}. Write one in a YAML file, and pass that with --conf-file."
                )
            if not (isinstance(entries, dict) and isinstance(entries[names[0]], dict)):
                raise ValueError(f"{path} must hold '{env_id}:', with 'name: value' lines indented below.")
        elif path.is_file() and path.suffix != ".py":
            raise ValueError(f"The zoo knows a config by its ending. Rename {path} to end in .yml, in lower case.")
        return super().read_hyperparameters()[0]

    def _preprocess_hyperparams(self, hyperparams: dict[str, Any]) -> Any:
        own = {}
        if self.algo == "robust_ppo":
            self._place_envs(hyperparams)
            if hyperparams.get("normalize") is False:  # The zoo takes this key for itself.
                own["normalize"] = False
        else:
            wrap_in_ranges(hyperparams)
        share_any_adversary(hyperparams)
        if not self._is_ours:
            return super()._preprocess_hyperparams(hyperparams)
        takes_masks = "use_masking" in ALGORITHMS[self.algo].keywords()
        self._use_masking = hyperparams.get("use_masking") if takes_masks else False
        # The algorithms read learning_rate themselves: the zoo crashes on None, and takes any name_0.1 for lin_0.1.
        if "learning_rate" in hyperparams:
            own["learning_rate"] = hyperparams.pop("learning_rate")
        settings, *rest = super()._preprocess_hyperparams(hyperparams)
        return settings | own, *rest

    def _place_envs(self, entry: dict[str, Any]) -> None:
        """The zoo makes RobustPPO's environments, so it makes as many as the model would, in as many processes."""
        self._ranges = entry.get("ranges")
        n_jobs = checked_n_jobs(entry.pop("n_jobs", 1))
        if self._ranges is None and n_jobs == 1:
            return
        make_env = unshifted_env_maker(self.env_name.gym_id, entry)
        n_envs = entry.get("n_envs", n_jobs if self._ranges is None else None)
        entry["n_envs"], self._n_processes = counts_for(
            lambda: randomized(make_env(), self._ranges, 0.0), n_envs, n_jobs
        )

    def _load_pretrained_agent(self, hyperparams: dict[str, Any], env: VecEnv) -> Any:
        policy_kwargs = hyperparams.get("policy_kwargs")  # The zoo drops them without a word.
        model: Any = super()._load_pretrained_agent(hyperparams, env)
        if self._is_ours:
            model.check_same_policy_kwargs(policy_kwargs)
        return model

    def _create_sampler(self, sampler_method: str) -> Any:
        sampler = super()._create_sampler(sampler_method)
        if self._is_ours and self.storage is not None:
            sampler.reseed_rng()  # Workers that share a seed would repeat each other's trials.
        return sampler

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        if eval_env and self._ranges:
            env = super().create_envs(n_envs, eval_env, no_log)
            randomize_in_place(env, self._ranges, 0.0)
            return env
        if not eval_env and self._n_processes > 1:
            in_processes = partial(ParallelEnvs, n_jobs=self._n_processes)
            with replaced(self, "vec_env_class", in_processes), replaced(self, "vec_env_kwargs", {}):
                return super().create_envs(n_envs, eval_env, no_log)
        if not (self._is_ours and eval_env and self._use_masking):
            return super().create_envs(n_envs, eval_env, no_log)
        wrap = self.env_wrapper or _unchanged

        def with_masks(env: gym.Env) -> gym.Env:
            env = wrap(env)
            if mask_source(env, True) is MaskSource.INFO:
                return InfoMasks(env)
            return env

        with replaced(self, "env_wrapper", with_masks):
            return super().create_envs(n_envs, eval_env, no_log)

    def _evaluating_with(self, plain: type, maskable: type) -> Any:
        """The zoo names its evaluation callbacks in the middle of long methods, so the name is lent for the call."""

        def make(env: VecEnv, *arguments: object, **named: object) -> Any:
            source = None
            if self._is_ours:
                source = mask_source(env, self._use_masking)
            must_pass_masks = source in (MaskSource.METHOD, MaskSource.INFO)
            return (maskable if must_pass_masks else plain)(env, *arguments, **named)

        return replaced(exp_manager, plain.__name__, make)

    def create_callbacks(self) -> None:
        with self._evaluating_with(EvalCallback, MaskableEvalCallback):
            super().create_callbacks()
        for place, callback in enumerate(self.callbacks):
            if type(callback) is CheckpointCallback and callback.save_path == self.save_path and not self._is_ours:
                save = _Save(self.save_path, "rl_model_{steps}_steps.zip")
                self.callbacks[place] = EveryNTimesteps(callback.save_freq * self.n_envs, save)
            elif isinstance(callback, EvalCallback) and callback.best_model_save_path == self.save_path:
                zoos_own: Any = callback.callback_on_new_best
                callback.callback_on_new_best = CallbackList([_Save(self.save_path, "best_model.zip"), zoos_own])
                callback.best_model_save_path = None

    def learn(self, model: BaseAlgorithm) -> None:
        wrapping_of(model)  # This starts to watch the wrappers of unknown kind.
        super().learn(model)

    def save_trained_model(self, model: BaseAlgorithm) -> None:
        with with_wrapping_recorded(model):
            super().save_trained_model(model)

    def hyperparameters_optimization(self) -> None:
        with self._evaluating_with(TrialEvalCallback, MaskableTrialEvalCallback):
            super().hyperparameters_optimization()

    def untrained_model(self, entry: dict[str, Any], outermost: Any = None) -> tuple[Any, list[Any]]:
        """
        The model of an entry and its callbacks, as ``train`` would make them, with no file written.

        :param outermost: One more wrapper for each environment.
        """
        settings, wrap, callbacks, self.vec_env_wrapper = self._preprocess_hyperparams(copy.deepcopy(entry))
        if outermost:
            self.env_wrapper = lambda env: outermost((wrap or _unchanged)(env))
        else:
            self.env_wrapper = wrap
        env = self.create_envs(1 if self.algo == "ars" else self.n_envs, no_log=True)
        settings = self._preprocess_action_noise(settings, {}, env)
        return rl_zoo3.ALGOS[self.algo](env=env, seed=self.seed, device="cpu", **settings), callbacks


def _unchanged(env: gym.Env) -> gym.Env:
    return env
