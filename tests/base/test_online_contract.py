"""What RobustQLearning and RobustTDC promise beyond test_sb3_contract.py."""

import copy

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common import callbacks as sb3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from helpers import ALGORITHMS, Recorder, assert_same_model, cliff, learned_state, make

pytestmark = pytest.mark.parametrize("algorithm", ALGORITHMS)


@pytest.mark.parametrize("env_id", ["FrozenLake-v1", "CartPole-v1"])
def test_the_seed_alone_decides_the_result(algorithm, env_id):
    def meddle(scope, _globals):
        np.random.random()
        scope["self"].predict(scope["new_obs"])
        return True

    first = make(algorithm, env_id).learn(1000)
    assert isinstance(first, BaseAlgorithm)
    assert_same_model(make(algorithm, env_id).learn(1000, meddle), first)
    with pytest.raises(AssertionError):
        assert_same_model(make(algorithm, env_id, seed=1).learn(1000), first)


def test_predict_explores_at_the_current_rate(algorithm):
    model = make(algorithm, cliff(), exploration_final_eps=0.4).learn(1000)
    best = model.predict(36, deterministic=True)[0]
    assert np.mean(model.predict(np.full(10_000, 36))[0] == best) == pytest.approx(0.6 + 0.4 / 4, abs=0.02)


def test_a_custom_callback_finds_the_usual_locals_and_can_stop_training(algorithm):
    class Stopper(sb3.BaseCallback):
        def _on_step(self):
            return self.n_calls < 10

    callback = Stopper()
    model = make(algorithm, make_vec_env("Taxi-v4", 3)).learn(1000, callback)
    assert model.num_timesteps == model._n_updates == 30
    assert all(len(callback.locals[name]) == 3 for name in ("actions", "new_obs", "rewards", "dones", "infos"))
    assert callback.locals["total_timesteps"] == 1000
    np.testing.assert_array_equal(model._last_obs, callback.locals["new_obs"])


def test_evaluation_keeps_the_best_model_and_stops_at_a_threshold(algorithm):
    stop, evaluation = sb3.StopTrainingOnRewardThreshold(-20), make_vec_env(cliff)
    callback = sb3.EvalCallback(evaluation, stop, n_eval_episodes=1, eval_freq=5000, best_model_save_path=".")
    assert make(algorithm, cliff()).learn(500_000, callback).num_timesteps < 500_000
    assert evaluate_policy(algorithm.load("best_model"), evaluation, 1)[0] == callback.best_mean_reward >= -20


def test_training_stops_when_the_model_no_longer_improves(algorithm):
    stop = sb3.StopTrainingOnNoModelImprovement(2)
    callback = sb3.EvalCallback(make_vec_env(cliff), callback_after_eval=stop, n_eval_episodes=1, eval_freq=100)
    assert make(algorithm, cliff(), learning_rate=0).learn(10_000, callback).num_timesteps == 400


def test_schedules_never_see_negative_progress(algorithm):
    seen = []
    model = make(algorithm, make_vec_env("CartPole-v1", 7), learning_rate=lambda left: seen.append(left) or 0.1 * left)
    assert model.learn(100).num_timesteps == 105
    assert min(seen) >= 0


def test_exploration_does_not_rise_when_training_goes_on(algorithm):
    model = make(algorithm, "FrozenLake-v1").learn(1000)
    recorder = Recorder(model)
    model.learn(100_000, reset_num_timesteps=False)
    assert {dump["rollout/exploration_rate"] for dump in recorder.dumps} == {model.exploration_final_eps}


def test_parameters_move_between_models(algorithm):
    source, other = make(algorithm, "Taxi-v4").learn(5000), make(algorithm, "Taxi-v4", seed=1)
    source.save("model")
    for parameters in (source.get_parameters(), "model"):
        other.learn(1000).set_parameters(parameters)
        np.testing.assert_array_equal(other.predict_q_values(np.arange(500)), source.predict_q_values(np.arange(500)))
    before = learned_state(source)
    other.learn(1000)
    np.testing.assert_equal(learned_state(source), before)


def test_a_copied_policy_and_a_vector_of_parameters_stay_exact(algorithm):
    policy = make(algorithm, "Taxi-v4").learn(5000).policy
    policy.save("policy.pth")
    vector, copied = policy.parameters_to_vector(), copy.deepcopy(policy)
    policy.load_from_vector(vector / 3)
    np.testing.assert_array_equal(policy.parameters_to_vector(), vector / 3)
    for each in (copied, type(policy).load("policy.pth")):
        np.testing.assert_array_equal(each.parameters_to_vector(), vector)


def test_set_env_trains_on_in_the_new_environment(algorithm):
    model = make(algorithm, gym.make("FrozenLake-v1", reward_schedule=(0, 0, 0))).learn(5000)
    assert model.predict_values(14) == 0
    model.set_env(gym.make("FrozenLake-v1", is_slippery=False))
    assert model.learn(100_000).predict_values(14) == pytest.approx(1, abs=0.05)
