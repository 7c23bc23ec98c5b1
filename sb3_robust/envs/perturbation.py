"""The base of the wrappers in ``perturbations``, and what the planner and the compiled rollout ask of them."""

from typing import Any, ClassVar, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from sb3_robust.common import validation
from sb3_robust.common.classes import has_own_methods
from sb3_robust.common.masks import MASK_KEY, has_mask_part, parse_masks
from sb3_robust.common.spaces import Actions
from sb3_robust.envs.wrappers import layers_of, reset_env
from sb3_robust.kernels.streams import spawn_generator
from sb3_robust.kernels.tables.layout import TransitionTable

ResetResult = tuple[Any, dict[str, Any]]
StepResult = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]
_PERTURBATION_STREAM = 2


class Perturbation(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """A wrapper whose draws are seeded by ``reset(seed=...)``, and leave the environment's own stream alone."""

    neutral_level: ClassVar[float] = 0.0
    """The level at which it changes nothing."""
    has_whole_levels: ClassVar[bool] = False
    is_of_hardware: ClassVar[bool] = True
    """Whether ranges and curves put it beneath the user's own wrappers."""
    takes_levels_of_ranges: ClassVar[bool] = False
    """Whether ranges and curves use the one that an environment has, since it holds more settings than its level."""

    def __init__(self, env: gym.Env, **arguments: Any) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, _disable_deepcopy=True, **arguments)
        gym.Wrapper.__init__(self, env)
        # Stacked perturbations must not draw the same numbers.
        self.depth = sum(isinstance(layer, Perturbation) for layer in layers_of(env))
        self.generator = np.random.default_rng()
        self.is_in_spec = True

    @classmethod
    def at_level(cls, env: gym.Env, level: float) -> "Perturbation":
        """Each kind has its own name for the level."""
        return cls(env, level)  # type: ignore[call-arg]

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """A wrapper that a range has added is left out, since ``gym.make(spec)`` would then add it twice."""
        return super().spec if self.is_in_spec else self.env.spec

    def seed_generator(self, seed: int) -> None:
        self.generator = spawn_generator(seed, _PERTURBATION_STREAM, self.depth)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        if seed is not None:
            self.seed_generator(seed)
        return reset_env(self.env, seed, options)

    def added_faults(self) -> list["Perturbation"]:
        """The wrappers that it has put beneath itself."""
        return []

    def set_level(self, level: Any) -> None:
        """Check the level, and take it from the next reset on."""
        raise NotImplementedError

    def entries(self) -> list[str]:
        """The names of the sensors or motors that may each have a level of their own."""
        return []

    def set_entries(self, places: list[int], level: float) -> None:
        """:param places: Among :meth:`entries`."""
        raise NotImplementedError

    def is_as_written(self) -> bool:
        """Whether it steps as this package's class does, and not as a user's subclass."""
        own = next(kind for kind in type(self).__mro__ if kind.__module__.startswith("sb3_robust."))
        same = all(getattr(type(self), name) is getattr(own, name) for name in ("step", "reset"))
        return same and not has_own_methods(self)

    def perturb_table(self, table: TransitionTable) -> TransitionTable:
        """The transition table of the wrapped environment, as this wrapper makes it behave."""
        raise ValueError(f"{type(self).__name__} has no form as a table. Measure it with robustness_curve.")


class ActionPerturbation(Perturbation):
    """One that replaces actions, and so must know which are legal."""

    def __init__(self, env: gym.Env, use_masking: bool | None, **arguments: Any) -> None:
        super().__init__(env, use_masking=use_masking, **arguments)
        self.use_masking = validation.flag_or_none("use_masking", use_masking)
        is_discrete = isinstance(env.action_space, spaces.Discrete | spaces.MultiDiscrete)
        numbering = Actions(env.action_space) if is_discrete else None
        self.actions = numbering if numbering and numbering.n < 1 << 63 else None
        """Their numbering, if they have one."""
        self._info_mask = None
        self._observations_hold_masks = has_mask_part(env.observation_space, env.action_space)

    def follow_info_masks(self) -> None:
        """A model that reads ``info["action_mask"]`` calls this, so that no wrapper plays what the model may not."""
        for layer in layers_of(self):
            if isinstance(layer, ActionPerturbation) and layer.use_masking is None:
                layer.use_masking = True

    def legal_actions(self) -> np.ndarray | None:
        has_method = self.env.has_wrapper_attr("action_masks")
        has_masks = has_method or self._observations_hold_masks or self.use_masking
        if self.use_masking is False or self.actions is None or not has_masks:
            return None
        if has_method:
            mask = self.env.get_wrapper_attr("action_masks")()
        else:
            mask = self._info_mask
        if mask is None:
            raise ValueError('use_masking=True needs action_masks() or info["action_mask"], and there is neither.')
        return parse_masks(mask, self.actions, 1)[0]

    def remember_mask(self, info: dict[str, Any]) -> None:
        self._info_mask = info.get(MASK_KEY)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        observation, info = super().reset(seed=seed, options=options)
        self.remember_mask(observation if self._observations_hold_masks else info)
        return observation, info

    def play(self, action: object) -> StepResult:
        result = self.env.step(action)
        self.remember_mask(result[0] if self._observations_hold_masks else result[-1])
        return result
