"""In kernels: an actor's distribution, PPO's two losses and their gradients, and the advantages."""

import math
from typing import NamedTuple

import numpy as np

from sb3_robust.kernels.jit import inline, kernel
from sb3_robust.ppo.network import Gradient, Network, backward, forward, put_row

POLICY_LOSS, ENTROPY_LOSS, APPROX_KL, CLIP_FRACTION, VALUE_LOSS = range(5)
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Actor(NamedTuple):
    network: Network
    n_choices: np.ndarray
    """Of each discrete component, whose logits stand end to end. It is empty for a Gaussian around the outputs."""


@inline
def _log_sum_exp(logits: np.ndarray) -> float:
    highest = logits[0]
    for logit in logits:
        highest = max(highest, logit)
    total = 0.0
    for logit in logits:
        total += math.exp(logit - highest)
    return highest + math.log(total)


@inline
def take_most_likely(actor: Actor, place: int, action: np.ndarray) -> None:
    """:param place: The row of the network's outputs."""
    outputs = actor.network.outputs[place]
    if len(actor.n_choices) == 0:
        for entry in range(len(action)):
            action[entry] = outputs[entry]
    first = 0
    for entry in range(len(actor.n_choices)):
        best = 0
        for choice in range(actor.n_choices[entry]):
            if outputs[first + choice] > outputs[first + best]:
                best = choice
        action[entry] = best
        first += actor.n_choices[entry]


@inline
def sample(actor: Actor, place: int, noise: np.ndarray, action: np.ndarray) -> float:
    """
    Fill ``action``, and return its log-probability.

    :param noise: For each entry, a standard normal number or, for a discrete one, a uniform number.
    """
    outputs = actor.network.outputs[place]
    log_prob = 0.0
    if len(actor.n_choices) == 0:
        log_std = actor.network.numbers[-1]
        for entry in range(len(action)):
            action[entry] = outputs[entry] + math.exp(log_std[entry]) * noise[entry]
            log_prob -= 0.5 * noise[entry] ** 2 + log_std[entry] + _HALF_LOG_TWO_PI
    first = 0
    for entry in range(len(actor.n_choices)):
        logits = outputs[first : first + actor.n_choices[entry]]
        log_total = _log_sum_exp(logits)
        left = noise[entry]
        choice = -1
        while left >= 0 and choice < len(logits) - 1:
            choice += 1
            left -= math.exp(logits[choice] - log_total)
        action[entry] = choice
        log_prob += logits[choice] - log_total
        first += len(logits)
    return log_prob


@inline
def _gaussian_log_prob(means: np.ndarray, action: np.ndarray, log_std: np.ndarray, precisions: np.ndarray) -> float:
    log_prob = 0.0
    for entry in range(len(action)):
        distance = action[entry] - means[entry]
        log_prob -= 0.5 * distance * distance * precisions[entry] + log_std[entry] + _HALF_LOG_TWO_PI
    return log_prob


@inline
def _categorical_log_prob(logits: np.ndarray, action: np.ndarray, n_choices: np.ndarray, shares: np.ndarray) -> float:
    """Also turns the logits into log-probabilities, and leaves the probabilities in ``shares``."""
    log_prob = 0.0
    first = 0
    for entry in range(len(n_choices)):
        end = first + n_choices[entry]
        highest = logits[first]
        for choice in range(first, end):
            highest = max(highest, logits[choice])
        total = 0.0
        for choice in range(first, end):
            shares[choice] = math.exp(logits[choice] - highest)
            total += shares[choice]
        log_total = highest + math.log(total)
        for choice in range(first, end):
            logits[choice] -= log_total
            shares[choice] /= total
        log_prob += logits[first + int(action[entry])]
        first = end
    return log_prob


@inline
def _differentiate_categorical(
    log_probs: np.ndarray,
    action: np.ndarray,
    n_choices: np.ndarray,
    shares: np.ndarray,
    by_log_prob: float,
    by_entropy: float,
) -> float:
    """Replace the log-probabilities by the gradient by the logits. Return the entropy."""
    total_entropy = 0.0
    first = 0
    for entry in range(len(n_choices)):
        end = first + n_choices[entry]
        entropy = 0.0
        for choice in range(first, end):
            entropy -= shares[choice] * log_probs[choice]
        for choice in range(first, end):
            is_chosen = choice == first + int(action[entry])
            through_entropy = -by_entropy * shares[choice] * (log_probs[choice] + entropy)
            log_probs[choice] = by_log_prob * (is_chosen - shares[choice]) + through_entropy
        total_entropy += entropy
        first = end
    return total_entropy


@kernel
def differentiate_policy_loss(
    actor: Actor,
    gradient: Gradient,
    rows: np.ndarray,
    places: np.ndarray,
    batch: np.ndarray,
    actions: np.ndarray,
    old_log_probs: np.ndarray,
    advantages: np.ndarray,
    clip_range: float,
    ent_coef: float,
    scratch: np.ndarray,
    losses: np.ndarray,
) -> None:
    """
    loss = -mean(min(ratio * advantage, clip(ratio) * advantage) + ent_coef * entropy)

    :param places: Those of the batch's steps in ``rows``.
    :param batch: Their places in ``actions`` and ``old_log_probs``. ``advantages`` has one for each.
    :param scratch: A number for each output.
    """
    network = actor.network
    is_gaussian = len(actor.n_choices) == 0
    for row in range(len(batch)):
        put_row(network, row, rows[places[row]])
    forward(network, len(batch))

    log_std = network.numbers[-1]
    by_log_std = gradient.numbers[-1]
    for entry in range(len(scratch)):
        by_log_std[entry] = 0
        scratch[entry] = math.exp(-2 * log_std[entry])
    share = 1 / max(len(batch), 1)
    for row in range(len(batch)):
        outputs = network.outputs[row]
        action = actions[batch[row]]
        if is_gaussian:
            log_prob = _gaussian_log_prob(outputs, action, log_std, scratch)
        else:
            log_prob = _categorical_log_prob(outputs, action, actor.n_choices, scratch)
        log_ratio = log_prob - old_log_probs[batch[row]]
        ratio = math.exp(log_ratio)
        free = advantages[row] * ratio
        clipped = advantages[row] * min(max(ratio, 1 - clip_range), 1 + clip_range)
        by_log_prob = -share * free if free <= clipped else 0.0

        entropy = 0.0
        if is_gaussian:
            for entry in range(len(action)):
                distance = action[entry] - outputs[entry]
                outputs[entry] = by_log_prob * distance * scratch[entry]
                by_log_std[entry] += by_log_prob * (distance * distance * scratch[entry] - 1) - share * ent_coef
                entropy += log_std[entry] + 0.5 + _HALF_LOG_TWO_PI
        else:
            by_entropy = -share * ent_coef
            entropy = _differentiate_categorical(outputs, action, actor.n_choices, scratch, by_log_prob, by_entropy)
        losses[POLICY_LOSS] -= share * min(free, clipped)
        losses[ENTROPY_LOSS] -= share * entropy
        losses[APPROX_KL] += share * (ratio - 1 - log_ratio)
        losses[CLIP_FRACTION] += share * (abs(ratio - 1) > clip_range)
    backward(network, gradient, len(batch))


@kernel
def differentiate_value_loss(
    critic: Network,
    gradient: Gradient,
    rows: np.ndarray,
    places: np.ndarray,
    batch: np.ndarray,
    old_values: np.ndarray,
    returns: np.ndarray,
    clip_range: float,
    vf_coef: float,
) -> float:
    """Find the gradient of ``vf_coef`` times the mean squared error, and return that error."""
    for row in range(len(batch)):
        put_row(critic, row, rows[places[row]])
    forward(critic, len(batch))
    share = 1 / len(batch)
    loss = 0.0
    for row in range(len(batch)):
        old_value = old_values[batch[row]]
        change = critic.outputs[row, 0] - old_value
        error = old_value + min(max(change, -clip_range), clip_range) - returns[batch[row]]
        if abs(change) <= clip_range:
            critic.outputs[row, 0] = 2 * vf_coef * share * error
        else:
            critic.outputs[row, 0] = 0.0
        loss += share * error * error
    backward(critic, gradient, len(batch))
    return loss


@kernel
def standardise(values: np.ndarray) -> None:
    """In place, as PPO does with a batch's advantages."""
    mean = 0.0
    for value in values:
        mean += value
    mean /= len(values)
    squares = 0.0
    for value in values:
        squares += (value - mean) ** 2
    factor = 1 / (math.sqrt(squares / (len(values) - 1)) + 1e-8)
    for entry in range(len(values)):
        values[entry] = (values[entry] - mean) * factor


@kernel
def estimate_advantages(
    rewards: np.ndarray,
    values: np.ndarray,
    last_values: np.ndarray,
    dones: np.ndarray,
    gamma: float,
    gae_lambda: float,
    advantages: np.ndarray,
) -> None:
    """
    delta     = r + gamma * V(s') - V(s)
    advantage = delta + gamma * lambda * next advantage

    :param dones: ``[step, env]``, like the others: whether that step ended an episode.
    """
    for env in range(len(last_values)):
        next_value = float(last_values[env])
        advantage = 0.0
        for step in range(len(rewards) - 1, -1, -1):
            discount = 0.0 if dones[step, env] else gamma
            delta = rewards[step, env] + discount * next_value - values[step, env]
            advantage = delta + discount * gae_lambda * advantage
            advantages[step, env] = advantage
            next_value = float(values[step, env])


@kernel
def discount_rewards(
    rewards: np.ndarray, dones: np.ndarray, gamma: float, running: np.ndarray, returns: np.ndarray
) -> None:
    """Fill ``returns`` with each episode's discounted sum so far. ``running`` carries it from rollout to rollout."""
    for step in range(len(rewards)):
        for env in range(len(running)):
            returns[step, env] = gamma * running[env] + rewards[step, env]
            running[env] = 0.0 if dones[step, env] else returns[step, env]


@kernel
def sum_columns(rows: np.ndarray, means: np.ndarray, squares: np.ndarray) -> None:
    """Each column's mean, and the sum of its squared distances from that. Both arrive as zeros."""
    for row in range(len(rows)):
        for column in range(len(means)):
            means[column] += rows[row, column]
    for column in range(len(means)):
        means[column] /= len(rows)
    for row in range(len(rows)):
        for column in range(len(means)):
            squares[column] += (rows[row, column] - means[column]) ** 2
