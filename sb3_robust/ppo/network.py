"""
The default MLP's arithmetic, on NumPy views of its torch tensors: both passes, PPO's losses, and Adam.

On networks this small, torch's overhead for each call costs several times what the arithmetic does.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_robust.kernels.jit import inline, kernel

POLICY_LOSS, ENTROPY_LOSS, APPROX_KL, CLIP_FRACTION, VALUE_LOSS = range(5)
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
_ZERO, _ONE, _FLAT = np.float32(0), np.float32(1), np.float32(9)
# A rational function of x * x, fitted so that x times it is tanh to float32 rounding. NumPy's tanh is far slower.
_P1, _P2, _P3, _P4 = map(np.float32, (0.133839802, 0.00349899595, 2.06612607e-05, 1.34198198e-08))
_Q1, _Q2, _Q3, _Q4 = map(np.float32, (0.467173016, 0.0258902059, 0.000329103817, 7.80472839e-07))


@inline
def _activate(values: np.ndarray, biases: np.ndarray, is_tanh: bool) -> None:
    if is_tanh:
        for unit in range(len(biases)):
            x = min(max(values[unit] + biases[unit], -_FLAT), _FLAT)
            square = x * x
            above = _ONE + square * (_P1 + square * (_P2 + square * (_P3 + square * _P4)))
            below = _ONE + square * (_Q1 + square * (_Q2 + square * (_Q3 + square * _Q4)))
            values[unit] = x * above / below
    else:
        for unit in range(len(biases)):
            values[unit] = max(values[unit] + biases[unit], _ZERO)


@kernel
def _activate_rows(rows: np.ndarray, biases: np.ndarray, is_tanh: bool) -> None:
    for row in range(len(rows)):
        _activate(rows[row], biases, is_tanh)


@kernel
def _through_activation(gradients: np.ndarray, outputs: np.ndarray, is_tanh: bool) -> None:
    if is_tanh:
        for entry in range(len(gradients)):
            gradients[entry] *= _ONE - outputs[entry] * outputs[entry]
    else:
        for entry in range(len(gradients)):
            gradients[entry] *= np.float32(outputs[entry] > 0)


def _view(tensor: th.Tensor) -> np.ndarray:
    return tensor.detach().numpy()


class Network:
    """
    Linear layers with an activation between them.

    :param hidden: SB3's sequence of layers and activations.
    :param head: The last layer.
    :param max_rows: The size of the largest batch.
    :ivar gradients: For each of ``parameters``, what :meth:`backward` found.
    """

    def __init__(self, hidden: nn.Sequential, head: Any, max_rows: int) -> None:
        layers: list[Any] = [*list(hidden)[::2], head]
        self.is_tanh = any(isinstance(layer, nn.Tanh) for layer in hidden)
        self.n_inputs = layers[0].in_features
        self.parameters = [tensor for layer in layers for tensor in (layer.weight, layer.bias)]
        self.gradients = [np.zeros(tensor.shape, np.float32) for tensor in self.parameters]
        self.weights, self.biases = [_view(each.weight) for each in layers], [_view(each.bias) for each in layers]
        self._outputs = [np.empty((max_rows, layer.out_features), np.float32) for layer in layers]
        self._errors = [np.empty_like(outputs) for outputs in self._outputs[:-1]]
        self._ones = np.ones(max_rows, np.float32)

    def forward(self, inputs: np.ndarray) -> np.ndarray:
        """The outputs. The next call writes over them."""
        self._inputs = [inputs]
        for weights, biases, room in zip(self.weights[:-1], self.biases, self._outputs, strict=False):
            outputs = np.dot(self._inputs[-1], weights.T, out=room[: len(inputs)])
            _activate_rows(outputs, biases, self.is_tanh)
            self._inputs.append(outputs)
        outputs = np.dot(self._inputs[-1], self.weights[-1].T, out=self._outputs[-1][: len(inputs)])
        outputs += self.biases[-1]
        return outputs

    def backward(self, errors: np.ndarray) -> None:
        """:param errors: The gradient of the loss by the last outputs."""
        for layer in reversed(range(len(self.weights))):
            np.dot(errors.T, self._inputs[layer], out=self.gradients[2 * layer])
            np.dot(self._ones[: len(errors)], errors, out=self.gradients[2 * layer + 1])
            if layer > 0:
                errors = np.dot(errors, self.weights[layer], out=self._errors[layer - 1][: len(errors)])
                _through_activation(errors.ravel(), self._inputs[layer].ravel(), self.is_tanh)


class Head(NamedTuple):
    """How an actor's outputs describe a distribution. One of the two arrays is empty."""

    log_std: np.ndarray
    """Of a Gaussian around the outputs."""
    n_choices: np.ndarray
    """Of each discrete component, whose logits stand end to end."""

    @staticmethod
    def of(policy: Any) -> "Head":
        space = policy.action_space
        if isinstance(space, spaces.Box):
            return Head(_view(policy.log_std), np.zeros(0, np.int64))
        n_choices = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return Head(np.zeros(0, np.float32), np.ravel(n_choices).astype(np.int64))


class Actor(NamedTuple):
    """A copy of an actor, for kernels that act on one row at a time."""

    numbers: np.ndarray
    """For each layer, the weights from each input in turn, and then the biases."""
    widths: np.ndarray
    is_tanh: bool
    head: Head
    outputs: np.ndarray
    """Scratch: ``[layer, unit]``."""

    @staticmethod
    def of(policy: Any) -> "Actor":
        network = Network(policy.mlp_extractor.policy_net, policy.action_net, 0)
        layers = zip(network.weights, network.biases, strict=True)
        numbers = np.concatenate([part for weights, biases in layers for part in (weights.T.ravel(), biases)])
        widths = np.array([network.n_inputs, *map(len, network.biases)])
        outputs = np.zeros((len(widths) - 1, widths[1:].max()), np.float32)
        return Actor(numbers, widths, network.is_tanh, Head.of(policy), outputs)


@inline
def _multiply(inputs: np.ndarray, weights: np.ndarray, outputs: np.ndarray) -> None:
    """Four inputs at a time, since writing the sums back costs as much as forming them."""
    width, n_in_fours = len(outputs), len(inputs) // 4 * 4
    for unit in range(width):
        outputs[unit] = 0
    for first in range(0, n_in_fours, 4):
        a, b, c, d = inputs[first], inputs[first + 1], inputs[first + 2], inputs[first + 3]
        from_a, from_b = weights[first * width :], weights[(first + 1) * width :]
        from_c, from_d = weights[(first + 2) * width :], weights[(first + 3) * width :]
        for unit in range(width):
            outputs[unit] += (a * from_a[unit] + b * from_b[unit]) + (c * from_c[unit] + d * from_d[unit])
    for last in range(n_in_fours, len(inputs)):
        a, from_a = inputs[last], weights[last * width :]
        for unit in range(width):
            outputs[unit] += a * from_a[unit]


@kernel
def evaluate(actor: Actor, row: np.ndarray) -> None:
    """Leave the outputs for one row at the start of ``actor.outputs[-1]``."""
    inputs, numbers = row[: actor.widths[0]], actor.numbers
    for layer in range(len(actor.outputs)):
        outputs = actor.outputs[layer][: actor.widths[layer + 1]]
        n_weights = len(inputs) * len(outputs)
        _multiply(inputs, numbers, outputs)
        biases = numbers[n_weights : n_weights + len(outputs)]
        if layer < len(actor.outputs) - 1:
            _activate(outputs, biases, actor.is_tanh)
        else:
            for unit in range(len(outputs)):
                outputs[unit] += biases[unit]
        inputs, numbers = outputs, numbers[n_weights + len(outputs) :]


@inline
def _log_sum_exp(logits: np.ndarray) -> float:
    highest, total = logits[0], 0.0
    for logit in logits:
        highest = max(highest, logit)
    for logit in logits:
        total += math.exp(logit - highest)
    return highest + math.log(total)


@inline
def take_most_likely(head: Head, outputs: np.ndarray, action: np.ndarray) -> None:
    for entry in range(len(head.log_std)):
        action[entry] = outputs[entry]
    for entry in range(len(head.n_choices)):
        best = 0
        for choice in range(head.n_choices[entry]):
            if outputs[choice] > outputs[best]:
                best = choice
        action[entry], outputs = best, outputs[head.n_choices[entry] :]


@inline
def sample(head: Head, outputs: np.ndarray, generator: np.random.Generator, action: np.ndarray) -> float:
    """Fill ``action``, and return its log-probability."""
    log_prob = 0.0
    for entry in range(len(head.log_std)):
        noise = generator.standard_normal()
        action[entry] = outputs[entry] + math.exp(head.log_std[entry]) * noise
        log_prob -= 0.5 * noise * noise + head.log_std[entry] + _HALF_LOG_TWO_PI
    for entry in range(len(head.n_choices)):
        logits, outputs = outputs[: head.n_choices[entry]], outputs[head.n_choices[entry] :]
        log_total, left, choice = _log_sum_exp(logits), generator.random(), -1
        while left >= 0 and choice < len(logits) - 1:
            choice += 1
            left -= math.exp(logits[choice] - log_total)
        action[entry] = choice
        log_prob += logits[choice] - log_total
    return log_prob


@inline
def _log_prob(head: Head, outputs: np.ndarray, action: np.ndarray, precisions: np.ndarray) -> float:
    """Also turns logits into log-probabilities."""
    log_prob = 0.0
    for entry in range(len(head.log_std)):
        log_prob -= 0.5 * (action[entry] - outputs[entry]) ** 2 * precisions[entry] + head.log_std[entry]
        log_prob -= _HALF_LOG_TWO_PI
    for entry in range(len(head.n_choices)):
        logits, outputs = outputs[: head.n_choices[entry]], outputs[head.n_choices[entry] :]
        log_total = _log_sum_exp(logits)
        for choice in range(len(logits)):
            logits[choice] -= log_total
        log_prob += logits[int(action[entry])]
    return log_prob


@inline
def _differentiate_choice(log_probs: np.ndarray, chosen: int, by_log_prob: float, by_entropy: float) -> float:
    """Replace one component's log-probabilities by the gradient by its logits. Return its entropy."""
    entropy = 0.0
    for log_prob in log_probs:
        entropy -= math.exp(log_prob) * log_prob
    for choice in range(len(log_probs)):
        probability = math.exp(log_probs[choice])
        through_entropy = -by_entropy * probability * (log_probs[choice] + entropy)
        log_probs[choice] = by_log_prob * ((choice == chosen) - probability) + through_entropy
    return entropy


@kernel
def _differentiate_surrogate(
    head: Head,
    outputs: np.ndarray,
    steps: tuple[np.ndarray, np.ndarray, np.ndarray],
    clip_range: float,
    ent_coef: float,
    precisions: np.ndarray,
    by_log_std: np.ndarray,
    losses: np.ndarray,
) -> None:
    (actions, old_log_probs, advantages), share = steps, 1 / len(outputs)
    for row in range(len(outputs)):
        log_ratio = _log_prob(head, outputs[row], actions[row], precisions) - old_log_probs[row]
        ratio = math.exp(log_ratio)
        free, clipped = advantages[row] * ratio, advantages[row] * min(max(ratio, 1 - clip_range), 1 + clip_range)
        by_log_prob, entropy, rest = -share * free if free <= clipped else 0.0, 0.0, outputs[row]
        for entry in range(len(head.log_std)):
            distance = actions[row, entry] - rest[entry]
            rest[entry] = by_log_prob * distance * precisions[entry]
            by_log_std[entry] += by_log_prob * (distance * distance * precisions[entry] - 1) - share * ent_coef
            entropy += head.log_std[entry] + 0.5 + _HALF_LOG_TWO_PI
        for entry in range(len(head.n_choices)):
            log_probs, rest = rest[: head.n_choices[entry]], rest[head.n_choices[entry] :]
            entropy += _differentiate_choice(log_probs, int(actions[row, entry]), by_log_prob, -share * ent_coef)
        losses[POLICY_LOSS] -= share * min(free, clipped)
        losses[ENTROPY_LOSS] -= share * entropy
        losses[APPROX_KL] += share * (ratio - 1 - log_ratio)
        losses[CLIP_FRACTION] += share * (abs(ratio - 1) > clip_range)


def differentiate_surrogate(
    head: Head, outputs: np.ndarray, steps: tuple[np.ndarray, ...], clip_range: float, ent_coef: float
) -> tuple[np.ndarray, np.ndarray]:
    """
    Replace an actor's outputs by the gradient of PPO's clipped loss, less the entropy bonus.

    :param steps: The actions, their log-probabilities when they were taken, and their advantages.
    :return: The gradient by ``log_std``, and the losses.
    """
    by_log_std, losses, precisions = np.zeros_like(head.log_std), np.zeros(5), np.exp(-2 * head.log_std)
    _differentiate_surrogate(head, outputs, steps, clip_range, ent_coef, precisions, by_log_std, losses)  # type: ignore[arg-type]
    return by_log_std, losses


@kernel
def differentiate_value_loss(
    values: np.ndarray, old_values: np.ndarray, returns: np.ndarray, clip_range: float, vf_coef: float
) -> float:
    """Replace a critic's values by the gradient of ``vf_coef`` times their mean squared error. Return that error."""
    loss = 0.0
    for row in range(len(values)):
        change = values[row] - old_values[row]
        error = old_values[row] + min(max(change, -clip_range), clip_range) - returns[row]
        values[row] = 2 * vf_coef * error / len(values) if abs(change) <= clip_range else 0.0
        loss += error * error / len(values)
    return loss


@kernel
def _adam_step(state: tuple[np.ndarray, ...], gradient: np.ndarray, settings: np.ndarray) -> None:
    values, means, squares, count = state
    count[0] += 1
    scale, rate, first_decay, second_decay, epsilon = settings[0], settings[1], settings[2], settings[3], settings[4]
    step_size = np.float32(rate / (1 - first_decay ** count[0]))
    correction = np.float32(1 / math.sqrt(1 - second_decay ** count[0]))
    first, second = np.float32(1 - first_decay), np.float32(1 - second_decay)
    for entry in range(len(values)):
        scaled = gradient[entry] * np.float32(scale)
        means[entry] += first * (scaled - means[entry])
        squares[entry] += second * (scaled * scaled - squares[entry])
        values[entry] -= step_size * means[entry] / (np.sqrt(squares[entry]) * correction + np.float32(epsilon))


class Adam:
    """Steps as a torch Adam does, and on that optimizer's own state, so that either can go on from the other."""

    def __init__(self, optimizer: th.optim.Optimizer, parameters: list[th.Tensor]) -> None:
        self._states = []
        for tensor in parameters:
            state = optimizer.state[tensor]
            if not state:
                state.update(step=th.tensor(0.0), exp_avg=th.zeros_like(tensor), exp_avg_sq=th.zeros_like(tensor))
            parts = (tensor, state["exp_avg"], state["exp_avg_sq"], state["step"])
            if not tensor.shape == parts[1].shape == parts[2].shape or parts[3].numel() != 1:
                raise ValueError("The optimizer's state has other shapes than the policy. Is it another network's?")
            self._states.append(tuple(_view(part.view(-1)) for part in parts))
        [group] = optimizer.param_groups
        self._settings = np.array([1.0, group["lr"], *group["betas"], group["eps"]])

    def step(self, gradients: list[np.ndarray], max_grad_norm: float) -> None:
        flat = [gradient.ravel() for gradient in gradients]
        norm = math.sqrt(sum(np.dot(each, each) for each in flat))
        if not math.isfinite(norm):
            raise ValueError("The gradient is not finite. Lower learning_rate, or use VecNormalize.")
        self._settings[0] = min(max_grad_norm / (norm + 1e-6), 1.0)
        for state, gradient in zip(self._states, flat, strict=True):
            _adam_step(state, gradient, self._settings)
