"""The base of both policies."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy

from sb3_robust.common.spaces import Actions, Observations
from sb3_robust.common.validation import finite_array


class ArrayPolicy(BasePolicy):
    """A policy whose state is CPU tensors, which the kernels change through NumPy views."""

    growing: tuple[str, ...] = ()
    """The tensors whose number of rows may differ in a state dict."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, **settings: Any) -> None:
        super().__init__(observation_space, action_space)
        self.observations = Observations(observation_space)
        self.actions = Actions(action_space)
        self._settings = settings
        # Counts replacements of the state, so that a running learner notices them.
        self.revision = 0

    def _add_values(self, name: str, values: np.ndarray) -> None:
        self._parameters[name] = th.nn.Parameter(th.from_numpy(values), requires_grad=False)

    def _add_record(self, name: str, values: np.ndarray) -> None:
        self._buffers[name] = th.from_numpy(values)

    def view(self, name: str) -> np.ndarray:
        """The entry ``name`` of the state dict, as an array that shares its memory."""
        tensor: Any = self._parameters[name] if name in self._parameters else self._buffers[name]
        return tensor.numpy()

    @abstractmethod
    def q_values(self, points: np.ndarray) -> np.ndarray:
        """``[n, n_actions]`` values of the points that ``observations`` gives."""

    @abstractmethod
    def _check_indices(self, state: dict[str, np.ndarray]) -> None:
        """Raise a ValueError if ``state`` would send a kernel out of bounds."""

    def best_actions(self, points: np.ndarray) -> np.ndarray:
        """Action indices. The lowest wins a tie."""
        return self.q_values(points).argmax(axis=1)

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """The best action. As with DQN, it is the model's ``predict`` that explores."""
        points, batched = self.observations.parse(observation)
        actions = self.actions.from_indices(self.best_actions(points))
        return (actions if batched else actions[0]), state

    def _predict(self, observation: Any, deterministic: bool = False) -> th.Tensor:
        if isinstance(observation, dict):
            return th.as_tensor(self.predict({key: part.numpy() for key, part in observation.items()})[0])
        return th.as_tensor(self.predict(observation.numpy())[0])

    def forward(self, observation: Any, deterministic: bool = True) -> th.Tensor:
        return self._predict(observation, deterministic)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {"observation_space": self.observation_space, "action_space": self.action_space, **self._settings}

    @classmethod
    def load(cls, path: str, device: th.device | str = "auto") -> Any:
        """Load what ``policy.save`` wrote. It stays on the CPU, whatever the ``device``."""
        return super().load(path, device="cpu")

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Check all of ``state_dict``, and only then copy it in."""
        own = self.state_dict()
        if strict and own.keys() != state_dict.keys():
            raise ValueError(f"{type(self).__name__} needs the parameters {list(own)}, not {list(state_dict)}.")
        given = {name: th.as_tensor(value).detach().cpu() for name, value in state_dict.items()}
        merged = {name: given.get(name, tensor).to(tensor.dtype) for name, tensor in own.items()}
        for name, tensor in merged.items():
            fixed = slice(1 if name in self.growing else 0, None)
            if tensor.shape[fixed] != own[name].shape[fixed]:
                raise ValueError(
                    f"The parameter {name} has shape {tuple(tensor.shape)}, not {tuple(own[name].shape)}. "
                    "It comes from a model with other spaces or settings."
                )
            if not th.isfinite(tensor).all():
                raise ValueError(f"The parameter {name} must be finite, but holds NaN or infinity.")
        self._check_indices({name: tensor.numpy() for name, tensor in merged.items()})
        for name in self.growing:
            self._buffers[name] = merged[name].clone(memory_format=th.contiguous_format)
        self.revision += 1
        return super().load_state_dict(given, strict=strict)

    def load_from_vector(self, vector: np.ndarray) -> None:
        """The inverse of ``parameters_to_vector``. SB3's own would round to float32."""
        parameters = dict(self.named_parameters())
        sizes = [tensor.numel() for tensor in parameters.values()]
        parts = np.split(finite_array("vector", vector, (sum(sizes),)), np.cumsum(sizes)[:-1])
        pairs = zip(parameters.items(), parts, strict=True)
        self.load_state_dict({name: part.reshape(tensor.shape) for (name, tensor), part in pairs}, strict=False)
