"""The table that the adversary plays."""

from typing import NamedTuple

import numpy as np

from sb3_robust.common.validation import check_size
from sb3_robust.kernels.sets.interface import TO_WORST_STATE, Response
from sb3_robust.kernels.tables.layout import Entries, TransitionTable
from sb3_robust.planning.solvers.game import Game


class Adversary(NamedTuple):
    """Its strategy at a game's last sweep."""

    table: TransitionTable
    response: Response
    worst_actions: np.ndarray
    worst_state: int
    """A state, or the number of states for the end of the episode."""

    @staticmethod
    def of(game: Game) -> "Adversary":
        worst_states = game.worst.candidates[game.worst.shares > 0]
        worst_state = worst_states[0] if len(worst_states) else 0
        return Adversary(game.plan.table, game.plan.response, game.choices.worst_actions, worst_state)

    def worst_table(self) -> TransitionTable:
        table = self.table
        probabilities, diverted, diversions, slip = self.response
        own = table.entries()._replace(probabilities=probabilities)
        groups = [own._replace(probabilities=(1 - diverted) * (1 - slip) * probabilities)]
        pairs = np.flatnonzero(table.legal())
        states = pairs // table.n_actions
        if diverted > 0 and diversions[0] == TO_WORST_STATE:
            ends = self.worst_state == table.n_states
            reached = own.next_states if ends else self.worst_state
            groups.append(Entries(own.pairs, diverted * probabilities, reached, own.rewards, ends))
        elif diverted > 0:
            groups.append(own.where(diversions[states])._replace(pairs=pairs, probabilities=diverted))
        if slip > 0:
            played = states * table.n_actions + self.worst_actions[states]
            counts = np.diff(table.offsets)[played]
            check_size("The adversary's table", int(counts.sum()), "Use the values without it.")
            # Each pair gets a copy of the entries of the pair that is played in its place.
            shifts = table.offsets[played] - (np.cumsum(counts) - counts)
            entries = np.arange(counts.sum()) + np.repeat(shifts, counts)
            slipped = own.where(entries)
            groups.append(slipped._replace(pairs=np.repeat(pairs, counts), probabilities=slip * slipped.probabilities))
        joined = Entries.joined(*groups)
        return table.with_entries(joined.where(joined.probabilities > 0))
