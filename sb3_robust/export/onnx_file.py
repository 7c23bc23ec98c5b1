"""Exports a policy, runs the result, and only then writes it."""

import json
import logging
import os
import warnings
import zipfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_robust.base.array_policy import ArrayPolicy
from sb3_robust.common.classes import replaced
from sb3_robust.common.extras import require
from sb3_robust.common.files import check_writable, write_bytes
from sb3_robust.common.spaces import Observations
from sb3_robust.export.inputs import Inputs
from sb3_robust.export.policy_module import PolicyModule
from sb3_robust.planning.mdp.model_actions import is_recurrent

OPSET = 18
_LOGGER_OF_MISSING_TORCHVISION = "torch.onnx._internal.exporter._registration"
_MOST_SAMPLES = 1000
_FEWEST_SAMPLES = 16
_NUMBERS_TO_SAMPLE = 2_000_000
_STEPS_WITH_MEMORY = 6
# Two libraries round differently, so a near tie can fall the other way, and a continuous action differ a little.
_SHARE_OF_TIES = 0.002
_SHARE_OF_RANGE = 1e-3


def _episodes(inputs: Inputs, arrays: list[np.ndarray]) -> list[tuple[list[np.ndarray], np.ndarray]]:
    """For each step of the trial, the inputs and where an episode starts. One step will do without a memory."""
    n_steps = _STEPS_WITH_MEMORY if inputs.state_size else 1
    rows = np.arange(len(arrays[0]))
    return [
        ([np.roll(array, step, axis=0) for array in arrays], (rows % _STEPS_WITH_MEMORY == step) | (step == 0))
        for step in range(n_steps)
    ]


def _predicted(model: BaseAlgorithm, inputs: Inputs, sampled: list[np.ndarray]) -> np.ndarray:
    """What the model does in its VecEnv, by SB3's own code: ``[step, row]``."""
    state = None
    chosen = []
    for arrays, starts in _episodes(inputs, sampled):
        parts: dict[Any, np.ndarray] = dict(zip(inputs.parts, arrays, strict=False))
        given: dict[str, Any] = {"episode_start": starts} if inputs.state_size else {}
        if inputs.mask_width:
            given["action_masks"] = parts.get(inputs.mask_key or "", arrays[-1])
        seen: Any = tuple(parts.values()) if isinstance(inputs.space, spaces.Tuple) else parts.get(None, parts)
        for layer in inputs.seeing:
            seen = layer.see(seen)
        actions, state = model.predict(seen, state, deterministic=True, **given)
        if not inputs.state_size and (state is not None or is_recurrent(model)):
            raise ValueError(
                "The policy is recurrent, with a memory of its own making that the file would not keep. Use "
                "RobustPPO with a history, or sb3-contrib's RecurrentPPO."
            )
        for layer in inputs.acting:
            actions = layer.rescale(actions)
        chosen.append(actions if inputs.action_numbers is None else inputs.action_numbers[actions])
    return np.array(chosen)


def _metadata(inputs: Inputs) -> dict[str, str]:
    metadata = {
        "sb3_robust_version": version("sb3-robust"),
        "observation_space": str(inputs.space),
        "action_space": str(inputs.action_space),
        "wrappers_left_out": json.dumps(inputs.left_out),
        "wrappers_held": json.dumps([layer.name for layer in inputs.seeing + inputs.acting]),
    }
    for name, numbers, labels in (
        ("state_labels", inputs.state_numbers, inputs.labels.states),
        ("action_labels", inputs.action_numbers, inputs.labels.actions),
    ):
        if numbers is not None:
            metadata[name] = json.dumps(dict(zip(numbers.tolist(), labels or (), strict=True)), default=str)
    return metadata


def _converted(module: PolicyModule, inputs: Inputs, arrays: list[np.ndarray]) -> bytes:
    if inputs.state_size:
        memory = [th.zeros(2, inputs.state_size), th.ones(2, dtype=th.bool)]
    else:
        memory = []
    examples = (*(th.tensor(array[:2]) for array in arrays), *memory)
    batch = {0: th.export.Dim("batch")}
    with (
        warnings.catch_warnings(),
        replaced(logging.getLogger(_LOGGER_OF_MISSING_TORCHVISION), "disabled", True),
        replaced(th.distributions.Distribution, "_validate_args", False),  # These checks cannot be traced.
        th.no_grad(),
    ):
        warnings.simplefilter("ignore")  # The exporter speaks of its own insides.
        program = th.onnx.export(
            module,
            examples,
            input_names=inputs.names + inputs.memory_names,
            output_names=inputs.outputs,
            dynamic_shapes=(tuple(batch for _ in examples),),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # Stack traces, which hold the user's paths.
    program.model.metadata_props.update(_metadata(inputs))
    return program.model_proto.SerializeToString()


def _run(content: bytes, inputs: Inputs, sampled: list[np.ndarray], n_rows: int) -> np.ndarray:
    """The file's actions for the first rows: ``[step, row]``."""
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    state = [np.zeros((n_rows, inputs.state_size), np.float32)]
    chosen = []
    for arrays, starts in _episodes(inputs, sampled):
        given = zip(inputs.names + inputs.memory_names, [*arrays, *state, starts], strict=False)
        actions, *state = session.run(inputs.outputs, {name: array[:n_rows] for name, array in given})
        chosen.append(actions)
    return np.array(chosen)


def _count_disagreements(found: np.ndarray, expected: np.ndarray, space: spaces.Space) -> int:
    if found.shape != expected.shape:
        return len(expected)
    slack = 0
    if isinstance(space, spaces.Box):
        slack = _SHARE_OF_RANGE * np.minimum(space.high - space.low, 1e3)
    is_close = np.isclose(found, expected, rtol=0, atol=slack)
    return len(expected) - int(is_close.reshape(len(found), -1).all(axis=1).sum())


def _converted_and_tried(
    model: BaseAlgorithm, inputs: Inputs, arrays: list[np.ndarray], expected: np.ndarray, precision: th.dtype
) -> tuple[bytes, int]:
    """The file, and on how many observations it differs from ``predict``: on the first alone, and then on all."""

    def narrowed(array: np.ndarray) -> np.ndarray:
        if (array.dtype, precision) == (np.float64, th.float32):
            return array.astype(np.float32)
        return array

    arrays = [narrowed(array) for array in arrays]
    policy = PolicyModule(model, inputs, th.from_numpy(narrowed(expected)).dtype, precision)
    try:
        content = _converted(policy, inputs, arrays)
        found = np.hstack([_run(content, inputs, arrays, 1), _run(content, inputs, arrays, len(arrays[0]))])
    except Exception as error:  # The exporter and onnxruntime have many kinds, with no base in common.
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise ValueError(f"{type(model.policy).__name__} cannot be exported to ONNX: {cause:.300}") from error
    expected = np.hstack([expected[:, :1], expected])
    return content, _count_disagreements(np.concatenate(found), np.concatenate(expected), inputs.action_space)


def _check_is_no_model(path: Path) -> None:
    if path.suffix in (".zip", ".pkl") or (path.is_file() and zipfile.is_zipfile(path)):
        raise ValueError(f"{path} is the name of a saved model or its statistics. Name a file that ends in .onnx.")


def export_onnx(
    model: BaseAlgorithm,
    path: str | os.PathLike[str],
    *,
    vec_normalize: VecNormalize | None = None,
    already_wrapped: bool = False,
) -> None:
    """
    Write one ONNX file that gives the action of ``predict(deterministic=True)``, with no Python, torch or sb3_robust.

    Its input "observation" is a batch of raw observations, of any size, in the space's dtype. A network takes
    and gives float32 in place of float64, unless that changes its actions. A Dict has one input for
    each key, and a Tuple "observation_0", "observation_1" and so on. A model that was trained with masks also has the
    boolean input "action_mask". The output is "action".

    A policy with a memory also takes "state" (float32 ``[n, size]``, zeros at first) and "episode_start" (bool
    ``[n]``), and gives "next_state".

    onnxruntime first runs it on sampled observations. If it differs from ``predict``, or the policy cannot be exported,
    a ValueError gives the reason and ``path`` is left as it was. It needs the extra ``onnx``.

    :param model: One of this package's, or one of SB3 or sb3-contrib.
    :param path: The file to write.
    :param vec_normalize: The statistics that it was trained with. By default, those that the model was saved with, or
        those of its environment.
    :param already_wrapped: Whether the program that runs the file applies the wrappers that the file cannot hold, and
        those inside them. Without it, such wrappers are refused by name.
    """
    for module in ("onnx", "onnxscript", "onnxruntime"):
        require(module, "onnx")
    if not isinstance(model, BaseAlgorithm):
        raise TypeError(f"model must be a trained agent, not {type(model).__name__}. A plan has to_csv instead.")
    check_writable(Path(path))
    _check_is_no_model(Path(path))
    inputs = Inputs(model, vec_normalize, already_wrapped)
    n_rows = _NUMBERS_TO_SAMPLE // Observations(inputs.space).n_dimensions
    arrays = inputs.sample(min(max(n_rows, _FEWEST_SAMPLES), _MOST_SAMPLES), model.action_space)
    expected = _predicted(model, inputs, arrays)
    if inputs.state_numbers is not None:
        arrays[0] = inputs.state_numbers[arrays[0]]
    # Tables and tiles compute in float64. So must a network whose readings differ by less than float32 can tell.
    for precision in (th.float64,) if isinstance(model.policy, ArrayPolicy) else (th.float32, th.float64):
        content, n_wrong = _converted_and_tried(model, inputs, arrays, expected, precision)
        n_tried = expected.shape[0] * (expected.shape[1] + 1)
        if n_wrong <= _SHARE_OF_TIES * n_tried:
            write_bytes(Path(path), content)
            return
    raise ValueError(
        f"The exported policy differs from predict on {n_wrong} of {n_tried} sampled observations, so nothing was "
        "written. Does the model or its policy have a predict of its own, or draw random numbers?"
    )
