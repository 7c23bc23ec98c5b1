"""Which policies the kernels of ``network.py`` can stand in for, and copies of those in their layout."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.preprocessing import get_flattened_obs_dim
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from stable_baselines3.common.utils import obs_as_tensor
from torch import nn

from sb3_robust.common.classes import has_own_methods
from sb3_robust.common.spaces import Batch
from sb3_robust.compiled.stacks import StepwiseOnlyError
from sb3_robust.kernels.simd import aligned_zeros, padded
from sb3_robust.ppo.losses import Actor
from sb3_robust.ppo.memory import Memory
from sb3_robust.ppo.network import Network, Scale
from sb3_robust.ppo.policy import HistoryPolicy
from sb3_robust.ppo.rows import Layout
from sb3_robust.ppo.scaling import ActionScaling

# Beyond this the arithmetic outweighs torch's overhead, and torch has the better use of threads.
_WIDEST = 512


def why_no_plain_mlp(policy: ActorCriticPolicy) -> str | None:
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
        n_layers = len(kinds) // 2
        if kinds != [nn.Linear, nn.Tanh] * n_layers and kinds != [nn.Linear, nn.ReLU] * n_layers:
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
    actor = actor_layers(policy)
    critic = critic_layers(policy)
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


def actor_layers(policy: ActorCriticPolicy) -> list[nn.Linear]:
    return [*list(policy.mlp_extractor.policy_net)[::2], policy.action_net]  # type: ignore[list-item]


def critic_layers(policy: ActorCriticPolicy) -> list[nn.Linear]:
    return [*list(policy.mlp_extractor.value_net)[::2], policy.value_net]  # type: ignore[list-item]


def rows_of(policy: ActorCriticPolicy, inputs: Batch) -> np.ndarray:
    """What the rollout buffer holds, as flat rows that are not yet scaled."""
    is_flat = isinstance(policy.observation_space, spaces.Box) or getattr(policy, "takes_rows", False)
    if isinstance(inputs, np.ndarray) and inputs.dtype.kind == "f" and is_flat:
        return np.ascontiguousarray(inputs, np.float32).reshape(len(inputs), -1)
    tensors = obs_as_tensor(inputs, policy.device)
    features: th.Tensor | tuple[th.Tensor, th.Tensor]
    if isinstance(policy, HistoryPolicy):
        features = policy.rows_of(tensors)
    else:
        features = policy.extract_features(tensors)
    rows = features[0] if isinstance(features, tuple) else features
    return np.ascontiguousarray(rows.cpu().numpy())


def _scale_of(policy: ActorCriticPolicy, width: int) -> Scale:
    scale = Scale(np.zeros(width, np.float32), np.ones(width, np.float32), np.full(width, np.inf, np.float32))
    if isinstance(policy, HistoryPolicy) and policy.input_scaling is not None:
        for own, terms in zip(scale, policy.input_scaling.terms(), strict=True):
            own[: len(terms)] = terms.numpy()[:width]
    return scale


def places_in(
    numbers: np.ndarray, layers: Sequence[nn.Linear], log_std: th.Tensor | None
) -> Iterator[tuple[th.Tensor, np.ndarray]]:
    """Each tensor of a network, with the view of the same shape that stands for it in an array of its layout."""
    first = 0
    for layer in layers[:-1]:
        n_units, n_inputs = layer.weight.shape
        yield layer.weight, numbers[first : first + n_inputs, :n_units].T
        yield layer.bias, numbers[first + n_inputs, :n_units]
        first += n_inputs + 1
    n_outputs, n_inputs = layers[-1].weight.shape
    yield layers[-1].weight, numbers[first : first + n_outputs, :n_inputs]
    yield layers[-1].bias, numbers[first + n_outputs, :n_outputs]
    if log_std is not None:
        yield log_std, numbers[-1, :n_outputs]


def _copy_of(
    policy: ActorCriticPolicy,
    layers: list[nn.Linear],
    activations: nn.Sequential,
    log_std: th.Tensor | None,
    max_rows: int,
) -> Network:
    widths = [layers[0].weight.shape[1], *(len(layer.weight) for layer in layers)]
    first_rows = np.cumsum([0, *(width + 1 for width in widths[:-2])])
    row_width = padded(max(*widths[1:], widths[-2]))
    network = Network(
        numbers=aligned_zeros(first_rows[-1] + widths[-1] + 2, row_width),
        widths=np.array(widths),
        first_rows=first_rows,
        is_tanh=any(isinstance(layer, nn.Tanh) for layer in activations),
        scale=_scale_of(policy, widths[0]),
        # Only the last layer reads its inputs by whole lanes.
        inputs=aligned_zeros(max_rows, widths[0] if len(layers) > 1 else row_width),
        hidden=aligned_zeros(len(layers) - 1, max_rows, row_width),
        outputs=np.zeros((max_rows, widths[-1]), np.float32),
    )
    for tensor, place in places_in(network.numbers, layers, log_std):
        place[:] = tensor.detach().numpy()
    return network


def log_std_in(policy: ActorCriticPolicy) -> th.Tensor | None:
    if isinstance(policy.action_space, spaces.Box):
        return policy.log_std
    return None


def actor_of(policy: ActorCriticPolicy, max_rows: int) -> Actor:
    """:param max_rows: The size of the largest batch."""
    network = _copy_of(policy, actor_layers(policy), policy.mlp_extractor.policy_net, log_std_in(policy), max_rows)
    return Actor(network, n_values_of(policy.action_space))


def critic_of(policy: ActorCriticPolicy, max_rows: int) -> Network:
    return _copy_of(policy, critic_layers(policy), policy.mlp_extractor.value_net, None, max_rows)


def n_values_of(space: spaces.Space) -> np.ndarray:
    """For each component of a discrete space, the length of its one-hot code. A Box has none."""
    if isinstance(space, spaces.Discrete):
        return np.array([space.n], np.int64)
    if isinstance(space, spaces.MultiDiscrete):
        return np.ravel(space.nvec).astype(np.int64)
    return np.zeros(0, np.int64)


def _action_terms(policy: ActorCriticPolicy) -> np.ndarray:
    space = policy.action_space
    if not isinstance(space, spaces.Box):
        return np.zeros((8, 0), np.float32)
    scaling = None
    if isinstance(policy, HistoryPolicy):
        scaling = policy.action_scaling
    scaling = scaling or ActionScaling(space, is_unit=False, centres_memory=False)
    terms = [scaling.low, scaling.high, scaling.centre, scaling.half_range, scaling.memory_offset, scaling.memory_gain]
    return np.array([*(each.numpy() for each in terms), space.low.ravel(), space.high.ravel()], np.float32)


def layout_of(policy: ActorCriticPolicy, range_places: Sequence[int] = ()) -> Layout:
    """
    Or a ``StepwiseOnlyError``, if kernels cannot play the policy.

    :param range_places: As ``Layout`` has them. The actor alone needs none.
    """
    reason = why_no_plain_mlp(policy)
    if reason is not None:
        raise StepwiseOnlyError(reason)
    space = policy.observation_space
    is_discrete = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    if np.any(getattr(space, "start", 0)) or np.any(getattr(policy.action_space, "start", 0)):
        raise StepwiseOnlyError("the observations or the actions do not start at 0")
    if not is_discrete and (not isinstance(space, spaces.Box) or space.dtype == np.uint8):
        raise StepwiseOnlyError(f"observations from {space} are not compiled")
    n_features = int(policy.features_dim)
    memory = Memory(n_features, int(get_flattened_obs_dim(policy.action_space)), 0, (), False)
    if isinstance(policy, HistoryPolicy):
        memory = policy.memory
    return Layout(
        n_values=n_values_of(space),
        n_features=n_features,
        history=memory.history,
        spans=np.array(memory.spans, np.float32),
        keeps_changes=memory.keeps_changes,
        n_choices=n_values_of(policy.action_space),
        n_action_features=memory.n_action_features,
        action_terms=_action_terms(policy),
        range_places=np.array(range_places, np.int64),
        width=n_features + memory.width + len(range_places),
    )
