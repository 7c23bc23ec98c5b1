"""In kernels: the row that a network sees, and an action's way to an environment. It mirrors ``HistoryPolicy``."""

from typing import NamedTuple

import numpy as np

from sb3_robust.kernels.jit import inline


class Layout(NamedTuple):
    """A row is the observation, then what ``Memory`` describes, and last the draw."""

    n_values: np.ndarray
    """For each coordinate of a discrete observation, the length of its one-hot code. It is empty for a Box."""
    n_features: int
    history: int
    spans: np.ndarray
    keeps_changes: bool
    n_choices: np.ndarray
    """Like ``n_values``, for an action."""
    n_action_features: int
    action_terms: np.ndarray
    """For a Box: the rows of ``ActionScaling``, and then the Box's own bounds."""
    range_places: np.ndarray
    """For each range that the critic sees, its place among the environment's, or -1 if that no longer has it."""
    width: int


_LOW, _HIGH, _CENTRE, _HALF, _MEMORY_OFFSET, _MEMORY_GAIN, _OWN_LOW, _OWN_HIGH = range(8)


class ZScores(NamedTuple):
    """How a VecNormalize turns observations into z-scores. Zeros, ones and infinity leave them as they are."""

    means: np.ndarray
    deviations: np.ndarray
    limit: float

    @staticmethod
    def none(n_dimensions: int) -> "ZScores":
        return ZScores(np.zeros(n_dimensions), np.ones(n_dimensions), np.inf)


@inline
def _write_one_hot(values: np.ndarray, n_values: np.ndarray, codes: np.ndarray) -> None:
    first = 0
    for entry in range(len(n_values)):
        if not 0 <= values[entry] < n_values[entry]:
            raise ValueError("A discrete observation lies outside its space. Correct it, or the observation_space.")
        for value in range(n_values[entry]):
            codes[first + value] = value == values[entry]
        first += n_values[entry]


@inline
def write_observation(layout: Layout, scores: ZScores, point: np.ndarray, row: np.ndarray) -> None:
    if len(layout.n_values):
        _write_one_hot(point, layout.n_values, row)
        return
    for entry in range(len(point)):
        score = (point[entry] - scores.means[entry]) / scores.deviations[entry]
        row[entry] = min(max(score, -scores.limit), scores.limit)


@inline
def start_row(layout: Layout, positions: np.ndarray, row: np.ndarray) -> None:
    """Fill all but the observation of an episode's first row."""
    n_features = layout.n_features
    first_range = layout.width - len(layout.range_places)
    for entry in range(n_features, first_range):
        row[entry] = 0
    for age in range(0 if layout.keeps_changes else layout.history):
        for entry in range(n_features):
            row[(age + 1) * n_features + entry] = row[entry]
    first_trace = n_features + layout.history * (n_features + layout.n_action_features)
    for trace in range(len(layout.spans)):
        for entry in range(n_features):
            row[first_trace + trace * n_features + entry] = row[entry]
    for name in range(len(layout.range_places)):
        place = layout.range_places[name]
        row[first_range + name] = 0.0 if place < 0 else positions[place]


@inline
def _write_history(latest: np.ndarray, count: int, before: np.ndarray, row: np.ndarray) -> None:
    """``latest`` comes first, and the others move back."""
    for entry in range(count * len(latest)):
        if entry < len(latest):
            row[entry] = latest[entry]
        else:
            row[entry] = before[entry - len(latest)]


@inline
def _write_traces(latest: np.ndarray, spans: np.ndarray, before: np.ndarray, row: np.ndarray) -> None:
    for trace in range(len(spans)):
        first = trace * len(latest)
        for entry in range(len(latest)):
            row[first + entry] = before[first + entry] + (latest[entry] - before[first + entry]) / spans[trace]


@inline
def continue_row(layout: Layout, before: np.ndarray, action_code: np.ndarray, row: np.ndarray) -> None:
    """Fill all but the observation of a row, from the row before and the agent's action there."""
    n_features = layout.n_features
    first = n_features
    _write_history(before[:n_features], layout.history, before[first:], row[first:])
    if layout.history and layout.keeps_changes:
        for entry in range(n_features):
            row[first + entry] = row[entry] - before[entry]
    first += layout.history * n_features
    _write_history(action_code, layout.history, before[first:], row[first:])
    first += layout.history * len(action_code)
    _write_traces(row[:n_features], layout.spans, before[first:], row[first:])
    first += len(layout.spans) * n_features
    _write_traces(action_code, layout.spans, before[first:], row[first:])
    first += len(layout.spans) * len(action_code)
    for entry in range(first, layout.width):
        row[entry] = before[entry]


@inline
def encode_action(layout: Layout, action: np.ndarray, code: np.ndarray) -> None:
    """As the memory holds it."""
    _write_one_hot(action, layout.n_choices, code)
    terms = layout.action_terms
    for entry in range(terms.shape[1]):
        clipped = min(max(action[entry], terms[_LOW, entry]), terms[_HIGH, entry])
        code[entry] = terms[_MEMORY_OFFSET, entry] + terms[_MEMORY_GAIN, entry] * clipped


@inline
def command_action(layout: Layout, action: np.ndarray, command: np.ndarray) -> None:
    """As ``Exchange.actions`` holds it."""
    index = 0
    for entry in range(len(layout.n_choices)):
        index = index * layout.n_choices[entry] + int(action[entry])
    command[0] = index
    terms = layout.action_terms
    for entry in range(terms.shape[1]):
        if np.isnan(action[entry]):
            raise FloatingPointError("The policy gave an action of NaN.")
        clipped = min(max(action[entry], terms[_LOW, entry]), terms[_HIGH, entry])
        own = terms[_CENTRE, entry] + terms[_HALF, entry] * clipped
        command[entry] = min(max(own, terms[_OWN_LOW, entry]), terms[_OWN_HIGH, entry])
