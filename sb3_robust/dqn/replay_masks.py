"""Masks ride in a replay buffer's actions, so that every kind of buffer samples, saves and relabels them."""

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer


def has_room_for_masks(buffer: ReplayBuffer) -> bool:
    return buffer.action_dim > 1


def make_room_for_masks(buffer: ReplayBuffer, n_actions: int) -> None:
    if getattr(buffer, "n_steps", 1) > 1:
        raise ValueError("n_steps above 1 cannot be used with legal actions: it loses the last state's mask.")
    if has_room_for_masks(buffer):
        return
    if buffer.size():
        raise ValueError(
            "The replay buffer holds transitions without masks, and this environment has legal actions. "
            "Start with an empty buffer, or pass use_masking=False."
        )
    buffer.action_dim = 1 + 2 * n_actions
    dtype = np.int16 if n_actions < 1 << 15 else np.int32
    buffer.actions = np.zeros((*buffer.actions.shape[:2], buffer.action_dim), dtype)


def packed(actions: np.ndarray, masks: np.ndarray, next_masks: np.ndarray) -> np.ndarray:
    return np.column_stack([actions, masks, next_masks])


def unpacked(stored: th.Tensor) -> tuple[th.Tensor, th.Tensor | None, th.Tensor | None]:
    """The actions, their states' masks and the next states', or None for both."""
    if stored.shape[1] == 1:
        return stored.long(), None, None
    masks, next_masks = stored[:, 1:].bool().chunk(2, dim=1)
    return stored[:, :1].long(), masks, next_masks
