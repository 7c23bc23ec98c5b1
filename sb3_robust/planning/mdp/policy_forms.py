"""The one place that tells which form a user's policy has. Planning and scoring have a small function for each."""

from collections.abc import Mapping
from enum import Enum, auto

import pandas as pd

from sb3_robust.planning.mdp.policy_files import PolicyByStep


class Form(Enum):
    PLAN = auto()
    """What planning returns. Its ``policy`` is a dict from states to actions, and it may have a ``predict`` too."""
    MODEL = auto()
    """Anything else with SB3's ``predict``."""
    FUNCTION = auto()
    LOOKUP = auto()
    """A dict, a Series or a DataFrame by the states' labels, or a list of those for each step."""
    ARRAY = auto()
    """Actions or probabilities by position."""


def form_of(policy: object) -> Form:
    """Of a policy that is no text or path. ``loaded`` opens those."""
    if isinstance(policy, Mapping | pd.Series | pd.DataFrame | PolicyByStep):
        return Form.LOOKUP
    if isinstance(getattr(policy, "policy", None), Mapping):
        return Form.PLAN
    if hasattr(policy, "predict"):
        return Form.MODEL
    if callable(policy):
        return Form.FUNCTION
    return Form.ARRAY
