"""The uncertainty sets. Each is one module that fills in ``interface``, and the learner and the planner share it."""

from typing import Any

from sb3_robust.sets.action import ActionSet
from sb3_robust.sets.adjacent import AdjacentSet
from sb3_robust.sets.global_ import GlobalSet

SETS: dict[str, Any] = {"global": GlobalSet, "adjacent": AdjacentSet, "action": ActionSet}
