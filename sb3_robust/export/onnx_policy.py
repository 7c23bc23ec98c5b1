"""Plays an exported file as an SB3 model is played."""

import json
import os
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_robust.base.layers import n_rows_in
from sb3_robust.common.extras import require
from sb3_robust.common.masks import MASK_KEY
from sb3_robust.envs.table_env import labels_of
from sb3_robust.export.inputs import name_of_input, parts_of
from sb3_robust.export.memory import EPISODE_START, STATE

_DTYPES = {"tensor(float)": "float32", "tensor(double)": "float64"}


class OnnxPolicy:
    """
    A file that ``export_onnx`` wrote.

    :param env: The environment that it is to play in.
    :ivar wrappers_held: The names of the wrappers whose work the file does.
    :ivar wrappers_left_out: The names of those that it leaves to the environment.
    """

    has_table = False

    def __init__(self, path: str | os.PathLike[str], env: gym.Env) -> None:
        require("onnxruntime", "onnx")
        import onnxruntime

        content = Path(path).read_bytes()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        try:
            self._session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors have no common base.
            raise ValueError(f"{path} is no ONNX file that can be run: {error}") from None
        metadata = self._session.get_modelmeta().custom_metadata_map
        self.wrappers_held: list[str] = json.loads(metadata.get("wrappers_held", "[]"))
        self.wrappers_left_out: list[str] = json.loads(metadata.get("wrappers_left_out", "[]"))
        self._inputs = {each.name: each for each in self._session.get_inputs()}
        self._parts = parts_of(env.observation_space)
        self._action_space = env.action_space
        self.use_masking = MASK_KEY in self._inputs and MASK_KEY not in self._parts
        self._check_fits(path)
        labels = labels_of(env.unwrapped)
        self._state_numbers = _numbers_in_file(labels.states, metadata.get("state_labels"))
        self._action_numbers = _numbers_in_file(labels.actions, metadata.get("action_labels"))

    def _check_fits(self, path: str | os.PathLike[str]) -> None:
        given = {name_of_input(key): tuple(part.shape) for key, part in self._parts.items()}
        others = (STATE, EPISODE_START, MASK_KEY)
        taken = {
            name: tuple(each.shape[1:]) for name, each in self._inputs.items() if name in given or name not in others
        }
        actions = tuple(self._session.get_outputs()[0].shape[1:])
        if not taken.items() <= given.items() or actions != self._action_space.shape:
            raise ValueError(
                f"{path} takes observations of the shapes {taken} and gives actions of the shape {actions}. The "
                f"environment has {given} and {self._action_space.shape}. Give it the environment that it was made for."
            )

    def predict(
        self,
        observation: Any,
        state: np.ndarray | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = True,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """For a batch of observations."""
        if self._state_numbers is not None:
            observation = self._state_numbers[observation]
        arrays = {name_of_input(key): observation if key is None else observation[key] for key in self._parts}
        if self.use_masking:
            arrays[MASK_KEY] = action_masks
        if STATE in self._inputs:
            shape = (n_rows_in(observation), self._inputs[STATE].shape[1])
            arrays[STATE] = np.zeros(shape) if state is None else state
            arrays[EPISODE_START] = episode_start
        typed = {}
        for name, each in self._inputs.items():
            typed[name] = np.asarray(arrays[name], dtype=_DTYPES.get(each.type, each.type[len("tensor(") : -1]))
        actions, *next_state = self._session.run(None, typed)
        if self._action_numbers is not None:
            actions = (actions[:, np.newaxis] == self._action_numbers).argmax(axis=1)
        return actions.astype(self._action_space.dtype), next(iter(next_state), None)


def _numbers_in_file(labels: Any, described: str | None) -> np.ndarray | None:
    """For each of a table's labels, the number by which the file knows it."""
    if labels is None or described is None:
        return None
    numbers = {json.dumps(label): int(number) for number, label in json.loads(described).items()}
    try:
        return np.array([numbers[json.dumps(label, default=str)] for label in labels])
    except KeyError as error:
        raise ValueError(f"The file does not know the label {error}. Give it the table that it was made for.") from None
