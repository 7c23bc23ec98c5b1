"""Reads the table of an environment, through its wrappers."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, cast

import gymnasium as gym
import numpy as np
from gymnasium.envs.toy_text import TaxiEnv
from numpy.typing import ArrayLike

from sb3_robust.common.classes import class_path, has_own_methods, inherits_from
from sb3_robust.common.masks import parse_masks
from sb3_robust.common.spaces import Actions
from sb3_robust.envs.perturbation import ActionPerturbation, Perturbation
from sb3_robust.envs.table_env import TableEnv, TableView, labels_of, read_table, why_no_table
from sb3_robust.envs.wrappers import CHECKERS, TIME_LIMITS, layers_of, time_limit_of
from sb3_robust.kernels.tables.checks import normalised
from sb3_robust.kernels.tables.layout import Labels, TransitionTable

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

_ONLY_WATCHING = (
    *CHECKERS,
    *TIME_LIMITS,
    "stable_baselines3.common.monitor.Monitor",
    "gymnasium.wrappers.common.RecordEpisodeStatistics",
    "sb3_contrib.common.wrappers.action_masker.ActionMasker",
)


class EnvTable(NamedTuple):
    """What was read from an environment."""

    table: TransitionTable
    labels: Labels
    time_limit: int | None
    knows_of_masks: bool
    """Whether the caller or the environment said anything of action masks."""


def _ask_in_every_state(core: gym.Env, n_states: int, action_masks: Callable[[], ArrayLike]) -> list[np.ndarray]:
    """A toy-text environment keeps its state in ``s``, so each state is put there in turn."""
    toy_text = cast(TaxiEnv, core)
    before = vars(toy_text).get("s", 0)
    masks = []
    try:
        for state in range(n_states):
            toy_text.s = state
            masks.append(np.array(action_masks()))
    finally:
        toy_text.s = before
    return masks


def _masks_by_state(env: gym.Env, n_states: int, from_info: bool) -> list[np.ndarray] | None:
    core = env.unwrapped
    if env.has_wrapper_attr("action_masks"):
        action_masks = env.get_wrapper_attr("action_masks")
        if getattr(action_masks, "__func__", None) is TableEnv.action_masks:
            return None  # They are in the table.
        return _ask_in_every_state(core, n_states, action_masks)
    if not from_info:
        return None
    if not isinstance(core, TaxiEnv):
        raise ValueError(f"use_masking=True needs action masks, and {type(core).__name__} has none. Leave it out.")
    return [core.action_mask(state) for state in range(n_states)]


def _with_masks(table: TransitionTable, masks: list[np.ndarray] | None, actions: Actions) -> TransitionTable:
    if masks is None:
        return table
    # A state with no legal action can only be a terminal one, whose rows stay.
    filled = []
    for mask in masks:
        if not np.any(mask):
            mask = np.ones(np.shape(mask))
        filled.append(mask)
    legal = parse_masks(filled, actions, len(masks))
    return table.with_entries(table.entries().where(legal.ravel()[table.pairs()]))


def _single_env(source: "str | gym.Env | VecEnv") -> gym.Env:
    if isinstance(source, str):
        return gym.make(source)
    # By name, since importing SB3 would load torch.
    if not inherits_from(source, "stable_baselines3.common.vec_env.base_vec_env.VecEnv"):
        return cast(gym.Env, source)
    if class_path(source) != "stable_baselines3.common.vec_env.dummy_vec_env.DummyVecEnv":
        raise ValueError(f"The table cannot be read through a {type(source).__name__}. Pass the environment.")
    return cast("DummyVecEnv", source).envs[0]


def _keeps_to_the_table(wrapper: gym.Wrapper) -> bool:
    if isinstance(wrapper, Perturbation):
        return wrapper.is_as_written() and not has_own_methods(wrapper)
    return class_path(wrapper) in _ONLY_WATCHING and not has_own_methods(wrapper)


def table_from_env(source: "str | gym.Env | VecEnv", use_masking: bool | None) -> EnvTable:
    env = _single_env(source)
    *wrappers, core = layers_of(env)
    reason = why_no_table(core)
    if reason:
        raise ValueError(f"{reason}. If you know its table, write it down with FiniteMDP.from_arrays or from_table.")
    for layer in wrappers:
        if not _keeps_to_the_table(layer):
            raise ValueError(
                f"The wrapper {type(layer).__name__} may depart from the environment's table. "
                "If it does not, pass env.unwrapped."
            )
    table = read_table(core)
    if not isinstance(core.P, TableView):
        table = normalised(table)
    if use_masking is not False:
        slips = [layer for layer in wrappers if isinstance(layer, ActionPerturbation)]
        from_info = bool(use_masking) or any(layer.use_masking for layer in slips)
        masks = _masks_by_state(env, table.n_states, from_info)
        table = _with_masks(table, masks, Actions(core.action_space))
    for layer in reversed(wrappers):
        if isinstance(layer, Perturbation):
            table = layer.perturb_table(table)
    knows_of_masks = use_masking is not None or env.has_wrapper_attr("action_masks")
    return EnvTable(table, labels_of(core), time_limit_of(env), knows_of_masks)
