"""Exact answers for finite MDPs: the users' certificate, and the tests' oracle."""

from sb3_robust.planning.contamination import smallest_contamination
from sb3_robust.planning.mdp import FiniteMDP
from sb3_robust.planning.objective import Objective, TDCObjective
from sb3_robust.planning.returns import episode_return
from sb3_robust.planning.solvers import Solution, evaluate, solve

__all__ = [
    "FiniteMDP",
    "Objective",
    "Solution",
    "TDCObjective",
    "episode_return",
    "evaluate",
    "smallest_contamination",
    "solve",
]
