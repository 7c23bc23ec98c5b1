"""Makes an entry of a zoo config mean what its writer meant."""

import ast
import re
from typing import Any

from sb3_robust.base.robust_model import RobustModel
from sb3_robust.common import validation

# YAML 1.1 wants a dot and a signed exponent, and reads 1e-2 and 1.0e5 as text.
_EXPONENT_FORM = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")
_WRAPPING_KEYS = ("env_wrapper", "vec_env_wrapper", "monitor_kwargs", "normalize", "frame_stack")
_ZOO_KEYS = ("policy", "n_timesteps", "n_envs", "env_kwargs", "callback", "ranges", *_WRAPPING_KEYS)
_READ_AS_PYTHON = ("policy_kwargs", "replay_buffer_class", "replay_buffer_kwargs", "monitor_kwargs", "normalize")
_SET_BY_FLAGS = {"seed": "--seed", "verbose": "--verbose", "device": "--device", "tensorboard_log": "-tb"}


def _with_numbers(value: object) -> Any:
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_numbers(item) for item in value]
    if isinstance(value, str) and _EXPONENT_FORM.fullmatch(value):
        return float(value)
    return value


def _check_python(key: str, text: str) -> None:
    """The zoo's own error would name neither the key nor the text."""
    try:
        ast.parse(text.strip(), mode="eval")
    except SyntaxError as error:
        raise ValueError(f"The zoo reads {key} as Python, and cannot read {text!r:.100}: {error.msg}.") from None


def clean_entry(algorithm: type[RobustModel], entry: dict[str, Any]) -> dict[str, Any]:
    """A checked copy of ``entry`` that the zoo can process."""
    if clash := next((key for key in entry if key in _SET_BY_FLAGS), None):
        raise ValueError(f"The zoo sets {clash} itself. Remove it from the config, and use {_SET_BY_FLAGS[clash]}.")
    keywords = [key for key in algorithm.keywords() if key not in _SET_BY_FLAGS]
    if "action_noise" in keywords:  # The zoo makes it from these two.
        keywords += ["noise_type", "noise_std"]
    validation.reject_unknown(f"A config for {algorithm.algorithm_name}", entry, [*keywords, *_ZOO_KEYS])
    # The zoo crashes where one of the keys that it reads itself is left empty.
    given = {key: value for key, value in entry.items() if value is not None or key not in _ZOO_KEYS}
    entry = {"policy": next(iter(algorithm.policy_aliases)), **_with_numbers(given)}
    for key in _READ_AS_PYTHON:
        if isinstance(entry.get(key), str):
            _check_python(key, entry[key])
    for key in ("n_timesteps", "n_envs"):
        if key in entry:
            entry[key] = validation.whole_number(key, entry[key])
    env_kwargs = entry.get("env_kwargs", {})
    if not isinstance(env_kwargs, dict):
        raise TypeError(f"env_kwargs must be 'name: value' lines indented below it, not {env_kwargs!r}.")
    if (limit := env_kwargs.get("max_episode_steps")) is not None:
        env_kwargs["max_episode_steps"] = validation.whole_number("max_episode_steps", limit, -1)
    return entry
