"""The defaults that depend on ``learning_rate`` do not depend on how it was given."""

import pytest
from stable_baselines3.common.utils import ConstantSchedule

from helpers import assert_same_model, linear
from sb3_robust import RobustTDC

ENV = "MountainCar-v0"
control_and_evaluation = pytest.mark.parametrize("target_policy", [None, "uniform"])


def dependent_settings(model):
    return model.secondary_learning_rate, model.regularization, model.sharing


@control_and_evaluation
@pytest.mark.parametrize(("name", "value"), [("learning_rate", 0.01), ("lr_schedule", ConstantSchedule(0.01))])
def test_an_assigned_learning_rate_learns_like_one_that_is_passed(target_policy, name, value):
    passed = linear(ENV, target_policy=target_policy, learning_rate=0.01)
    assigned = linear(ENV, target_policy=target_policy)
    assert dependent_settings(assigned) != dependent_settings(passed)
    setattr(assigned, name, value)
    assert dependent_settings(assigned) == dependent_settings(passed)
    assert_same_model(assigned.learn(300), passed.learn(300))


@control_and_evaluation
@pytest.mark.parametrize("name", ["learning_rate", "secondary_learning_rate", "regularization", "sharing"])
def test_assigning_none_brings_the_default_back(target_policy, name):
    model = linear(ENV, target_policy=target_policy, **{name: 0.01})
    setattr(model, name, None)
    assert_same_model(model.learn(300), linear(ENV, target_policy=target_policy).learn(300))


def test_a_setting_of_the_users_stays_even_if_it_equals_the_default():
    model = linear(ENV, target_policy="uniform", regularization=1.0)
    model.sharing = 0.9
    model.learning_rate = 0.01
    assert dependent_settings(model) == (0.05, 1.0, 0.9)


def test_the_defaults_of_an_untrained_model_follow_after_loading():
    linear(ENV, target_policy="uniform").save("model")
    assert dependent_settings(RobustTDC.load("model", learning_rate=0.01)) == (0.05, 0.0, 0.0)
    assert dependent_settings(RobustTDC.load("model", learning_rate=0.01, sharing=0.9)) == (0.05, 0.0, 0.9)
    assert RobustTDC.load("model", behavior_policy="uniform").learning_rate(1.0) == 0.1
    loaded = RobustTDC.load("model")
    loaded.learning_rate = 0.01
    assert dependent_settings(loaded) == (0.05, 0.0, 0.0)


def test_a_model_that_has_learned_keeps_its_settings():
    model = linear(ENV, target_policy="uniform").learn(10)
    model.save("model")
    model.learning_rate = 0.01
    assert dependent_settings(model.learn(10)) == (0.005, 1.0, 0.9)
    assert dependent_settings(RobustTDC.load("model", learning_rate=0.01)) == (0.005, 1.0, 0.9)
