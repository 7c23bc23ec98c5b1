"""What only the algorithms for discrete actions have: exploration by epsilon, and legal actions."""

from abc import abstractmethod

import numpy as np

from sb3_robust.base.robust_model import RobustModel
from sb3_robust.common import validation

EXPLORATION_SETTINGS = ("exploration_fraction", "exploration_initial_eps", "exploration_final_eps")


class EpsilonGreedyMixin(RobustModel):
    """
    Takes a random action with a probability, epsilon, that falls in a straight line.

    :ivar exploration_rate: Epsilon now.
    """

    hyperparameters: tuple[str, ...] = (*RobustModel.hyperparameters, *EXPLORATION_SETTINGS)
    exploration_fraction: float
    exploration_initial_eps: float
    exploration_final_eps: float

    def _check_settings(self) -> None:
        super()._check_settings()
        for name in EXPLORATION_SETTINGS:
            setattr(self, name, validation.fraction(name, getattr(self, name)))


class LegalActionsMixin(RobustModel):
    """Reads masks of legal actions from the environment, as ``use_masking`` says."""

    use_masking: bool | None
    _last_masks: np.ndarray | None = None  # Saved, since a mask that came in an info cannot be asked for again.

    def _check_settings(self) -> None:
        super()._check_settings()
        self.use_masking = validation.flag_or_none("use_masking", self.use_masking)

    @property
    @abstractmethod
    def is_masked(self) -> bool:
        """:return: Whether it has learned with legal actions, and keeps to them."""

    def _knows_last_masks(self) -> bool:
        return self._last_masks is not None and len(self._last_masks) == self.n_envs
