"""Shift or randomize an environment, measure how any SB3 model does in it, and choose how to train."""

from sb3_robust.base.shared_adversary import SharedAdversaryCallback
from sb3_robust.perturbations.actions import ActionSlip, DelayedAction, StuckAction
from sb3_robust.perturbations.actuators import ActionGain, ActionLag, ActionNoise
from sb3_robust.perturbations.jumps import RandomJump, WorstJump
from sb3_robust.perturbations.observations import DelayedObservation, ObservationBias, ObservationNoise
from sb3_robust.perturbations.parameter_shift import ParameterShift
from sb3_robust.perturbations.parameters import list_parameters
from sb3_robust.perturbations.push import Push
from sb3_robust.perturbations.randomization import DomainRandomization
from sb3_robust.robustness.callbacks import RobustnessCallback
from sb3_robust.robustness.comparison import Comparison, compare
from sb3_robust.robustness.curves import RobustnessCurve, robustness_curve
from sb3_robust.robustness.exact_callback import ExactErrorCallback
from sb3_robust.robustness.grids import RobustnessGrid, robustness_grid
from sb3_robust.robustness.maps import plot_maps
from sb3_robust.robustness.margins import RobustnessMargin, robustness_margin
from sb3_robust.robustness.plots import plot_curves
from sb3_robust.robustness.recording import record
from sb3_robust.robustness.selection.choosing import Choice, choose

__all__ = [
    "ActionGain",
    "ActionLag",
    "ActionNoise",
    "ActionSlip",
    "Choice",
    "Comparison",
    "DelayedAction",
    "DelayedObservation",
    "DomainRandomization",
    "ExactErrorCallback",
    "ObservationBias",
    "ObservationNoise",
    "ParameterShift",
    "Push",
    "RandomJump",
    "RobustnessCallback",
    "RobustnessCurve",
    "RobustnessGrid",
    "RobustnessMargin",
    "SharedAdversaryCallback",
    "StuckAction",
    "WorstJump",
    "choose",
    "compare",
    "list_parameters",
    "plot_curves",
    "plot_maps",
    "record",
    "robustness_curve",
    "robustness_grid",
    "robustness_margin",
]
