"""What a log says of a policy."""

import itertools
import os
import textwrap
import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_robust.common.masks import parse_masks
from sb3_robust.common.spaces import Actions
from sb3_robust.mdp.policy_files import write_policy
from sb3_robust.mdp.readers.cells import as_label
from sb3_robust.mdp.readers.sheet import flattened
from sb3_robust.planning.wording import REWARDS, Terms
from sb3_robust.tables.layout import Label, Labels


class ThinState(NamedTuple):
    """
    A state whose few rows lower the bound.

    :ivar state: Its label.
    :ivar action: The policy's most likely one. None in a state that the log never acts from.
    :ivar n_rows: Of that state and action. 0 if the log never tries it there.
    :ivar cost: What this state's lack of rows takes off the lower bound.
    """

    state: Label
    action: Label
    n_rows: int
    cost: float


@dataclass(frozen=True)
class LogEvaluation:
    """
    A policy's discounted value from the start, as far as a log shows it. ``print`` gives it in words.

    The bound's coverage is measured, not proven. It assumes that the logged state is all that matters, and that no
    reward lies below ``worst_reward``.

    :ivar estimate: The value on the log's frequencies. For a policy chosen on the same log, it tends to be too high.
    :ivar lower_bound: The value is at least this, at the ``confidence``.
    :ivar confidence: That of the bound.
    :ivar worst_reward: The lowest reward that the bound allows for.
    :ivar thin_states: Where more rows would raise the bound the most, the costliest first.
    :ivar bound_is_useful: False if the bound lies more than half of the way from the estimate to 0, or to the least
        value possible, or if a tenth of the policy's steps take actions that the log never tries.
    :ivar start: ``{state: probability}``, the likeliest first.
    """

    estimate: float
    lower_bound: float
    confidence: float
    worst_reward: float
    thin_states: list[ThinState]
    bound_is_useful: bool
    start: dict[Label, float] = field(repr=False)

    def _notes(self, terms: Terms) -> list[str]:
        loose = (
            f"The {terms.bound} on the {terms.value} itself is too {'low' if terms is REWARDS else 'high'} to be of use"
        )
        thin = f"{loose}: the log is too thin for that. More rows would tighten it."
        return [
            *([] if self.bound_is_useful else [thin]),
            "No bound here is a certificate: their coverage is measured, not proven. They assume that the logged state "
            f"is all that matters, that whoever acted saw nothing else, and that no {terms.reward} lies "
            f"{'below' if terms is REWARDS else 'above'} {terms.number(self.worst_reward)}.",
        ]

    def _figures(self, terms: Terms) -> list[str]:
        starts = ", ".join(f"{state} ({share:.0%})" for state, share in itertools.islice(self.start.items(), 5))
        return [
            f"Starting from: {starts}{' ...' if len(self.start) > 5 else ''}",
            f"Estimated {terms.value}: {terms.number(self.estimate)}",
            f"{terms.bound.capitalize()} at {100 * self.confidence:g}% confidence: {terms.number(self.lower_bound)}",
        ]

    def _text(self, terms: Terms) -> str:
        lines = self._figures(terms)
        if self.thin_states:
            lines += ["", "Where the log is thin:"]
        for state, action, n_rows, cost in self.thin_states[:5]:
            rows = f"in {n_rows:,} row{'' if n_rows == 1 else 's'}" if n_rows else "which the log never tries there"
            tried = "which the log never acts from" if action is None else f"action {action}, {rows}"
            lines.append(f"  state {state}, {tried}, loosens the bound by {cost:.3g}")
        return "\n".join([*lines, *(f"\n{textwrap.fill(note, 100)}" for note in self._notes(terms))])

    def __str__(self) -> str:
        return self._text(REWARDS)


@dataclass(frozen=True)
class LogPlan(LogEvaluation):
    """
    A policy that was planned on a log, with what the log says of it.

    :ivar gain: How much more it earns than the logged policy. That is measured on rows that did not choose it, for
        plans from half of the rows, and so tends to be a little low.
    :ivar gain_lower_bound: The gain is at least this, at the ``confidence``. Above 0, the plan is shown to be better.
        It is -inf where the held-out rows do not tell the plan from the logged policy at all.
    :ivar held_out_value: The value of those plans on the rows that did not choose them.
    :ivar estimate_is_inflated: Whether ``estimate`` exceeds that value by three standard errors and by 2%, and so
        should not be trusted.
    :ivar caution: The one that was given, or that "auto" chose.
    :ivar labels: The log's ``states`` and ``actions``.
    :ivar policy: ``{state label: action label}``, for the states that the log acts from.
    :ivar fallback_actions: The log's actions, the most frequent first. In any other state, the first is taken.
    """

    policy: dict[Label, Label] = field(repr=False)
    fallback_actions: list[Label] = field(repr=False)
    labels: Labels = field(repr=False)
    _rows: list[tuple[Any, ...]] = field(repr=False)
    # A plan that an earlier release pickled has these defaults.
    _state_columns: tuple[str, ...] | None = field(default=None, kw_only=True, repr=False)
    gain: float = field(default=np.nan, kw_only=True)
    gain_lower_bound: float = field(default=np.nan, kw_only=True)
    held_out_value: float = field(default=np.nan, kw_only=True)
    estimate_is_inflated: bool = field(default=False, kw_only=True)
    caution: float = field(default=np.nan, kw_only=True)

    def _figures(self, terms: Terms) -> list[str]:
        if np.isnan(self.gain):
            return super()._figures(terms)
        verdict = "better" if self.gain_lower_bound > 0 else "not shown to be better"
        at_least = f"and at least {self.gain_lower_bound:.4g} at {100 * self.confidence:g}% confidence"
        if self.gain_lower_bound == -np.inf:
            at_least = "with no bound, as the held-out rows do not tell the two apart"
        starts, estimate, bound = super()._figures(terms)
        if self.estimate_is_inflated:
            estimate += ". Do not trust it: it comes from the rows that chose the plan."
        return [
            f"{terms.gain.capitalize()} over the logged policy: {self.gain:.4g}, {at_least}.",
            f"The plan is {verdict} than the logged policy. Its caution is {self.caution:g}.",
            "",
            starts,
            f"{terms.value.capitalize()} on held-out rows: {terms.number(self.held_out_value)}",
            estimate,
            bound,
        ]

    def _notes(self, terms: Terms) -> list[str]:
        fallback = (
            "In a state that the log never acts from, the policy takes the log's most frequent action, "
            f"{self.fallback_actions[0]}. Nothing shows that this is good, or legal, so the policy's file has no row "
            "for such a state: decide those yourself."
        )
        return [fallback, *super()._notes(terms)]

    def _states(self, observation: Any) -> tuple[list[Label], bool]:
        example = self.labels.state(0)
        if isinstance(observation, dict):
            observation = tuple(observation[key] for key in sorted(observation))
        if isinstance(observation, tuple) and any(np.ndim(part) for part in observation):
            is_batch_of_one = all(np.shape(part)[:1] == (1,) for part in observation)
            is_one = flattened(observation).size == np.size(example) and not is_batch_of_one
            observation = flattened(observation)[0] if is_one else flattened(observation, len(observation[0]))
        batched = np.ndim(observation) > isinstance(example, tuple)
        return [as_label(each) for each in (observation if batched else [observation])], batched

    def _allowed(self, wanted: list[Label], action_masks: Any) -> list[Label]:
        width = np.shape(action_masks)[-1]
        if not all(isinstance(action, int) and 0 <= action < width for action in self.fallback_actions):
            raise ValueError("action_masks needs a log whose actions are numbered from 0, as the masks are.")
        masks = parse_masks(action_masks, Actions(spaces.Discrete(width)), len(wanted))
        return [
            next(each for each in (action, *self.fallback_actions, int(mask.argmax())) if mask[each])
            for action, mask in zip(wanted, masks, strict=True)
        ]

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = True,
        action_masks: Any = None,
    ) -> tuple[Any, None]:
        """
        The action for a state, in the log's labels. A state that the log lacks is warned of.

        :param observation: A state as the log has it, or a batch of them.
        :param state: Not used.
        :param episode_start: Not used.
        :param deterministic: Has no effect: the policy is deterministic.
        :param action_masks: Where these forbid the policy's action, the log's most frequent legal one is taken.
        :return: The action or actions, and None.
        """
        states, batched = self._states(observation)
        if not all(each in self.policy for each in states):
            warnings.warn(
                "The log never acts from this state, so the policy takes its most frequent action.", stacklevel=2
            )
        actions = [self.policy.get(each, self.fallback_actions[0]) for each in states]
        if action_masks is not None:
            actions = self._allowed(actions, action_masks)
        kind = object if any(isinstance(action, str) for action in actions) else None
        return (np.array(actions, dtype=kind) if batched else actions[0]), None

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """
        Write a row for each state that the log acts from. ``n_rows`` counts those of the chosen action.

        :param path: The file to write.
        """
        write_policy(path, self._columns(), self._state_columns)

    def _columns(self) -> dict[str, list[Any]]:
        names = ("state", "action", "estimate", "lower_bound", "n_rows")
        return dict(zip(names, map(list, zip(*self._rows, strict=True)), strict=True))
