"""Reads the table of an environment, through its wrappers."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.toy_text import TaxiEnv

from sb3_robust.common.classes import class_path, has_own_methods, inherits_from
from sb3_robust.common.masks import parse_masks
from sb3_robust.common.spaces import Actions
from sb3_robust.envs.perturbation import ActionPerturbation, Perturbation
from sb3_robust.envs.table_env import TableEnv, TableView, labels_of, read_table, why_no_table
from sb3_robust.envs.wrappers import CHECKERS, TIME_LIMITS, layers_of, time_limit_of
from sb3_robust.tables.checks import normalised
from sb3_robust.tables.layout import Labels, TransitionTable

_ONLY_WATCHING = (
    *CHECKERS,
    *TIME_LIMITS,
    "stable_baselines3.common.monitor.Monitor",
    "gymnasium.wrappers.common.RecordEpisodeStatistics",
    "sb3_contrib.common.wrappers.action_masker.ActionMasker",
)


def _masks_by_state(env: gym.Env, n_states: int, from_info: bool) -> list[Any] | None:
    core: Any = env.unwrapped
    if env.has_wrapper_attr("action_masks"):
        read = env.get_wrapper_attr("action_masks")
        if getattr(read, "__func__", None) is TableEnv.action_masks:
            return None  # They are in the table.
        before, masks = vars(core).get("s", 0), []
        try:
            for core.s in range(n_states):
                masks.append(np.array(read()))
        finally:
            core.s = before
        return masks
    if from_info and not isinstance(core, TaxiEnv):
        raise ValueError(f"use_masking=True needs action masks, and {type(core).__name__} has none. Leave it out.")
    return [core.action_mask(state) for state in range(n_states)] if from_info else None


def _with_masks(table: TransitionTable, masks: list[Any] | None, actions: Actions) -> TransitionTable:
    if masks is None:
        return table
    # A state with no legal action can only be a terminal one, whose rows stay.
    legal = parse_masks([mask if np.any(mask) else np.ones(np.shape(mask)) for mask in masks], actions, len(masks))
    return table.with_entries(table.entries().where(legal.ravel()[table.pairs()]))


def table_from_env(source: Any, use_masking: bool | None) -> tuple[TransitionTable, Labels, int | None, bool]:
    """The table, its labels, its time limit, and whether anything was said of masks."""
    if inherits_from(source, "stable_baselines3.common.vec_env.base_vec_env.VecEnv"):
        if class_path(source) != "stable_baselines3.common.vec_env.dummy_vec_env.DummyVecEnv":
            raise ValueError(f"The table cannot be read through a {type(source).__name__}. Pass the environment.")
        source = source.envs[0]
    env = gym.make(source) if isinstance(source, str) else source
    *wrappers, core = layers_of(env)
    reason = why_no_table(core)
    if reason:
        raise ValueError(f"{reason}. If you know its table, write it down with FiniteMDP.from_arrays or from_table.")
    for layer in wrappers:
        is_known = layer.is_as_written() if isinstance(layer, Perturbation) else class_path(layer) in _ONLY_WATCHING
        if not is_known or has_own_methods(layer):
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
        table = _with_masks(table, _masks_by_state(env, table.n_states, from_info), Actions(core.action_space))
    for layer in reversed(wrappers):
        if isinstance(layer, Perturbation):
            table = layer.perturb_table(table)
    return table, labels_of(core), time_limit_of(env), use_masking is not None or env.has_wrapper_attr("action_masks")
