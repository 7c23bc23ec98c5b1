"""Exact answers for finite MDPs, one policy for several scenarios, and policies from logs."""

from sb3_robust.planning.covering import smallest_contamination, smallest_radius
from sb3_robust.planning.mdp.finite_mdp import FiniteMDP
from sb3_robust.planning.offline.plans import evaluate_on_log, plan_from_log
from sb3_robust.planning.offline.results import LogEvaluation, LogPlan
from sb3_robust.planning.returns import episode_return
from sb3_robust.planning.scenarios.reading import read_scenarios
from sb3_robust.planning.scenarios.results import ScenarioSolution
from sb3_robust.planning.scenarios.solve_and_evaluate import evaluate_scenarios, solve_scenarios
from sb3_robust.planning.solvers.objectives import evaluate, evaluate_average, solve, solve_average
from sb3_robust.planning.solvers.solution import AverageSolution, Solution
from sb3_robust.planning.tdc_objective import Objective, TDCObjective

__all__ = [
    "AverageSolution",
    "FiniteMDP",
    "LogEvaluation",
    "LogPlan",
    "Objective",
    "ScenarioSolution",
    "Solution",
    "TDCObjective",
    "episode_return",
    "evaluate",
    "evaluate_average",
    "evaluate_on_log",
    "evaluate_scenarios",
    "plan_from_log",
    "read_scenarios",
    "smallest_contamination",
    "smallest_radius",
    "solve",
    "solve_average",
    "solve_scenarios",
]
