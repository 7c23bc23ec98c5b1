"""The MLP's own arithmetic, against torch."""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy import stats

from sb3_robust.kernels import simd
from sb3_robust.kernels.jit import kernel
from sb3_robust.ppo import HistoryPolicy
from sb3_robust.ppo.losses import sample
from sb3_robust.ppo.network import evaluate
from sb3_robust.ppo.plain_mlp import actor_of
from sb3_robust.ppo.quick_update import QuickLearner
from sb3_robust.ppo.update import AutogradLearner, Losses, Steps

ACTIONS = [spaces.Box(-1, 1, (3,)), spaces.Discrete(4), spaces.MultiDiscrete([2, 3])]
NETWORKS = [{}, {"net_arch": {"pi": [7, 5, 6], "vf": []}, "activation_fn": th.nn.ReLU}]


def policy_and_rows(action_space, settings, n_rows):
    th.manual_seed(0)
    policy = HistoryPolicy(spaces.Box(-1, 1, (3,)), action_space, lambda _: 0.01, 1, 2, **settings)
    with th.no_grad():
        for tensor in policy.parameters():
            tensor += 0.1 * th.randn_like(tensor)
    return policy, th.randn(n_rows, policy.row_width)


@pytest.mark.parametrize("action_space", ACTIONS, ids=str)
@pytest.mark.parametrize("settings", NETWORKS, ids=["default", "relu"])
@pytest.mark.parametrize(("clip_range_vf", "has_critic"), [(np.inf, True), (0.3, True), (np.inf, False)])
def test_losses_gradients_and_steps_are_autograds(action_space, settings, clip_range_vf, has_critic):
    policy, rows = policy_and_rows(action_space, settings, 200)
    twin, rng = copy.deepcopy(policy), np.random.default_rng(0)
    with th.no_grad():
        actions, values, log_probs = (each.numpy().reshape(200, -1).astype(np.float32) for each in policy(rows))
    noise = rng.normal(0, 0.3, (4, 200)).astype(np.float32)
    earlier = log_probs.ravel() + noise[0], values.ravel() + noise[1], values.ravel() + 3 * noise[2]
    steps = Steps(rows.numpy(), actions, *earlier, noise[3])
    losses = Losses(0.2, clip_range_vf, 0.05, 0.7, 0.5)
    quick = QuickLearner(policy, steps, losses, 64, has_critic)
    exact = AutogradLearner(twin, steps, losses, 64, has_critic)
    twins = dict(zip(policy.parameters(), twin.parameters(), strict=True))
    for size in (64, 64, 10):
        batch = rng.permutation(200)[:size]
        arguments = (batch, rng.random(size) < 0.8, noise[3, batch])
        np.testing.assert_allclose(quick.backward(*arguments), exact.backward(*arguments), rtol=1e-4, atol=1e-5)
        for tensor, gradient in (pair for part in quick.parts for pair in part.places_in(part.gradient.numbers)):
            expected = twins[tensor].grad
            np.testing.assert_allclose(gradient, 0 if expected is None else expected, rtol=1e-3, atol=2e-6)
        quick.step()
        exact.step()
    quick.finish()
    th.testing.assert_close(policy.state_dict(), twin.state_dict(), rtol=0, atol=2e-4)
    assert int(policy.optimizer.state[policy.action_net.bias]["step"]) == 3


@kernel
def tanh_in_place(rows):
    for column in range(0, rows.shape[1], simd.N_LANES):
        simd.store(rows, 0, column, simd.tanh(simd.load(rows, 0, column)))


def test_tanh_is_right_to_float32_rounding():
    # A whole number of lanes, since kernels check no index.
    points = np.concatenate([np.linspace(-12, 12, 64 * 1600 - 3), [1e-30, 1e30, -1e30]]).astype(np.float32)
    found = points[np.newaxis].copy()
    tanh_in_place(found)
    np.testing.assert_allclose(found[0], np.tanh(points.astype(float)), rtol=5e-7)


@kernel
def sample_many(actor, noise, actions, log_probs):
    for row in range(len(actions)):
        log_probs[row] = sample(actor, 0, noise[row], actions[row])


@pytest.mark.parametrize("action_space", ACTIONS, ids=str)
@pytest.mark.parametrize("settings", NETWORKS, ids=["default", "relu"])
def test_one_rows_actions_follow_torchs_distribution(action_space, settings):
    policy, row = policy_and_rows(action_space, settings, 1)
    actor, generator = actor_of(policy, 1), np.random.default_rng(0)
    actions, log_probs = np.zeros((5000, (action_space.shape or [1])[0]), np.float32), np.zeros(5000)
    evaluate(actor.network, row.numpy(), np.zeros(1, np.float32))
    draw = generator.standard_normal if isinstance(action_space, spaces.Box) else generator.random
    sample_many(actor, draw(actions.shape).astype(np.float32), actions, log_probs)
    with th.no_grad():
        distribution = policy.get_distribution(row.repeat(5000, 1))
        expected, theirs = distribution.log_prob(th.tensor(actions).squeeze(1)), distribution.sample().reshape(5000, -1)
    np.testing.assert_allclose(log_probs, expected, atol=1e-4)
    assert stats.ks_2samp(actions, theirs.numpy()).pvalue.min() > 1e-3
