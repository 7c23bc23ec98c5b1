"""Which policies ``network`` can stand in for, and the learner that uses it."""

import functools
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.preprocessing import get_flattened_obs_dim
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from threadpoolctl import ThreadpoolController
from torch import nn

from sb3_robust.common.classes import has_own_methods
from sb3_robust.ppo.network import VALUE_LOSS, Adam, Head, Network, differentiate_surrogate, differentiate_value_loss
from sb3_robust.ppo.policy import HistoryPolicy
from sb3_robust.ppo.update import Steps

# Beyond this the arithmetic outweighs torch's overhead, and torch has the better use of threads.
_WIDEST = 512


def why_no_plain_mlp(policy: Any) -> str | None:
    """Why ``network`` cannot compute what the policy does, or None if it can."""
    if type(policy) not in (ActorCriticPolicy, MultiInputActorCriticPolicy, HistoryPolicy) or has_own_methods(policy):
        return f"the policy is a {type(policy).__name__}, not the default MLP"
    extractor = policy.features_extractor
    if type(extractor) not in (FlattenExtractor, CombinedExtractor) or list(extractor.parameters()):
        return "the policy has a features extractor"
    if policy.use_sde or isinstance(policy.action_space, spaces.MultiBinary):
        return "gSDE and MultiBinary actions are not compiled"
    for hidden in (policy.mlp_extractor.policy_net, policy.mlp_extractor.value_net):
        kinds = [type(layer) for layer in hidden]
        if kinds not in ([nn.Linear, activation] * (len(kinds) // 2) for activation in (nn.Tanh, nn.ReLU)):
            return "only linear layers with Tanh or ReLU are compiled"
    if not _layers_fit(policy):
        return "the policy's layers have been replaced by others"
    hooks = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    if any(vars(module)[name] for module in policy.modules() for name in hooks):
        return "a layer has a hook"
    for tensor in policy.parameters():
        if not (tensor.is_cpu and tensor.dtype == th.float32 and tensor.is_contiguous()):
            return "the policy is not in float32 on the CPU"
        if len(tensor) > _WIDEST:
            return f"a layer has more than {_WIDEST} units"
    return None


def _layers_fit(policy: ActorCriticPolicy) -> bool:
    """Kernels check no index, so each layer must take what the one before gives, and the last give what is needed."""
    space = policy.action_space
    n_outputs = get_flattened_obs_dim(space)
    if isinstance(space, spaces.Box) and policy.log_std.shape != (n_outputs,):
        return False
    actor = [*list(policy.mlp_extractor.policy_net)[::2], policy.action_net]
    critic = [*list(policy.mlp_extractor.value_net)[::2], policy.value_net]
    critic_width = getattr(policy, "row_width", policy.features_dim)
    actor_width = getattr(policy.mlp_extractor, "actor_width", critic_width)
    for layers, width, last_width in ((actor, actor_width, n_outputs), (critic, critic_width, 1)):
        for layer in layers:
            if type(layer) is not nn.Linear or layer.bias is None or not isinstance(layer.weight, nn.Parameter):
                return False
            if layer.weight.shape != (layer.out_features, width) or layer.bias.shape != (layer.out_features,):
                return False
            width = layer.out_features
        if width != last_width:
            return False
    return len(list(policy.parameters())) == 2 * len(actor + critic) + isinstance(space, spaces.Box)


def has_plain_adam(policy: ActorCriticPolicy) -> bool:
    """Whether its optimizer moves all of its parameters and no others, as ``network`` would."""
    optimizer = policy.optimizer
    if type(optimizer) is not th.optim.Adam or len(optimizer.param_groups) > 1 or has_own_methods(optimizer):
        return False
    [group] = optimizer.param_groups
    learned = {id(tensor) for tensor in group["params"] if tensor.requires_grad and not tensor._backward_hooks}
    has_extras = any(group[name] for name in ("weight_decay", "amsgrad", "maximize"))
    return learned == set(map(id, policy.parameters())) and not has_extras


def rows_of(policy: Any, inputs: Any) -> np.ndarray:
    """What the first layers of a plain MLP get."""
    features = policy.extract_features(inputs)
    return (features[0] if isinstance(features, tuple) else features).numpy()


@functools.cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def on_one_thread() -> AbstractContextManager:
    """NumPy's threads take longer to wake than these products take, and once woken they keep a core busy."""
    return _thread_pools().limit(limits=1, user_api="blas")


class QuickLearner:
    """Does what ``AutogradLearner`` does, to float32 rounding."""

    def __init__(self, policy: Any, steps: Steps, batch_size: int) -> None:
        self._steps, self._head = steps, Head.of(policy)
        self._actor = Network(policy.mlp_extractor.policy_net, policy.action_net, batch_size)
        self._critic = Network(policy.mlp_extractor.value_net, policy.value_net, batch_size)
        self._policy = policy
        self.parameters = [*self._actor.parameters, *self._critic.parameters]
        if hasattr(policy, "log_std"):
            self.parameters.append(policy.log_std)
        self._adam = Adam(policy.optimizer, self.parameters)

    def _rows_of(self, batch: np.ndarray) -> np.ndarray:
        """A batch at a time, since the one-hot codes of a whole rollout can be huge."""
        seen = self._steps.observations
        is_box = isinstance(self._policy.observation_space, spaces.Box)
        if isinstance(seen, dict):
            return rows_of(self._policy, {key: th.from_numpy(part[batch]) for key, part in seen.items()})
        if seen.dtype == np.float32 and (isinstance(self._policy, HistoryPolicy) or is_box):
            return seen.take(batch, axis=0).reshape(len(batch), -1)
        return rows_of(self._policy, th.from_numpy(seen[batch]))

    def backward(self, batch: np.ndarray, is_own: np.ndarray, advantages: np.ndarray, has_critic: bool) -> np.ndarray:
        steps, own = self._steps, batch[is_own]
        rows = self._rows_of(batch)
        outputs = self._actor.forward(np.ascontiguousarray(rows[is_own, : self._actor.n_inputs]))
        played = (steps.actions.take(own, axis=0), steps.log_probs[own], advantages[is_own])
        by_log_std, losses = differentiate_surrogate(self._head, outputs, played, steps.clip_range, steps.ent_coef)
        self._actor.backward(outputs)
        if has_critic:
            values = self._critic.forward(rows)
            losses[VALUE_LOSS] = differentiate_value_loss(
                values.ravel(), steps.values[batch], steps.returns[batch], steps.clip_range_vf, steps.vf_coef
            )
            self._critic.backward(values)
        self.gradients = [*self._actor.gradients, *self._critic.gradients, by_log_std][: len(self.parameters)]
        return losses

    def step(self) -> None:
        self._adam.step(self.gradients, self._steps.max_grad_norm)
