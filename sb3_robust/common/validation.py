"""Checks on what users pass. Numbers may come as text, since YAML reads ``1e-2`` as a string."""

import difflib
import inspect
import math
from collections.abc import Callable, Collection, Iterable
from numbers import Real
from typing import Any

import numpy as np

MAX_ENTRIES = 100_000_000
PROBABILITY_SLACK = 1e-6

_NO_REPLAY = "there is no replay buffer, and each transition is learned from once, as it happens"
_NO_NETWORK = "there is no neural network or optimizer"
_OF_A_NETWORK = ("net_arch", "activation_fn", "optimizer_class", "optimizer_kwargs", "features_extractor_class")
_DQN_ONLY = {
    **dict.fromkeys(("buffer_size", "batch_size", "learning_starts", "train_freq", "gradient_steps"), _NO_REPLAY),
    **dict.fromkeys(("replay_buffer_class", "replay_buffer_kwargs", "optimize_memory_usage", "n_steps"), _NO_REPLAY),
    **dict.fromkeys(("tau", "target_update_interval", "max_grad_norm", *_OF_A_NETWORK), _NO_NETWORK),
}


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """``value`` as a finite float in ``[low, high]``."""
    try:
        if isinstance(value, bool):
            raise TypeError
        result = float(value)
    except OverflowError:
        result = math.inf
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} must be a number, written like 0.1 or 1e-2, not {value!r}.") from None
    if not (math.isfinite(result) and low <= result <= high):
        if high < math.inf:
            wanted = f" in [{low:g}, {high:g}]"
        else:
            wanted = f" of at least {low:g}" if low > -math.inf else ""
        raise ValueError(f"{name} must be a finite number{wanted}, not {value!r}.")
    return result


def fraction(name: str, value: object) -> float:
    return number(name, value, 0.0, 1.0)


def positive_or_none(name: str, value: object) -> float | None:
    if value is None:
        return None
    result = number(name, value)
    if result <= 0:
        raise ValueError(f"{name} must be above 0, or None to do without, not {value!r}.")
    return result


def whole_number(name: str, value: object, low: int = 1, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Real | str | np.ndarray):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    result = number(name, value, low, high)
    if not result.is_integer():
        raise ValueError(f"{name} must be a whole number, not {value!r}.")
    if isinstance(value, int | np.integer):
        return int(value)
    return int(result)


def flag_or_none(name: str, value: object) -> bool | None:
    if value is not None and not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True, False or None, not {value!r}.")
    return None if value is None else bool(value)


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def float_array(name: str, value: object) -> np.ndarray:
    """A float64 copy of ``value``."""
    try:
        return np.array(value, dtype=np.float64, order="C")
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a rectangular array of numbers, not {value!r:.80}.") from None


def finite_array(name: str, value: object, shape: tuple[int, ...] | None = None) -> np.ndarray:
    array = float_array(name, value)
    if shape is not None and array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {array.shape}.")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, but holds NaN or infinity.")
    return array


def probabilities(name: str, value: object, shape: tuple[int, ...]) -> np.ndarray:
    """An array whose last axis holds distributions."""
    array = finite_array(name, value, shape)
    if (array < 0).any() or (np.abs(array.sum(axis=-1) - 1) > PROBABILITY_SLACK).any():
        raise ValueError(f"{name} must hold probabilities: none negative, and each row summing to 1.")
    return array / array.sum(axis=-1, keepdims=True)


def check_size(what: str, n_entries: int, hint: str) -> None:
    """Refuse an array before it is allocated."""
    if n_entries > MAX_ENTRIES:
        if n_entries < 10**15:
            size = f"{n_entries:,}"
        else:
            size = f"about 1e{int(math.log10(n_entries))}"
        raise ValueError(f"{what} is too large: {size} entries, where the limit is {MAX_ENTRIES:,}. {hint}")


def keywords_of(function: Callable[..., Any]) -> list[str]:
    """The public arguments of ``function`` that have a default."""
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.default is not each.empty and not each.name.startswith("_")]


def reject_unknown(owner: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name in known:
            continue
        has_network = "batch_size" in known
        close = difflib.get_close_matches(str(name), known, n=1)
        if has_network and name in _OF_A_NETWORK:
            hint = "Put it into policy_kwargs."
        elif name in _DQN_ONLY and not has_network:
            hint = f"That is one of DQN's. Remove it: {_DQN_ONLY[name]}. RobustDQN takes it."
        elif close:
            hint = f"Did you mean {close[0]!r}?"
        else:
            hint = "Remove it."
        raise TypeError(f"{owner} does not take {name!r}. {hint} It takes: {', '.join(known) or 'nothing'}.")


def feature_matrix(value: object, n_states: int) -> np.ndarray:
    matrix = finite_array("features", value)
    if matrix.ndim != 2 or matrix.shape[0] != n_states or matrix.size == 0:
        raise ValueError(f"features must have shape ({n_states}, d), a row for each state, not {matrix.shape}.")
    return matrix


class FixedOnceBuilt:
    """A model's attribute that is built into its policy, so that a later assignment could not take effect."""

    def __init__(self, hint: str) -> None:
        self._cure = hint

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, model: object, value: object) -> None:
        if hasattr(model, "policy"):
            raise ValueError(f"{self._name} cannot change once the model is built. {self._cure}")
        vars(model)[self._name] = value
