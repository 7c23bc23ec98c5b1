"""What RobustPPO learns, against exact answers."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from worlds import SEEING, randomized, small

from sb3_robust.envs import Simulator
from sb3_robust.planning import FiniteMDP, solve

LEARNS = {"n_steps": 16, "batch_size": 256, "n_epochs": 4, "learning_rate": "lin_0.02", "gamma": 0.9}
# From the start, a short way pays more, but a slip on it is ruin. A cautious step pays at once, and ends the episode.
START, BRIDGE, END = range(3)
NEXT_STATES = np.array([[BRIDGE, END], [END, END], [END, END]])
REWARDS = np.array([[0.0, 1.0], [2.0, -4.0], [0.0, 0.0]])


def _start(state, parameters, rng):
    state[0] = rng.integers(0, 2)


def _cross(state, action, parameters, rng):
    reward, state[0] = REWARDS[int(state[0]), action], NEXT_STATES[int(state[0]), action]
    return reward, state[0] == END


def _circle(state, action, parameters, rng):
    reward, state[0] = 1.0 + state[0] - 0.5 * action, action
    return reward, False


def check_against(mdp, step, rollout, **uncertainty):
    solution = solve(mdp, gamma=0.9, **uncertainty)
    envs = make_vec_env(lambda: Simulator(_start, step, spaces.Discrete(mdp.n_states), spaces.Discrete(2), {}, 5), 32)
    model = small(envs, rollout=rollout, **LEARNS | uncertainty).learn(40_000)
    np.testing.assert_array_equal(model.predict([0, 1], deterministic=True)[0], solution.actions[:2])
    np.testing.assert_allclose(model.predict_values([0, 1]), solution.values[:2], atol=0.15)
    return model, solution


@pytest.mark.parametrize(
    ("contamination", "first_action", "rollout"), [(0.05, 0, "auto"), (0.3, 1, "auto"), (0.3, 1, "stepwise")]
)
def test_under_action_it_learns_the_robust_policy_and_values(contamination, first_action, rollout):
    transitions, terminal = np.eye(3)[NEXT_STATES], [False, False, True]
    mdp = FiniteMDP.from_arrays(transitions, REWARDS, start_distribution=[0.5, 0.5, 0], terminal=terminal)
    model, solution = check_against(mdp, _cross, rollout, uncertainty_set="action", contamination=contamination)
    assert solution.actions[START] == first_action
    assert model.adversary.predict(BRIDGE, deterministic=True)[0] == 1


@pytest.mark.parametrize(
    ("contamination", "action", "rollout"), [(0.1, 1, "auto"), (0.7, 0, "auto"), (0.7, 0, "stepwise")]
)
def test_under_global_it_learns_the_robust_policy_and_values_through_truncations(contamination, action, rollout):
    mdp = FiniteMDP.from_arrays(
        np.array([np.eye(2)] * 2), [[1, 0.5], [2, 1.5]], start_distribution=[0.5, 0.5], action_first=False
    )
    _, solution = check_against(mdp, _circle, rollout, uncertainty_set="global", contamination=contamination)
    assert solution.actions[0] == action


def _blank(state, parameters, rng):
    pass


def _guess(state, action, parameters, rng):
    """Only the first step shows the hidden sign, and only the third pays for it."""
    state[1] += 1
    state[0] = 2 * parameters[0] - 1 if state[1] == 1 else 0.0
    return (1.0 if state[1] == 3 and action == parameters[0] else 0.0) + parameters[0], state[1] == 3


@pytest.mark.parametrize(("history", "best"), [(0, 0.5), (1, 1.0)])
def test_a_history_tells_the_actor_what_a_privileged_critic_never_does(history, best):
    def guessing():
        return Simulator(_blank, _guess, spaces.Box(-1, 1), spaces.Discrete(2), {"sign": 0}, state_size=2)

    envs = randomized(guessing, {"sign": (0, 1, "int")}, 32, adversary=0, normalizes=False)
    settings = LEARNS | {"gamma": 1, "contamination": 0, "stats_window_size": 1000}
    model = small(envs, history=history, privileged_critic=True, **settings).learn(30_000)
    assert np.mean([episode["r"] % 3 for episode in model.ep_info_buffer]) == pytest.approx(best, abs=0.05)
    if history:  # At the start, only the draw tells which return will come.
        rows = model.policy.first_rows(th.zeros(2, 1))
        rows[:, -1] = th.tensor([-0.25, 0.25]) * 12**0.5
        np.testing.assert_allclose(
            model._value_scale * model.policy.predict_values(rows).detach().ravel(), [1, 4], atol=0.1
        )


def test_the_draw_moves_the_critic_and_the_adversary_but_not_the_actor():
    model = small(randomized(), **SEEING).learn(256)
    rows = th.randn(5, model.policy.row_width)
    other = th.cat([rows[:, :-3], th.randn(5, 3)], dim=1)
    (actions, values, _), (other_actions, other_values, _) = model.policy(rows, True), model.policy(other, True)
    assert th.equal(actions, other_actions)
    assert (values != other_values).all()
    assert (model.adversary(rows, True)[0] != model.adversary(other, True)[0]).all()
