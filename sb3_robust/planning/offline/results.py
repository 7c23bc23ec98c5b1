"""What a log says of a policy."""

import itertools
import os
import textwrap
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from sb3_robust.common.masks import parse_masks
from sb3_robust.common.spaces import Actions
from sb3_robust.kernels.tables.layout import Label, Labels
from sb3_robust.planning.mdp.policy_files import PolicyColumns, write_policy
from sb3_robust.planning.mdp.readers.cells import as_label
from sb3_robust.planning.mdp.readers.sheet import flattened
from sb3_robust.planning.wording import REWARDS, Terms, starting_from

Choice: TypeAlias = Label | dict[Label, float]
"""An action, or ``{action: probability}``."""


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


def _describe_thin_state(thin: ThinState) -> str:
    if thin.action is None:
        evidence = "which the log never acts from"
    elif thin.n_rows == 0:
        evidence = f"action {thin.action}, which the log never tries there"
    elif thin.n_rows == 1:
        evidence = f"action {thin.action}, in 1 row"
    else:
        evidence = f"action {thin.action}, in {thin.n_rows:,} rows"
    return f"  state {thin.state}, {evidence}, loosens the bound by {thin.cost:.3g}"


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
    :ivar gamma: The discount.
    """

    estimate: float
    lower_bound: float
    confidence: float
    worst_reward: float
    thin_states: list[ThinState]
    bound_is_useful: bool
    start: dict[Label, float] = field(repr=False)
    gamma: float
    _untried: dict[Label, Label] = field(repr=False)
    _has_endings: bool = field(repr=False)

    def _notes(self, terms: Terms) -> list[str]:
        too_loose = "too low" if terms is REWARDS else "too high"
        beyond = "below" if terms is REWARDS else "above"
        notes = []
        if self._untried:
            state, action = next(iter(self._untried.items()))
            notes.append(
                f"In the state {state} the policy takes the action {action}, which the log never tries there. Such an "
                f"action counts as bad as can be, in the estimate too. States like this: {len(self._untried):,}."
            )
        if not self._has_endings:
            notes.append(
                "No row is marked terminated, so the process is taken to go on for ever. If episodes do end, keep each "
                "one's last row, and mark it in a column terminated."
            )
        if not self.bound_is_useful:
            notes.append(
                f"The {terms.bound} on the {terms.value} itself is {too_loose} to be "
                "of use: the log is too thin for that. More rows would tighten it."
            )
        notes.append(
            "No bound here is a certificate: their coverage is measured, not proven. They assume that the logged state "
            f"is all that matters, that whoever acted saw nothing else, and that no {terms.reward} lies "
            f"{beyond} {terms.number(self.worst_reward)}."
        )
        return notes

    def _figures(self, terms: Terms) -> list[str]:
        return [
            f"Settings: gamma {self.gamma:g}, confidence {self.confidence:g}.",
            starting_from(Labels(list(self.start)), np.array(list(self.start.values()))),
            f"Estimated {terms.value}: {terms.number(self.estimate)}",
            f"{terms.bound.capitalize()} at {100 * self.confidence:g}% confidence: {terms.number(self.lower_bound)}",
        ]

    def _text(self, terms: Terms) -> str:
        lines = self._figures(terms)
        if self.thin_states:
            lines += ["", "Where the log is thin:"]
        for thin in self.thin_states[:5]:
            lines.append(_describe_thin_state(thin))
        for note in self._notes(terms):
            lines += ["", textwrap.fill(note, 100)]
        return "\n".join(lines)

    def __str__(self) -> str:
        return self._text(REWARDS)


@dataclass(frozen=True)
class LogPlan(LogEvaluation):
    """
    A policy that was planned on a log, with what the log says of it.

    :ivar policy: For each state that the log acts from, the action's label. Where it keeps to the log's mix of several
        actions, it holds ``{action: probability}``.
    :ivar is_logged_policy: True if the candidate was not shown to be better, so that ``policy`` is the logged one.
    :ivar candidate: The policy that was planned on half of the rows, in the same form. Otherwise it is ``policy``.
    :ivar gain: How much more ``policy`` earns than the logged policy, on the rows that did not choose it.
    :ivar candidate_gain: The same for the candidate.
    :ivar gain_lower_bound: Both gains are at least this, at the ``confidence``. Above 0, it is shown to be better.
        It is -inf where the held-out rows do not tell the candidate from the logged policy at all.
    :ivar held_out_value: The policy's value on the rows that did not choose it.
    :ivar estimate_is_inflated: Whether ``estimate`` exceeds that value by three standard errors and by 2%, and so
        should not be trusted.
    :ivar caution: The one that the candidate was planned with.
    :ivar labels: The log's ``states`` and ``actions``.
    :ivar fallback_actions: The log's actions, the most frequent first. In any other state, the first is taken.
    """

    policy: dict[Label, Choice] = field(repr=False)
    fallback_actions: list[Label] = field(repr=False)
    labels: Labels = field(repr=False)
    is_logged_policy: bool
    candidate: dict[Label, Choice] = field(repr=False)
    gain: float
    candidate_gain: float
    gain_lower_bound: float
    held_out_value: float
    estimate_is_inflated: bool
    caution: float
    _columns: PolicyColumns = field(repr=False)
    _state_columns: tuple[str, ...] | None = field(repr=False)

    def _verdict(self, terms: Terms) -> list[str]:
        at_least = f"at least {self.gain_lower_bound:.4g} at {100 * self.confidence:g}% confidence"
        if self.gain_lower_bound == -np.inf:
            at_least = "with no bound, as the held-out rows do not tell the two apart"
        gain = f"{self.candidate_gain:.4g}, and {at_least}"
        if self.is_logged_policy:
            return [
                "The plan is the logged policy: the candidate is not shown to be better.",
                f"The candidate's {terms.gain}, at caution {self.caution:g}: {gain}.",
            ]
        verdict = "not shown to be better"
        if self.gain_lower_bound > 0:
            verdict = "better"
        n_kept = len(set(itertools.compress(self._columns["state"], self._columns["keeps_to_log"])))
        return [
            f"{terms.gain.capitalize()} over the logged policy: {gain}.",
            f"The plan is {verdict} than the logged policy. Its caution is {self.caution:g}.",
            f"For lack of rows, it keeps to the logged actions in {n_kept:,} of {len(self.policy):,} states.",
        ]

    def _figures(self, terms: Terms) -> list[str]:
        settings, starts, estimate, bound = super()._figures(terms)
        if self.estimate_is_inflated:
            estimate += ". Do not trust it: half of its rows chose the plan."
        held_out = f"{terms.value.capitalize()} on held-out rows: {terms.number(self.held_out_value)}"
        return [*self._verdict(terms), "", settings, starts, held_out, estimate, bound]

    def _notes(self, terms: Terms) -> list[str]:
        fallback = (
            "In a state that the log never acts from, the policy takes the log's most frequent action, "
            f"{self.fallback_actions[0]}. Nothing shows that this is good, or legal, so the policy's file has no row "
            "for such a state: decide those yourself."
        )
        return [fallback, *super()._notes(terms)]

    def _states(self, observation: Label) -> tuple[list[Label], bool]:
        """The labels of one state or of a batch, and whether it is a batch."""
        example = self.labels.state(0)
        if isinstance(observation, dict):
            observation = tuple(observation[key] for key in sorted(observation))
        if isinstance(observation, tuple) and any(np.ndim(part) for part in observation):
            is_batch_of_one = all(np.shape(part)[:1] == (1,) for part in observation)
            if flattened(observation).size == np.size(example) and not is_batch_of_one:
                observation = flattened(observation)[0]
            else:
                observation = flattened(observation, len(observation[0]))
        state_ndim = 1 if isinstance(example, tuple) else 0
        if np.ndim(observation) > state_ndim:
            return [as_label(each) for each in observation], True
        return [as_label(observation)], False

    def _action(self, state: Label, mask: np.ndarray | None, deterministic: bool) -> Label:
        choice = self.policy.get(state, self.fallback_actions[0])
        mix = choice if isinstance(choice, dict) else {choice: 1.0}
        if mask is not None:
            fallback = next((action for action in self.fallback_actions if mask[action]), int(mask.argmax()))
            mix = {action: share for action, share in mix.items() if mask[action]} or {fallback: 1.0}
        actions = list(mix)
        shares = np.array(list(mix.values()))
        if deterministic or len(actions) == 1:
            return actions[shares.argmax()]
        return actions[np.random.choice(len(actions), p=shares / shares.sum())]

    def predict(
        self,
        observation: Label,
        state: object = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: ArrayLike | None = None,
    ) -> tuple[Label | np.ndarray, None]:
        """
        The action for a state, in the log's labels. A state that the log lacks is warned of.

        :param observation: A state as the log has it, or a batch of them.
        :param state: Not used.
        :param episode_start: Not used.
        :param deterministic: Where the policy holds a mix, whether to take its likeliest action. Otherwise one is drawn
            with NumPy's global generator, as SB3's models do.
        :param action_masks: Where these forbid the policy's action, the log's most frequent legal one is taken.
        :return: The action or actions, and None.
        """
        states, batched = self._states(observation)
        if not all(each in self.policy for each in states):
            warnings.warn(
                "The log never acts from this state, so the policy takes its most frequent action.", stacklevel=2
            )
        masks: Iterable[np.ndarray | None] = [None] * len(states)
        if action_masks is not None:
            width = np.shape(action_masks)[-1]
            if not all(action in range(width) for action in self.fallback_actions):
                raise ValueError("action_masks needs a log whose actions are numbered from 0, as the masks are.")
            masks = parse_masks(action_masks, Actions(spaces.Discrete(width)), len(states))
        actions = [self._action(each, mask, deterministic) for each, mask in zip(states, masks, strict=True)]
        if not batched:
            return actions[0], None
        if any(isinstance(action, str) for action in actions):
            return np.array(actions, dtype=object), None
        return np.array(actions), None

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """
        Write a row for each state and each action that the policy takes there.

        ``n_rows`` counts the log's rows of both, and ``keeps_to_log`` marks the states that keep the logged actions.

        :param path: The file to write.
        """
        write_policy(path, self._columns, self._state_columns)


def describe_plan(plan: LogPlan, terms: Terms) -> str:
    """What ``print`` gives, in rewards or in costs."""
    return plan._text(terms)


def plan_columns(plan: LogPlan) -> PolicyColumns:
    """What :meth:`LogPlan.to_csv` writes."""
    return plan._columns
