"""What the actor remembers of an episode. ``rows.py`` does the same in kernels."""

from dataclasses import dataclass

import torch as th


@dataclass(frozen=True)
class Memory:
    """
    In a row, the observation is followed by its last changes, the last actions, each from the latest back, a running
    mean of the observations for each span, and then one of the actions for each.

    :ivar n_features: The entries of an observation.
    :ivar n_action_features: The entries of an action.
    :ivar history: The number of changes, and of actions.
    :ivar spans: Those of the running means, in steps.
    :ivar keeps_changes: If not, whole earlier observations stand in their place.
    """

    n_features: int
    n_action_features: int
    history: int
    spans: tuple[float, ...]
    keeps_changes: bool

    @property
    def width(self) -> int:
        return (self.history + len(self.spans)) * (self.n_features + self.n_action_features)

    def _parts(self, memory: th.Tensor) -> list[list[th.Tensor]]:
        """The changes, the actions, the traces of observations, and the traces of actions."""
        parts = []
        first = 0
        for count in (self.history, len(self.spans)):
            for width in (self.n_features, self.n_action_features):
                parts.append([memory[:, first + place * width : first + (place + 1) * width] for place in range(count)])
                first += count * width
        return parts

    def at_start(self, features: th.Tensor) -> th.Tensor:
        """Changes and actions are 0, and an observation's trace is the first observation."""
        no_action = features.new_zeros((features.shape[0], self.n_action_features))
        if self.keeps_changes:
            before = th.zeros_like(features)
        else:
            before = features
        parts = [before] * self.history + [no_action] * self.history
        parts += [features] * len(self.spans) + [no_action] * len(self.spans)
        return th.cat([features[:, :0], *parts], dim=1)

    def after_action(self, features: th.Tensor, memory: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """
        The past, as it waits for the next observation. It starts with the observation that was acted from.

        :param actions: As a memory holds them.
        """
        changes, earlier_actions, traces, action_traces = self._parts(memory)
        parts = [features, *changes][: self.history] + [actions, *earlier_actions][: self.history] + traces
        for trace, span in zip(action_traces, self.spans, strict=True):
            parts.append(trace + (actions - trace) / span)
        return th.cat([features[:, :0], *parts], dim=1)

    def after_observation(self, features: th.Tensor, past: th.Tensor) -> th.Tensor:
        """:param past: What :meth:`after_action` gave."""
        changes, actions, traces, action_traces = self._parts(past)
        if self.history and self.keeps_changes:
            changes[0] = features - changes[0]
        traces = [trace + (features - trace) / span for trace, span in zip(traces, self.spans, strict=True)]
        return th.cat([features[:, :0], *changes, *actions, *traces, *action_traces], dim=1)
