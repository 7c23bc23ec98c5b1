"""The base of ``TabularPolicy`` and ``LinearPolicy``."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_robust.base.migrations import with_added_tensors
from sb3_robust.common.masks import (
    MASK_KEY,
    best_legal,
    has_mask_part,
    known_masks,
    masks_or_unknown,
    parse_masks,
    refuse_without_masks,
)
from sb3_robust.common.spaces import Actions, Observation, Observations
from sb3_robust.common.validation import finite_array
from sb3_robust.kernels.scaling import Grid, Scaling

Self = TypeVar("Self", bound="ArrayPolicy")


class ArrayPolicy(BasePolicy):
    """
    A policy whose state is CPU tensors, which the kernels change through NumPy views.

    :param observation_space: The space of what it sees.
    :param action_space: Discrete or MultiDiscrete.
    :param settings: The subclass's other arguments, for saving.
    :ivar observations: Turns observations into points, which are rows of numbers.
    :ivar actions: Numbers the actions from 0.
    """

    growing: tuple[str, ...] = ("action_masks", "masks_known", "reading_fit", "readings")
    """The tensors whose size may differ in a state dict."""
    grid: Grid | None

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, **settings: object) -> None:
        super().__init__(observation_space, action_space)
        self.observations = Observations(observation_space)
        self.actions = Actions(action_space)
        self._settings = settings
        self._layouts: dict[str, tuple[tuple[int, ...], np.dtype]] = {}
        # Counts replacements of the state, so that a running learner notices them.
        self.revision = 0
        self.forget_masks()

    def _scale_by(self, scaling: Scaling | None) -> None:
        """:param scaling: That of the bins or the features, if they have one."""
        self._scaling = scaling
        is_unbounded = scaling is not None and scaling.is_unbounded.any()
        self._add_record("reading_fit", np.zeros((0, 0)))
        self._add_record("readings", np.zeros((0, self.observations.n_dimensions if is_unbounded else 0)))

    @property
    def is_fitting_scale(self) -> bool:
        """:return: Whether it still collects readings, to choose the scale of its unbounded dimensions."""
        return self.view("readings").shape[1] > 0

    def fit_scale(self, points: np.ndarray, is_last: bool) -> None:
        """
        Collect readings. If they cannot be told apart, take a scale under which they can, and start learning afresh.

        :param points: Observations, as ``observations`` gives them.
        :param is_last: Whether the scale is fixed from now on.
        """
        assert self._scaling is not None
        readings = np.vstack([self.view("readings"), points])
        fit = self._scaling.better_fit(readings)
        if fit is not None:
            unlearned = type(self)(**self._get_constructor_parameters()).state_dict()
            self.load_state_dict(unlearned | {"reading_fit": fit})
        self._add_record("readings", np.zeros((0, 0)) if is_last else readings)

    def _add_values(self, name: str, values: np.ndarray) -> None:
        self._parameters[name] = th.nn.Parameter(th.from_numpy(values), requires_grad=False)
        self._layouts[name] = values.shape, values.dtype

    def _add_record(self, name: str, values: np.ndarray) -> None:
        self._buffers[name] = th.from_numpy(values)
        self._layouts[name] = values.shape, values.dtype

    def view(self, name: str) -> np.ndarray:
        """
        Read or change a tensor through NumPy.

        :param name: An entry of the state dict.
        :return: An array that shares its memory.
        """
        tensor: Any = self._parameters[name] if name in self._parameters else self._buffers[name]
        array = tensor.numpy(force=tensor.requires_grad)
        if (array.shape, array.dtype) != self._layouts[name] or not array.flags.c_contiguous:
            raise ValueError(
                f"The parameter {name} has been replaced by one of another shape, type or order. "
                "Change parameters in place, or with set_parameters."
            )
        return array

    @property
    @abstractmethod
    def n_mask_rows(self) -> int:
        """:return: How many states, cells or anchors keep a mask."""

    @property
    def is_masked(self) -> bool:
        """:return: Whether it has learned with legal actions."""
        return self.view("action_masks").size > 0

    @property
    def reads_masks_from_observations(self) -> bool:
        """:return: Whether it is masked, and its observations are Dicts that hold the mask."""
        space: Any = self.observation_space
        if not (self.is_masked and has_mask_part(space, self.action_space)):
            return False
        return not isinstance(space[MASK_KEY], spaces.Box) or space[MASK_KEY].is_bounded("below")  # Not z-scores.

    @property
    def knows_all_masks(self) -> bool:
        """:return: Whether it has a mask for every state of a finite space."""
        known = self.view("masks_known")
        return known.size > 0 and bool(known.all())

    def expect_masks(self) -> None:
        """Make room for masks of legal actions, unless there is some."""
        if not self.is_masked:
            self._add_record("action_masks", np.ones((self.n_mask_rows, self.actions.n), dtype=bool))
            self._add_record("masks_known", np.zeros(self.n_mask_rows if self.observations.finite else 0, dtype=bool))

    def learn_masks(self, legal: np.ndarray) -> None:
        """
        Take the masks of all states at once, where they are not known yet.

        :param legal: ``[S, A]`` booleans. A row that allows nothing is not known.
        """
        self.expect_masks()
        known = self.view("masks_known")
        is_new = ~known & legal.any(axis=1)
        self.view("action_masks")[is_new] = legal[is_new]
        known[is_new] = True

    def forget_masks(self) -> None:
        """Allow every action from now on."""
        self._add_record("action_masks", np.zeros((0, 0), dtype=bool))
        self._add_record("masks_known", np.zeros(0, dtype=bool))

    def remembered_masks(self, points: np.ndarray) -> np.ndarray:
        """
        What a masked policy knows of the legal actions.

        :param points: Observations, as ``observations`` gives them.
        :return: Each one's mask. One that is not known allows nothing.
        """
        if self.reads_masks_from_observations:
            return masks_or_unknown(self.observations.restore(points)[MASK_KEY], self.actions)
        if self.grid is None or not self.observations.finite:
            return np.zeros((len(points), self.actions.n), dtype=bool)
        states = self.grid.locate(points)
        return self.view("action_masks")[states] & self.view("masks_known")[states, np.newaxis]

    def legal_actions(self, points: np.ndarray, action_masks: ArrayLike | None) -> np.ndarray | None:
        """
        The masks to predict with.

        :param points: Observations, as ``observations`` gives them.
        :param action_masks: The masks that the user gave, if any.
        :return: Those, or else the remembered ones, or None if every action is legal.
        """
        if action_masks is not None:
            return parse_masks(action_masks, self.actions, len(points))
        if not self.is_masked:
            return None
        if not (self.observations.finite or self.reads_masks_from_observations):
            raise refuse_without_masks()
        return known_masks(self.remembered_masks(points))

    @abstractmethod
    def q_values(self, points: np.ndarray) -> np.ndarray:
        """
        The value of each action, legal or not.

        :param points: Observations, as ``observations`` gives them.
        :return: ``[n, n_actions]`` values.
        """

    @abstractmethod
    def greedy(self) -> Any:
        """:return: The best actions as compiled evaluation takes them, or None if it cannot."""

    def _check_indices(self, state: dict[str, np.ndarray]) -> None:
        """Raise a ValueError if ``state`` would send a kernel out of bounds."""
        masks = state["action_masks"]
        known = state["masks_known"]
        n_rows = self.n_mask_rows
        masked = ((n_rows, self.actions.n), (n_rows if self.observations.finite else 0,))
        if (masks.shape, known.shape) not in (((0, 0), (0,)), masked) or not masks.any(axis=1).all():
            raise ValueError("The parameters action_masks and masks_known do not belong to a model like this.")
        fit = state["reading_fit"]
        if self._scaling is None:
            width = 0
        else:
            width = self.observations.n_dimensions
        if fit.shape not in ((0, 0), (2, width)) or state["readings"].shape[1] not in (0, width):
            raise ValueError("The parameters reading_fit and readings do not belong to a model like this.")

    def check_state(self) -> None:
        """Raise a ValueError if a tensor has been edited so that a kernel, which checks no index, would go astray."""
        self._check_indices({name: self.view(name) for name in self._layouts})

    def best_actions(self, points: np.ndarray, legal: np.ndarray | None = None) -> np.ndarray:
        """
        The best legal actions.

        :param points: Observations, as ``observations`` gives them.
        :param legal: Their masks, or None.
        :return: The actions' indices.
        """
        return best_legal(self.q_values(points), legal)

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        *,
        action_masks: ArrayLike | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """
        The best legal action.

        :param observation: One observation, or a batch.
        :param state: Accepted for SB3's sake. Only recurrent policies have one.
        :param episode_start: Likewise.
        :param deterministic: Ignored. As with DQN, it is the model's ``predict`` that explores.
        :param action_masks: The legal actions. In a finite space the policy remembers those that it has seen.
        :return: The action or the actions, and ``state``.
        """
        points, batched = self.observations.parse(observation)
        actions = self.actions.from_indices(self.best_actions(points, self.legal_actions(points, action_masks)))
        return (actions if batched else actions[0]), state

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        if th.jit.is_tracing() or th.compiler.is_exporting():
            raise ValueError(
                f"{type(self).__name__} computes in NumPy, so a trace or an export would record one fixed answer. "
                "Use sb3_robust.export_onnx, or the model's to_csv."
            )
        if isinstance(observation, dict):
            return th.as_tensor(self.predict({key: part.numpy() for key, part in observation.items()})[0])
        return th.as_tensor(self.predict(observation.numpy())[0])

    def forward(self, observation: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        """
        :meth:`predict`, for tensors.

        :param observation: A batch.
        :param deterministic: Ignored.
        :return: The actions.
        """
        return self._predict(observation, deterministic)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {"observation_space": self.observation_space, "action_space": self.action_space, **self._settings}

    @classmethod
    def load(cls: type[Self], path: str, device: th.device | str = "auto") -> Self:
        """
        Load what ``policy.save`` wrote.

        :param path: The file.
        :param device: Accepted for SB3's sake. The policy stays on the CPU.
        :return: A new policy.
        """
        return super().load(path, device="cpu")

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """
        Check all the tensors, and only then copy them in.

        :param state_dict: The tensors by name.
        :param strict: Whether every one must be given.
        :param assign: Ignored.
        :return: The missing and the unexpected names, as torch gives them.
        """
        own = self.state_dict()
        if strict:
            state_dict = with_added_tensors(state_dict, own)
        if strict and own.keys() != state_dict.keys():
            raise ValueError(f"{type(self).__name__} needs the parameters {list(own)}, not {list(state_dict)}.")
        given = {name: th.as_tensor(value).detach().cpu() for name, value in state_dict.items()}
        merged = {name: given.get(name, tensor).to(tensor.dtype) for name, tensor in own.items()}
        for name, tensor in merged.items():
            if tensor.ndim != own[name].ndim or (name not in self.growing and tensor.shape != own[name].shape):
                raise ValueError(
                    f"The parameter {name} has shape {tuple(tensor.shape)}, not {tuple(own[name].shape)}. "
                    "It comes from a model with other spaces or settings."
                )
            if not th.isfinite(tensor).all():
                raise ValueError(f"The parameter {name} must be finite, but holds NaN or infinity.")
        self._check_indices({name: tensor.numpy() for name, tensor in merged.items()})
        for name in self.growing:
            self._add_record(name, merged[name].numpy().copy())
        if self._scaling is not None:
            if self.view("reading_fit").size:
                self._scaling.fit[:] = self.view("reading_fit")
            else:
                self._scaling.fit[:] = 0.0
        self.revision += 1
        return super().load_state_dict(given, strict=strict)

    def load_from_vector(self, vector: np.ndarray) -> None:
        """
        The inverse of ``parameters_to_vector``. SB3's own would round to float32.

        :param vector: All the parameters, end to end.
        """
        parameters = dict(self.named_parameters())
        sizes = [tensor.numel() for tensor in parameters.values()]
        parts = np.split(finite_array("vector", vector, (sum(sizes),)), np.cumsum(sizes)[:-1])
        pairs = zip(parameters.items(), parts, strict=True)
        self.load_state_dict({name: part.reshape(tensor.shape) for (name, tensor), part in pairs}, strict=False)
