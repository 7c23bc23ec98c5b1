"""Draws values and policies on Gymnasium's grids."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.toy_text import CliffWalkingEnv, FrozenLakeEnv, TaxiEnv
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sb3_robust.planning import FiniteMDP, Solution, evaluate
from sb3_robust.planning.mdp.model_actions import needs_masks
from sb3_robust.planning.mdp.policies import probabilities_of
from sb3_robust.robustness.exact import masking_of

GRID_ENVS = (FrozenLakeEnv, CliffWalkingEnv, TaxiEnv)


class _Layout(NamedTuple):
    states: np.ndarray
    """``[row, column]``."""
    marks: np.ndarray
    symbols: str
    """One for each action."""
    walls: list[tuple[int, int]]
    """The cells with a wall on their right."""


def _layout(core: gym.Env, passenger: int, destination: int) -> _Layout:
    if isinstance(core, FrozenLakeEnv):
        letters = np.asarray(core.desc).astype(str)
        return _Layout(
            np.arange(letters.size).reshape(letters.shape), np.where(letters == "F", "", letters), "←↓→↑", []
        )
    if isinstance(core, CliffWalkingEnv):
        marks = np.full(core.shape, "")
        marks[-1] = "C"
        marks[-1, 0] = "S"
        marks[-1, -1] = "G"
        return _Layout(np.arange(marks.size).reshape(marks.shape), marks, "↑→↓←", [])
    if isinstance(core, TaxiEnv):
        if passenger not in range(5) or destination not in range(4) or passenger == destination:
            raise ValueError("passenger must be 0 to 4 (in the taxi), and destination another place from 0 to 3.")
        states = np.fromfunction(
            lambda row, column: core.encode(row, column, passenger, destination), (5, 5), dtype=int
        )
        walls = [tuple(cell) for cell in np.argwhere(core.desc[1:-1, 2:-1:2] == b"|")]
        return _Layout(states, np.char.strip(core.desc[1:-1, 1::2].astype(str)), "↓↑→←PD", walls)
    raise ValueError(f"Maps are drawn for FrozenLake, CliffWalking and Taxi, not for {type(core).__name__}.")


def _mdp_for(agent: object, env: gym.Env) -> FiniteMDP:
    """The bare table, with the legal actions that this agent is told of."""
    use_masking = getattr(agent, "use_masking", None) or (needs_masks(agent) and isinstance(env.unwrapped, TaxiEnv))
    if env.has_wrapper_attr("action_masks") and (not hasattr(agent, "predict") or masking_of(agent) is not False):
        return FiniteMDP.from_env(env)
    return FiniteMDP.from_env(env.unwrapped, use_masking=bool(use_masking))


def _values_and_actions(agent: object, mdp: FiniteMDP) -> tuple[np.ndarray, np.ndarray, str]:
    """Also says what the values are. A policy with a horizon is drawn at its first step."""
    if hasattr(agent, "predict_values"):
        if mdp.action_mask.all():
            masks = {}
        else:
            masks = {"action_masks": mdp.action_mask}
        actions = probabilities_of(agent, mdp).argmax(axis=1)
        return agent.predict_values(np.arange(mdp.n_states), **masks), actions, "value"
    scored = evaluate(mdp, agent, contamination=0)
    values = scored.values
    if isinstance(agent, Solution):
        by_label = {agent.labels.state(state): value for state, value in enumerate(agent.values)}
        values = np.array([by_label.get(state, np.nan) for state in mdp.state_labels])
    steps = scored.actions_by_step
    return values, scored.actions, "value" if steps is None else f"value with {len(steps)} steps to go"


def plot_maps(agents: Mapping[str, Any], env: str | gym.Env, *, passenger: int = 0, destination: int = 1) -> Figure:
    """
    Draw each agent's values as colours and its actions as arrows, side by side. Save the result with ``savefig``.

    :param agents: From a title to a model or a ``planning.Solution``. This package's models and solutions show their
        own values, and any other policy its exact ordinary values. One with a horizon shows its first step.
    :param env: FrozenLake, CliffWalking or Taxi, or its id.
    :param passenger: For Taxi, where the passenger is: 0 to 3 for R, G, Y and B, and 4 in the taxi.
    :param destination: For Taxi, where the passenger wants to go.
    :return: The Matplotlib figure.
    """
    if not agents:
        raise ValueError("There is nothing to plot. Pass a dict from titles to models.")
    env = gym.make(env) if isinstance(env, str) else env
    layout = _layout(env.unwrapped, passenger, destination)
    n_rows, n_columns = layout.states.shape
    figure = Figure(figsize=(5.6 * len(agents), 4.5 * n_rows / n_columns + 0.6), layout="compressed")
    for ax, (title, agent) in zip(figure.subplots(1, len(agents), squeeze=False)[0], agents.items(), strict=True):
        mdp = _mdp_for(agent, env)
        _draw(ax, layout, mdp.live, *_values_and_actions(agent, mdp))
        ax.set_title(str(title), parse_math=False)
    return figure


def _draw(ax: Axes, layout: _Layout, live: np.ndarray, values: np.ndarray, actions: np.ndarray, label: str) -> None:
    image = ax.imshow(np.ma.masked_array(values, ~live)[layout.states], cmap="viridis")
    ax.figure.colorbar(image, ax=ax, label=label)
    ax.set(xticks=[], yticks=[], facecolor="0.85")
    size = min(16, 170 / max(layout.states.shape))
    arrow: dict[str, Any] = {
        "color": "white",
        "path_effects": [patheffects.withStroke(linewidth=1.5, foreground="0.2")],
    }
    for (row, column), state in np.ndenumerate(layout.states):
        if live[state]:
            ax.text(column, row, layout.symbols[actions[state]], ha="center", va="center", size=size, **arrow)
            ax.text(column - 0.44, row - 0.44, str(layout.marks[row, column]), va="top", size=0.55 * size, **arrow)
        else:
            ax.text(column, row, str(layout.marks[row, column]), ha="center", va="center", size=0.8 * size, color="0.3")
    for row, column in layout.walls:
        ax.plot([column + 0.5] * 2, [row - 0.5, row + 0.5], color="black", linewidth=3, scalex=False, scaley=False)
