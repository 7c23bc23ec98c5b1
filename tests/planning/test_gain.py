"""A plan's gain over the logged policy, and logs that hold rows or labels of an awkward kind."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from sb3_robust.cli.main import main
from sb3_robust.planning import FiniteMDP, evaluate_on_log, plan_from_log

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
COLUMNS = ["state", "action", "reward", "next_state", "terminated", "truncated"]


def bandit(means, n_rows, seed, shares=None):
    """One state, and episodes of one step that pay 0 or 1."""
    generator = np.random.default_rng(seed)
    actions = generator.choice(len(means), n_rows, p=shares)
    rewards = 1.0 * (generator.random(n_rows) < np.array(means)[actions])
    return pd.DataFrame({"state": 0, "action": actions, "reward": rewards, "next_state": 0, "terminated": True})


def walk(n_rows, seed):
    """One long episode, where action 1 makes the state that pays more likely: 0.7 for 0.3."""
    generator = np.random.default_rng(seed)
    actions = generator.integers(2, size=n_rows)
    states = np.append(0, generator.random(n_rows) < 0.3 + 0.4 * actions)
    return {"state": states[:-1], "action": actions, "reward": 1.0 * states[:-1], "next_state": states[1:]}


@pytest.mark.parametrize(
    ("log_of", "truth"), [(lambda seed: bandit([0.3, 0.7], 1000, seed), 0.2), (lambda seed: walk(1000, seed), 0.8)]
)
def test_the_gain_is_unbiased_and_its_standard_error_is_its_spread(log_of, truth):
    plans = [plan_from_log(log_of(seed), 0.8, start=0) for seed in range(60)]
    gains, bounds = np.array([(plan.gain, plan.gain_lower_bound) for plan in plans]).T
    assert gains.mean() == pytest.approx(truth, abs=3 * gains.std() / np.sqrt(60))
    assert (gains - bounds).mean() / 1.645 == pytest.approx(gains.std(), rel=0.25)
    assert (bounds > 0).all()
    assert str(plans[0]).startswith(f"Gain over the logged policy: {gains[0]:.4g}")
    assert "The plan is better" in str(plans[0])
    assert not any(plan.estimate_is_inflated for plan in plans)


def test_where_no_action_is_better_the_plan_is_the_logged_policy():
    logs = [bandit([0.5] * 10, 900, seed) for seed in range(60)]
    plans = [plan_from_log(log, 0.9) for log in logs]
    assert sum(plan.gain_lower_bound > 0 for plan in plans) <= 5
    log, plan = next((log, plan) for log, plan in zip(logs, plans, strict=True) if plan.is_logged_policy)
    assert plan.policy[0] == pytest.approx(log.action.value_counts(normalize=True).to_dict())
    assert (plan.gain, plan.estimate) == (0, pytest.approx(log.reward.mean()))
    assert str(plan).startswith("The plan is the logged policy")
    asked = plan_from_log(log, 0.9, caution=1)
    assert (asked.policy, asked.gain, asked.gain_lower_bound) == (
        plan.candidate,
        plan.candidate_gain,
        plan.gain_lower_bound,
    )
    assert "not shown to be better" in str(asked)
    for alike in (bandit([1, 1, 1], 100, 0), bandit([1], 1, 0)):
        assert plan_from_log(alike, 0.9, caution="auto").gain_lower_bound == -np.inf


def test_a_state_with_few_rows_keeps_its_logged_mix_in_the_plan_its_file_and_its_draws(capsys):
    rare = bandit([1, 0], 4, 0).assign(state=1, action=[0, 1, 1, 1], reward=[1.0, 0, 0, 0])
    log = pd.concat([bandit([0.2, 0.9], 996, 0), rare])
    plan = plan_from_log(log, 0.9)
    assert plan.policy == {0: 1, 1: {0: 0.25, 1: 0.75}}
    assert "keeps to the logged actions in 1 of 2 states" in str(plan)
    np.random.seed(0)
    assert plan.predict(np.ones(4000, dtype=int))[0].mean() == pytest.approx(0.75, abs=0.03)
    assert plan.predict([1] * 9, deterministic=True)[0].all()
    assert not plan.predict([1] * 9, action_masks=[[True, False]] * 9)[0].any()
    log.assign(cost=-log.reward).drop(columns="reward").to_csv("log.csv", index=False)
    main(["plan", "log.csv", "--gamma", "0.9", "--worst-cost", "0", "-o", "policy.csv"])
    printed, written = capsys.readouterr().out, pd.read_csv("policy.csv")
    assert printed.startswith(f"Saving over the logged policy: {plan.gain:.4g}")
    assert f"Upper bound at 95% confidence: {-plan.lower_bound:.6g}" in printed
    assert (written.keeps_to_log.tolist(), written.estimated_cost[1]) == ([False, True, True], pytest.approx(-0.25))
    assert evaluate_on_log(log, "policy.csv", 0.9).estimate == pytest.approx(evaluate_on_log(log, plan).estimate)


def test_auto_is_bolder_where_the_default_shuns_a_rare_action_that_is_better():
    log = bandit([0.5, 1], 3000, 0, [0.98, 0.02])
    default, auto = (plan_from_log(log, 0.9, caution=each, worst_reward=-30) for each in (None, "auto"))
    assert (default.candidate, auto.candidate, auto.caution < 1) == ({0: 0}, {0: 1}, True)


def test_the_bound_is_about_the_plan_where_rare_actions_look_lucky():
    """In each of 40 states the logger's usual action is the best. The others have a few rows, which are often lucky."""
    means, shares, n_false = np.array([0.8, *[0.5] * 6, 0.0]), [0.62, *[0.05] * 6, 0.08], 0
    for seed in range(20):
        plan = plan_from_log(bandit(means, 8000, seed, shares).assign(state=np.arange(8000) % 40), 0.9, caution=0)
        mixes = [each if isinstance(each, dict) else {each: 1} for each in plan.policy.values()]
        truth = np.mean([means[list(mix)] @ list(mix.values()) for mix in mixes]) - means @ shares
        n_false += plan.gain_lower_bound > truth
    assert n_false <= 3


@pytest.mark.parametrize("loss", ["a fine", "an ending"])
def test_the_bound_allows_for_a_loss_that_the_rows_never_met(loss):
    """Action 1 pays a little more. If it met the loss once in 100, it would be worse, and 40 rows would not show it."""

    def bound(n_rows):
        actions = np.random.default_rng(0).integers(2, size=n_rows)
        log = pd.DataFrame({"state": 0, "action": actions, "reward": 1 + 0.08 * actions, "next_state": 0})
        assert plan_from_log(log, 0.9).gain_lower_bound > 0
        if loss == "a fine":
            return plan_from_log(log, 0.9, worst_reward=-9).gain_lower_bound
        return plan_from_log(log.assign(terminated=False), 0.9).gain_lower_bound

    assert bound(80) < 0 < bound(8000) < 0.4


def test_the_bound_allows_for_a_start_that_is_only_a_sample():
    """Each state's gain is certain, but they differ."""
    n_false = 0
    for generator in map(np.random.default_rng, range(40)):
        states, actions = generator.integers(2, size=(2, 2000))
        log = {"state": states, "action": actions, "reward": 1.0 * states * actions, "next_state": states}
        n_false += plan_from_log(log | {"terminated": np.ones(2000)}, 0.9).gain_lower_bound > 0.25
    assert n_false <= 4


def test_the_logged_policy_is_the_logs_own_mix():
    log = bandit([0.2, 0.9], 500, 0, [0.8, 0.2])
    assert evaluate_on_log(log, "logged", 0.9).estimate == pytest.approx(log.reward.mean())


def machines(first_id):
    """Each runs twice at a pay of 1, and then breaks at a cost of 50."""
    rows = [
        (episode, first_id + age, "run", -50 if age == 2 else 1, age == 2) for episode in range(5) for age in range(3)
    ]
    return pd.DataFrame(rows, columns=["episode", *COLUMNS[:3], "terminated"])


@pytest.mark.parametrize("first_id", [0, 2**60 + 1])
def test_an_ending_needs_no_next_state_and_large_ids_survive(first_id):
    log = machines(first_id).convert_dtypes()
    log["next_state"] = log.groupby("episode").state.shift(-1)
    log.to_csv("log.csv", index=False)
    cells = log.assign(
        **{
            name: [None if pd.isna(each) else {"id": each, "x": 0.5} for each in log[name].tolist()]
            for name in ("state", "next_state")
        }
    )
    for form in (log, "log.csv", cells):
        plan = plan_from_log(form, 0.5)
        assert plan.estimate == pytest.approx(1 + 0.5 - 12.5)
        assert [state[0] if form is cells else state for state in plan.policy] == [first_id + age for age in range(3)]
    with pytest.raises(ValueError, match=r"row 2: the next_state is missing.*marked terminated"):
        plan_from_log(log.drop(columns="terminated"), 0.5)
    with pytest.raises(ValueError, match="last row was dropped"):
        plan_from_log(log.dropna(), 0.5)


def test_large_ids_that_went_through_a_float_are_refused():
    log = machines(2**60 + 1)
    with pytest.raises(ValueError, match=r"large id.*convert_dtypes"):
        plan_from_log(log.assign(next_state=log.groupby("episode").state.shift(-1)), 0.5)


def test_numbers_as_numpy_saves_them_are_labels_and_flags():
    np.savetxt("log.csv", [[0, 3, 1, 1, 0], [1, 3, 2, 0, 1]] * 20, delimiter=",", header=",".join(COLUMNS[:5]))
    plan = plan_from_log("log.csv", 0.5)
    assert (plan.policy, plan.estimate) == ({0: 3, 1: 3}, pytest.approx(2))


@pytest.mark.parametrize(("n_envs", "by_env"), [(1, False), (5, False), (5, True)])
def test_a_vector_environments_reset_rows_are_refused_or_dropped_when_told(n_envs, by_env, capsys):
    mdp = FiniteMDP.from_table({0: {0: [(0.7, 0, 1, False), (0.3, 1, 1, False)]}, 1: {0: [(1, 1, -1, False)]}}, [1, 0])
    env, rows, is_reset = gym.vector.SyncVectorEnv([lambda: mdp.to_env(10)] * n_envs), [], np.zeros(n_envs, dtype=bool)
    states, _ = env.reset(seed=0)
    for _ in range(3000 // n_envs):
        reached, rewards, terminated, truncated, _ = env.step([0] * n_envs)
        rows += zip(states, [0] * n_envs, rewards, reached, terminated, truncated, range(n_envs), is_reset, strict=True)
        states, is_reset = reached, terminated | truncated
    log = pd.DataFrame(rows, columns=[*COLUMNS, "env", "is_reset"])
    log = log.sort_values("env", kind="stable") if by_env else log
    expected = plan_from_log(log[~log.is_reset], 0.95, start=0, drop_reset_rows=False).estimate
    with pytest.raises(ValueError, match="drop_reset_rows=True"):
        plan_from_log(log, 0.95, start=0)
    assert plan_from_log(log, 0.95, start=0, drop_reset_rows=False).estimate > expected + 3
    assert plan_from_log(log, 0.95, drop_reset_rows=True).estimate == pytest.approx(expected)
    assert evaluate_on_log(log, "logged", 0.95, drop_reset_rows=True).estimate == pytest.approx(expected)
    log.to_csv("log.csv")
    main(["plan", "log.csv", "--gamma", "0.95", "--drop-reset-rows"])
    assert f"Estimated value: {expected:.6g}" in capsys.readouterr().out
    with pytest.raises(ValueError, match="found no such rows"):
        plan_from_log(log[~log.is_reset], 0.95, start=0, drop_reset_rows=True)


def test_first_moves_that_pay_nothing_are_no_reset_rows():
    """As from SB3's VecEnv, an ending's next state is the next episode's start."""
    log = pd.DataFrame([("a", 0, 0, "b", False), ("b", 0, 1, "a", True)] * 20, columns=COLUMNS[:5])
    assert plan_from_log(log, 0.5).estimate == pytest.approx(0.5)


@pytest.mark.parametrize(
    "flags",
    [
        {"terminateds": [0, 1, 0], "truncateds": [0, 0, 1]},
        {"is_terminal": [0, 1, 0], "is_last": [0, 1, 1]},
        {"dones": [0, 1, 1], "timeouts": [0, 0, 1]},
        {"done": [0, 1, 1], "TimeLimit.truncated": [0, 0, 1]},
        {"terminated": [0, 1, 0], "is_terminated": [0, 1, 0], "is_truncated": [0, 0, 1]},
    ],
    ids=lambda flags: " ".join(flags),
)
def test_other_libraries_names_for_endings_are_read(flags):
    log = pd.DataFrame({"obs": [0, 1, 0], "actions": 0, "rewards": 1, "new_obs": [1, 0, 1]} | flags)
    found = evaluate_on_log(pd.concat([log] * 9), "logged", 0.5)
    assert (found.estimate, found.start) == (pytest.approx(1.5), {0: 1})


@pytest.mark.parametrize("header", ["done", "game_over", "hit_time_limit"])
def test_flags_that_may_be_endings_or_time_limits_are_refused(header):
    log = pd.DataFrame({"state": 0, "action": 0, "reward": 1, "next_state": 0, header: [False, True] * 5})
    with pytest.raises(ValueError, match=r"terminated.*truncated"):
        plan_from_log(log, 0.5)


def test_a_model_sees_a_dict_observation_by_its_keys():
    """Its space lists the keys in another order than the sorted one."""
    space = spaces.Dict([("wanted", spaces.Discrete(2)), ("noise", spaces.Discrete(2))])
    model = SimpleNamespace(observation_space=space, predict=lambda seen, deterministic: (seen["wanted"], None))
    wanted, noise, actions = np.random.default_rng(0).integers(2, size=(3, 200))
    seen = {"wanted": np.append(wanted, 0), "noise": np.append(noise, 0)}
    episode = SimpleNamespace(
        observations=seen, actions=actions, rewards=1.0 * (actions == wanted), terminations=np.zeros(200, bool)
    )
    assert evaluate_on_log(SimpleNamespace(iterate_episodes=lambda: [episode]), model, 0.9).estimate == pytest.approx(
        10
    )


@pytest.mark.parametrize("action", ["replace", 7])
def test_an_action_that_the_log_never_tried_is_named(action):
    log = pd.DataFrame([(0, "keep", 1, 1), (1, "replace", -9, 0)] * 50, columns=COLUMNS[:4])
    found = evaluate_on_log(log, {0: action, 1: "replace"}, 0.9)
    assert f"state 0 the policy takes the action {action}," in str(found)
    assert (found.thin_states[0][:3], found.bound_is_useful) == ((0, action, 0), False)
    assert f"action {action}, which the log never tries there" in str(found)
