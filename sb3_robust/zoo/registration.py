"""Registers the algorithms with rl-zoo, and mends what its ExperimentManager would get wrong for them."""

import functools
from collections import OrderedDict
from importlib.resources import files
from pathlib import Path
from typing import Any

import rl_zoo3
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER

from sb3_robust import RobustQLearning, RobustTDC
from sb3_robust.zoo import search_spaces
from sb3_robust.zoo.config import clean_entry

ALGORITHMS: dict[str, Any] = {"robust_q": RobustQLearning, "robust_tdc": RobustTDC}
_SAMPLERS = {"robust_q": search_spaces.sample_q_learning, "robust_tdc": search_spaces.sample_tdc}


@functools.cache
def install() -> None:
    rl_zoo3.ALGOS.update(ALGORITHMS)
    HYPERPARAMS_SAMPLER.update(_SAMPLERS)
    HYPERPARAMS_CONVERTER.update(dict.fromkeys(ALGORITHMS, search_spaces.to_hyperparameters))
    # The zoo's scripts import the class by name, so a subclass would not reach them.
    _replace_for_our_algorithms("read_hyperparameters", _read_hyperparameters)
    _replace_for_our_algorithms("_preprocess_hyperparams", _preprocess_hyperparams)
    _replace_for_our_algorithms("_load_pretrained_agent", _load_pretrained_agent)
    _replace_for_our_algorithms("_create_sampler", _create_sampler)


def _replace_for_our_algorithms(name: str, replacement: Any) -> None:
    original = getattr(ExperimentManager, name)

    @functools.wraps(original)
    def method(manager: ExperimentManager, *arguments: Any) -> Any:
        if manager.algo in ALGORITHMS:
            return replacement(manager, functools.partial(original, manager), *arguments)
        return original(manager, *arguments)

    setattr(ExperimentManager, name, method)


def _read_hyperparameters(manager: Any, original: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    config = Path(manager.config)
    if config.parent.name == "hyperparams" and config.parent.parent in Path(rl_zoo3.__file__).parents:
        manager.config = str(files("sb3_robust.zoo_configs") / f"{manager.algo}.yml")
    if manager.trial_id is not None:
        # Loaded here because the zoo takes trial 0 for no trial.
        if not (manager.storage and manager.study_name):
            raise ValueError("--trial-id needs the study: give --storage and --study-name too.")
        try:
            tuned = manager.load_trial(manager.storage, manager.study_name, manager.trial_id)
        except LookupError:
            raise ValueError(f"There is no trial {manager.trial_id} of a study {manager.study_name!r} there.") from None
        manager.custom_hyperparams, manager.trial_id = {**tuned, **(manager.custom_hyperparams or {})}, None

    # The zoo would let the flag's keywords replace the config's, and so drop a time limit.
    from_flag, manager.env_kwargs = manager.env_kwargs, {}
    entry = clean_entry(ALGORITHMS[manager.algo], _read_entry(manager, original))
    manager.env_kwargs = {**entry.pop("env_kwargs", {}), **from_flag}
    manager.eval_env_kwargs = {**manager.env_kwargs, **(manager._eval_env_kwargs_args or {})}
    if manager.env_kwargs:
        entry["env_kwargs"] = dict(manager.env_kwargs)
        manager.args.env_kwargs = dict(manager.env_kwargs)  # record_video reads them from the saved arguments alone.
    if manager.n_timesteps > 0:
        entry["n_timesteps"] = manager.n_timesteps
    elif "n_timesteps" not in entry:
        raise ValueError(f"The entry for {manager.env_name.gym_id} has no n_timesteps. Add it, or pass -n.")
    return entry, OrderedDict(sorted(entry.items()))


def _read_entry(manager: Any, original: Any) -> dict[str, Any]:
    env_id, suffix = manager.env_name.gym_id, Path(manager.config).suffix
    if Path(manager.config).is_file() and suffix not in (".yml", ".yaml", ".py"):
        raise ValueError(
            f"The zoo knows a config by its ending. Rename {manager.config} to end in .yml, in lower case."
        )
    try:
        return original()[0]
    except (AttributeError, TypeError):
        if suffix not in (".yml", ".yaml"):
            raise
        raise ValueError(f"{manager.config} must hold '{env_id}:', with 'name: value' lines indented below.") from None
    except ValueError as error:
        if not str(error).startswith("Hyperparameters not found"):
            raise ValueError(f"{manager.config} cannot be read: {error}. Is it saved as UTF-8?") from error
        raise ValueError(
            f"{manager.config} has no entry for {env_id}. Write one in a YAML file, and pass that with --conf-file."
        ) from None


def _preprocess_hyperparams(manager: Any, original: Any, entry: dict[str, Any]) -> Any:
    """The algorithms read ``learning_rate`` themselves: the zoo crashes on None, and takes any name_0.1 for lin_0.1."""
    rate = {"learning_rate": entry.pop("learning_rate")} if "learning_rate" in entry else {}
    hyperparameters, *rest = original(entry)
    return {**hyperparameters, **rate}, *rest


def _load_pretrained_agent(manager: Any, original: Any, hyperparameters: dict[str, Any], env: Any) -> Any:
    policy_kwargs = hyperparameters.get("policy_kwargs")  # The zoo drops them without a word.
    model = original(hyperparameters, env)
    model._check_same_policy_kwargs(policy_kwargs)
    return model


def _create_sampler(manager: Any, original: Any, *arguments: Any) -> Any:
    sampler = original(*arguments)
    if manager.storage is not None:
        sampler.reseed_rng()  # Workers that share a seed would repeat each other's trials.
    return sampler
