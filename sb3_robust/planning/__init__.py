"""Exact answers for finite MDPs, and policies from logs: the users' certificate, and the tests' oracle."""

from sb3_robust.planning.covering import smallest_contamination, smallest_radius
from sb3_robust.planning.log_results import LogEvaluation, LogPlan
from sb3_robust.planning.logs import evaluate_on_log, plan_from_log
from sb3_robust.planning.mdp import FiniteMDP
from sb3_robust.planning.objective import Objective, TDCObjective
from sb3_robust.planning.returns import episode_return
from sb3_robust.planning.solution import AverageSolution, Solution
from sb3_robust.planning.solvers import evaluate, evaluate_average, solve, solve_average

__all__ = [
    "AverageSolution",
    "FiniteMDP",
    "LogEvaluation",
    "LogPlan",
    "Objective",
    "Solution",
    "TDCObjective",
    "episode_return",
    "evaluate",
    "evaluate_average",
    "evaluate_on_log",
    "plan_from_log",
    "smallest_contamination",
    "smallest_radius",
    "solve",
    "solve_average",
]
