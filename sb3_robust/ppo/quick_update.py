"""PPO's gradient and Adam's step for the default MLP, in kernels."""

import math
from collections.abc import Iterator

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_robust.kernels.interrupts import interrupt_deferred
from sb3_robust.kernels.jit import for_types_of
from sb3_robust.kernels.simd import aligned_zeros
from sb3_robust.ppo.losses import VALUE_LOSS, differentiate_policy_loss, differentiate_value_loss
from sb3_robust.ppo.network import Gradient, Network, adam_step, squared_length
from sb3_robust.ppo.plain_mlp import actor_layers, actor_of, critic_layers, critic_of, log_std_in, places_in, rows_of
from sb3_robust.ppo.update import Losses, Steps

# The one-hot codes of a whole rollout can be huge. Beyond so many entries, they are made for a batch at a time.
_MOST_ENTRIES = 1 << 22
_ADAMS_STATE = ("exp_avg", "exp_avg_sq")


class _Part:
    """The actor or the critic, with its gradient and Adam's state in the same layout."""

    def __init__(
        self, network: Network, layers: list[nn.Linear], log_std: th.Tensor | None, optimizer: th.optim.Optimizer
    ) -> None:
        self.network = network
        self._layers = layers
        self._log_std = log_std
        self._optimizer = optimizer
        shape = network.numbers.shape
        self.gradient = Gradient(
            numbers=aligned_zeros(*shape),
            errors=aligned_zeros(2, len(network.inputs), shape[1]),
            transposed=aligned_zeros(shape[1], shape[1]),
        )
        self._moments = {name: aligned_zeros(*shape) for name in _ADAMS_STATE}
        self._count = 0.0
        for name, moments in self._moments.items():
            for tensor, place in self.places_in(moments):
                state = optimizer.state[tensor]
                if state and state[name].shape != tensor.shape:
                    raise ValueError("The optimizer's state has other shapes than the policy. Is it another network's?")
                if state:
                    place[:] = state[name].numpy()
                    self._count = max(self._count, float(state["step"]))
        arrays = (network.numbers, self.gradient.numbers, *self._moments.values())
        self._flat = [array.ravel() for array in arrays]

    def places_in(self, numbers: np.ndarray) -> Iterator[tuple[th.Tensor, np.ndarray]]:
        return places_in(numbers, self._layers, self._log_std)

    def step(self, scale: float) -> None:
        [group] = self._optimizer.param_groups
        betas = (float(group["betas"][0]), float(group["betas"][1]))
        self._count += 1
        values, gradient, means, squares = self._flat
        adam_step(values, gradient, means, squares, scale, float(group["lr"]), betas, float(group["eps"]), self._count)

    def write_back(self) -> None:
        """Into the torch tensors and their optimizer, so that either can go on from the other."""
        for tensor, place in self.places_in(self.network.numbers):
            tensor.detach().numpy()[:] = place
            self._optimizer.state[tensor]["step"] = th.tensor(self._count)
        for name, moments in self._moments.items():
            for tensor, place in self.places_in(moments):
                self._optimizer.state[tensor][name] = th.from_numpy(place.copy())


class QuickLearner:
    """Does what ``AutogradLearner`` does, to float32 rounding."""

    def __init__(
        self, policy: ActorCriticPolicy, steps: Steps, losses: Losses, batch_size: int, has_critic: bool
    ) -> None:
        self._policy = policy
        self._steps = steps
        self._losses = losses
        self._actor = actor_of(policy, batch_size)
        self.parts = [_Part(self._actor.network, actor_layers(policy), log_std_in(policy), policy.optimizer)]
        if has_critic:
            self.parts.append(_Part(critic_of(policy, batch_size), critic_layers(policy), None, policy.optimizer))
        self._scratch = np.zeros(self._actor.network.widths[-1])
        is_small = len(steps.actions) * self.parts[-1].network.widths[0] <= _MOST_ENTRIES
        self._rows = rows_of(policy, steps.observations) if is_small else None
        self._entry_points: dict[object, object] = {}

    def _call(self, compiled: object, *arguments: object) -> float:
        """Working out the arguments' types takes a tenth as long as a batch does, and they stay the same."""
        if compiled not in self._entry_points:
            self._entry_points[compiled] = for_types_of(compiled, *arguments)
        return self._entry_points[compiled](*arguments)  # type: ignore[operator]

    def backward(self, batch: np.ndarray, is_own: np.ndarray, advantages: np.ndarray) -> np.ndarray:
        steps = self._steps
        settings = self._losses
        if self._rows is None:
            rows = rows_of(self._policy, steps.observations_at(batch))
            places = np.arange(len(batch))
        else:
            rows = self._rows
            places = batch
        losses = np.zeros(VALUE_LOSS + 1)
        self._call(
            differentiate_policy_loss,
            self._actor,
            self.parts[0].gradient,
            rows,
            places[is_own],
            batch[is_own],
            steps.actions,
            steps.log_probs,
            advantages[is_own],
            settings.clip_range,
            settings.ent_coef,
            self._scratch,
            losses,
        )
        for critic in self.parts[1:]:
            losses[VALUE_LOSS] = self._call(
                differentiate_value_loss,
                critic.network,
                critic.gradient,
                rows,
                places,
                batch,
                steps.values,
                steps.returns,
                settings.clip_range_vf,
                settings.vf_coef,
            )
        return losses

    def step(self) -> None:
        length = math.sqrt(sum(squared_length(part.gradient.numbers) for part in self.parts))
        if not math.isfinite(length):
            raise ValueError("The gradient is not finite. Lower learning_rate, or leave normalize on.")
        for part in self.parts:
            part.step(min(self._losses.max_grad_norm / (length + 1e-6), 1.0))

    def finish(self) -> None:
        with interrupt_deferred():
            for part in self.parts:
                part.write_back()
