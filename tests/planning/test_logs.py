import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize_scalar

from helpers import random_arrays, tabular
from sb3_robust.cli.main import main
from sb3_robust.planning import FiniteMDP, episode_return, evaluate, evaluate_on_log, plan_from_log, solve
from sb3_robust.robustness import ActionSlip, robustness_curve

COLUMNS = ["state", "action", "reward", "next_state", "terminated", "truncated"]


def collect(env, n_rows, seed=0):
    generator, rows = np.random.default_rng(seed), []
    state, _ = env.reset(seed=seed)
    for action in generator.integers(env.action_space.n, size=n_rows):
        reached, reward, terminated, truncated, _ = env.step(action)
        rows.append((state, action, reward, reached, terminated, truncated))
        state = env.reset()[0] if terminated or truncated else reached
    return pd.DataFrame(rows, columns=COLUMNS)


def values_of(log, policy, gamma, c):
    """The equations of docs/guides/logs.md by value iteration, with the ball's dual maximised by SciPy."""
    worst_reward = log.reward.min()
    values = dict.fromkeys(
        {*log.state, *log.next_state[~log.terminated]}, min(worst_reward / (1 - gamma), worst_reward)
    )
    groups = {key: rows for key, rows in log.groupby(["state", "action"]) if policy[key[0]] == key[1]}
    for _ in range(45):
        unseen = worst_reward + gamma * min([*values.values(), 0])
        for state in set(log.state):
            if (rows := groups.get((state, policy[state]))) is None:
                values[state] = unseen
                continue
            z = rows.reward.to_numpy() + gamma * np.where(
                rows.terminated, 0, [values.get(s, 0) for s in rows.next_state]
            )
            top = min(z.min(), unseen)

            def loss(x, z=z, top=top):
                return -(top - math.exp(x) + math.exp(np.log(z - top + math.exp(x)).mean() - c / len(z)))

            values[state] = -minimize_scalar(loss, bounds=(-30, 9), options={"xatol": 1e-9}).fun if c else z.mean()
    return values


@pytest.mark.parametrize(("seed", "n_rows"), [(0, 12), (1, 40), (2, 400)])
def test_the_estimate_and_the_bound_follow_their_equations(seed, n_rows):
    log = collect(FiniteMDP.from_arrays(**random_arrays(seed, episodic=seed > 0)).to_env(7), n_rows, seed)
    start, given = int(log.state[0]), dict.fromkeys(range(6), 1)
    plan = plan_from_log(log, 0.6, confidence=0.9, start=start)
    on_its_log = evaluate_on_log(log, plan, confidence=0.9, start=start)
    assert (plan.estimate, plan.lower_bound) == pytest.approx((on_its_log.estimate, on_its_log.lower_bound))
    for policy in (log.groupby("state").action.first().to_dict(), given):
        found = evaluate_on_log(log, policy, 0.6, 0.9, start=start)
        expected = [values_of(log, policy, 0.6, c)[start] for c in (0, math.log(10))]
        assert [found.estimate, found.lower_bound] == pytest.approx(expected, abs=1e-5)
    assert sum(each.cost for each in plan.thin_states) == pytest.approx(plan.estimate - plan.lower_bound, abs=1e-6)


def test_the_bound_covers_and_closes_in_as_the_log_grows():
    mdp = FiniteMDP.from_arrays(**random_arrays(0) | {"start_distribution": np.eye(6)[0]})
    small = [plan_from_log(collect(mdp.to_env(20), 300, seed), 0.9) for seed in range(40)]
    assert sum(plan.lower_bound <= evaluate(mdp, plan, 0.9, 0).start_value for plan in small) >= 38
    large, best = plan_from_log(collect(mdp.to_env(20), 40_000), 0.9), solve(mdp, 0.9, 0)
    assert large.policy == best.policy
    assert 0.93 * best.start_value < large.lower_bound < best.start_value
    assert large.bound_is_useful


def test_caution_prefers_the_action_that_is_known_to_the_one_that_was_lucky():
    rows = [("s", "steady", reward, "s", True, False) for reward in [0.9] * 1000 + [-9.0]]
    rows += [("s", "lucky", 1.0, "s", True, False)] * 24
    log = pd.DataFrame(rows, columns=COLUMNS)
    assert [plan_from_log(log, 0.9, caution=each).policy["s"] for each in (0, 1)] == ["lucky", "steady"]
    lucky = evaluate_on_log(log, lambda state: "lucky", 0.9)
    assert lucky.thin_states[0][:3] == ("s", "lucky", 24)
    assert "too low to be of use" in str(lucky)


@pytest.mark.filterwarnings("ignore::UserWarning:minari.utils")
def test_every_form_of_a_log_gives_the_same_plan(monkeypatch, tmp_path):
    import minari
    from minari.data_collector import EpisodeBuffer

    log = collect(gym.make("FrozenLake-v1"), 3000)
    ends = log.terminated | log.truncated
    log = log[: ends[::-1].idxmax() + 1]
    episodes = [
        EpisodeBuffer(
            observations=[*rows.state, rows.next_state.iloc[-1]],
            actions=[*rows.action],
            rewards=[*rows.reward],
            terminations=[*rows.terminated],
            truncations=[*rows.truncated],
        )
        for _, rows in log.groupby(ends.shift(fill_value=False).cumsum()[: len(log)])
    ]
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    minari.create_dataset_from_buffers("lake/random-v0", episodes, env="FrozenLake-v1")
    Path("log.csv").write_text("\ufeffA log\n" + log.rename(columns=str.upper).to_csv(sep=";", decimal=","), "utf-8")
    expected = plan_from_log(log, 0.95)
    for form in ("log.csv", {name: log[name].to_numpy() for name in log}, minari.load_dataset("lake/random-v0")):
        plan = plan_from_log(form, 0.95)
        assert (plan.policy, plan.estimate, plan.lower_bound) == (
            expected.policy,
            expected.estimate,
            expected.lower_bound,
        )


def test_a_model_is_evaluated_on_a_log_with_states_of_several_components():
    log, model = collect(gym.make("Blackjack-v1"), 30_000), tabular("Blackjack-v1", contamination=0).learn(20_000)
    found, plan = evaluate_on_log(log, model, 0.999), plan_from_log(log, 0.999)
    assert found.lower_bound < -0.1 < found.estimate < plan.estimate
    assert plan.predict((21, 10, 0))[0] == 0
    assert plan.predict((np.array([21, 20]), np.array([10, 5]), np.array([0, 0])))[0].tolist() == [0, 0]
    with pytest.warns(UserWarning, match="never acts from this state"):
        assert plan.predict((1, 1, 1))[0] == plan.fallback_actions[0]


def test_what_is_wrong_with_a_log_is_named():
    log = collect(gym.make("FrozenLake-v1"), 300)
    floats = log.assign(state=np.random.default_rng(0).normal(size=300))
    for wrong, options, cause in [
        (floats, {}, "Bin them"),
        (log.assign(action=log.action.where(log.index != 17)), {}, "row 17: the action is missing"),
        (log.assign(terminated="maybe"), {}, "row 0: terminated must be"),
        (log.drop(columns="next_state"), {}, "no column 'next_state'"),
        (log, {"worst_reward": 0.5}, "worst_reward must be at most 0"),
        (log, {"confidence": 95}, "confidence"),
        (log, {"gamma": 1}, "gamma below 1"),
    ]:
        with pytest.raises(ValueError, match=cause):
            plan_from_log(wrong, **{"gamma": 0.9, **options})


def test_the_command_tells_a_log_by_its_columns_and_says_what_it_assumes(capsys):
    collect(gym.make("FrozenLake-v1"), 2000).to_csv("log.csv")
    main(["plan", "log.csv", "--gamma", "0.95", "-o", "policy.csv"])
    printed, plan = " ".join(capsys.readouterr().out.split()), plan_from_log("log.csv", 0.95)
    assert f"Lower bound at 95% confidence: {plan.lower_bound:.6g}" in printed
    assert all(words in printed for words in ("log is thin", "measured, not proven", "never acts from", "lies below 0"))
    assert evaluate_on_log("log.csv", "policy.csv", 0.95).estimate == pytest.approx(plan.estimate)


@pytest.mark.parametrize("actions", [[1, 2, 3], ["run", "rest", "sell"]])
def test_a_plan_keeps_its_labels_on_a_table_with_the_same_ones(actions):
    rows = {"state": [7] * 3, "action": actions, "next_state": [7] * 3, "reward": [0, 5, -7]}
    mdp, plan = (
        FiniteMDP.from_rows(rows | {"probability": [1] * 3}, max_episode_steps=10),
        plan_from_log(pd.concat([pd.DataFrame(rows)] * 40), 0.5),
    )
    assert episode_return(mdp, plan) == robustness_curve(plan, mdp.to_env, ActionSlip, [0], 2).means[0] == 50


def test_cells_may_hold_what_predict_and_an_environment_give():
    here, there = ({"target": np.array([3, 4]), "agent": np.array([x, 2])} for x in (0, 1))
    rows = [(here, np.array(1), 1.0, there, False, False), (there, np.array(0), 2.0, here, True, False)]
    plan = plan_from_log(pd.DataFrame(rows * 5, columns=COLUMNS), 0.5)
    assert (plan.policy, plan.estimate) == ({(0, 2, 3, 4): 1, (1, 2, 3, 4): 0}, pytest.approx(2))
    assert plan.predict(here)[0] == 1
    assert plan.predict({key: np.array([here[key], there[key]]) for key in here})[0].tolist() == [1, 0]


def test_episodes_are_told_by_their_column_and_missing_endings_are_refused():
    rows = {"episode": [0, 1], "state": ["a", "b"], "action": [0, 0], "next_state": ["b", "b"], "reward": [0, 1]}
    assert plan_from_log(rows, 0.5).estimate == pytest.approx(1.5)
    log = collect(gym.make("FrozenLake-v1"), 300)
    scores = pd.DataFrame({"state": 0, "action": 0, "reward": 1, "next_state": range(1, 9)})
    for unmarked in (log.drop(columns="terminated"), log.assign(terminated=False), scores):
        with pytest.raises(ValueError, match="column terminated"):
            plan_from_log(unmarked, 0.9, start=0)
    assert "taken to go on for ever" in " ".join(str(plan_from_log(scores.assign(truncated=True), 0.9)).split())
    with pytest.raises(ValueError, match="different actions"):
        plan_from_log(log.assign(action=np.random.default_rng(0).normal(size=300)), 0.9)


def fleet():
    """A new machine costs 100 in its first week, and then earns 10 a week. At gamma 0.9 that is worth -10."""
    weeks = [(week, "old" if week else "new", "run", 10 if week else -100, "old") for week in range(20)]
    rows = [(machine, *week) for machine in range(30) for week in weeks]
    return pd.DataFrame(rows, columns=["episode", "week", *COLUMNS[:4]])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "log",
    [
        fleet().sort_values(["week", "episode"]),
        fleet().sort_values(["week", "episode"])[::-1],
        fleet()[::-1],
        fleet().drop(columns="episode"),
        fleet().assign(truncated=fleet().week == 19).drop(columns="episode")[::-1],
        fleet().assign(truncated=np.where(fleet().week == 19, "yes", "")),
    ],
    ids=["by date", "by date, newest first", "newest first", "no marks", "marks, newest first", "only true marks"],
)
def test_the_start_is_found_in_the_orders_that_logs_are_kept_in(log):
    plan = plan_from_log(log, 0.9)
    assert (plan.start, plan.estimate) == ({"new": 1}, pytest.approx(-10))
    assert "Starting from: new (100%)" in str(plan)


@pytest.mark.parametrize("log", [fleet().sample(frac=1, random_state=0), fleet().drop(columns="episode")[::-1]])
def test_rows_in_another_order_are_refused_until_a_start_is_given(log, recwarn):
    assert (plan_from_log(log, 0.9, start="new").estimate, len(recwarn)) == (pytest.approx(-10), 0)
    with pytest.raises(ValueError, match="Pass start"):
        plan_from_log(log, 0.9)


def test_a_row_after_its_episodes_ending_is_no_start():
    log = fleet().query("week < 2").assign(terminated=lambda rows: rows.week == 1)
    assert plan_from_log(log[::-1], 0.9).estimate == pytest.approx(-91)
    with pytest.raises(ValueError, match="Pass start"):
        plan_from_log(log.sample(frac=1, random_state=0), 0.9)


def test_counts_or_a_table_whose_probabilities_have_another_name_do_not_pass_for_a_log():
    counts = fleet().groupby(COLUMNS[:4]).size().reset_index(name="count")
    table = {"state": [0] * 4, "action": [0] * 4, "next_state": [0, 0, 1, 1], "reward": [1, 2] * 2, "p": [0.25] * 4}
    for summary in (counts, table):
        with pytest.raises(ValueError, match=r"looks like a table.*not read: (count|p)\."):
            plan_from_log(summary, 0.9, start=0)


def test_a_policy_in_pandas_goes_by_its_labels_and_a_misspelt_action_is_named():
    log = pd.concat([fleet(), fleet().assign(action="rest", reward=0)])
    for policy in (pd.Series({"old": "run", "new": "rest"}), pd.DataFrame(np.eye(2), ["old", "new"], ["run", "rest"])):
        assert evaluate_on_log(log, policy, 0.9, start="new").estimate == pytest.approx(90)
    with pytest.raises(ValueError, match="the action 'Run'"):
        evaluate_on_log(log, {"old": "Run", "new": "rest"}, 0.9, start="new")


@pytest.fixture(scope="module")
def lake_log():
    log = collect(gym.make("FrozenLake-v1"), 1500)
    return log.assign(episode=(log.terminated | log.truncated).shift(fill_value=False).cumsum())


@pytest.mark.parametrize(
    "notes",
    [
        {"prob": 0.25},
        {"Probability": 1.0},
        {"prob": 0.001},
        {"prob": "25%"},
        {"probability": np.linspace(0.1, 0.9, 1500)},
        {"probability": [0.25, None] * 750},
        {"lower": 0.2, "upper": 0.3},
    ],
    ids=["constant", "certain", "tiny", "text", "changing", "partly blank", "bounds"],
)
def test_a_log_may_note_probabilities(lake_log, notes):
    bare = lake_log.drop(columns="episode")
    noisy = bare.assign(reward=np.linspace(0, 1, len(bare)))
    for log in (lake_log, bare, noisy, bare.sample(frac=1, random_state=0), bare[:60]):
        noted = log.join(pd.DataFrame(notes, lake_log.index))
        expected = evaluate_on_log(log, "logged", 0.9, start=0).estimate
        assert evaluate_on_log(noted, "logged", 0.9, start=0).estimate == expected


def test_the_command_says_that_a_logs_probabilities_are_not_read(lake_log, capsys):
    lake_log.assign(prob=0.25).to_csv("log.csv")
    main(["plan", "log.csv"])
    assert "this is a log, and they are not read" in capsys.readouterr().out


def test_a_table_with_wrong_sums_does_not_pass_for_a_log():
    table = FiniteMDP.from_env("FrozenLake-v1").to_rows()
    for rows in (
        table,
        table.assign(probability=table.probability * 0.8),
        table.assign(probability=table.probability * 100),
        pd.concat([table, table]),
        pd.concat([table.assign(model=number) for number in range(5)]),
        pd.concat([table.assign(scenario=number) for number in range(5)]),
    ):
        with pytest.raises(ValueError, match="so it is a table"):
            plan_from_log(rows, 0.9)


@pytest.mark.parametrize("n_missing", [1, 3, 100])
@pytest.mark.parametrize("seed", range(2))
def test_rows_may_be_missing_inside_episodes(lake_log, n_missing, seed):
    is_inside = lake_log.episode.duplicated() & lake_log.episode.duplicated(keep="last")
    log = lake_log.drop(index=lake_log[is_inside].sample(n_missing, random_state=seed).index)
    by_step = log.iloc[np.argsort(log.groupby("episode").cumcount().to_numpy(), kind="stable")]
    expected = evaluate_on_log(log, "logged", 0.9, start=0).estimate
    for form in (log, log[::-1], by_step, log.drop(columns="episode")):
        found = evaluate_on_log(form, "logged", 0.9)
        assert (found.start, found.estimate) == ({0: 1}, pytest.approx(expected))


def stairs():
    """Half of the episodes climb from the floor 0, and half from the floor 1."""
    rows = [
        (episode, floor, "up", 1, floor + 1, floor == 5) for episode in range(20) for floor in range(episode % 2, 6)
    ]
    return pd.DataFrame(rows, columns=["episode", *COLUMNS[:5]])


def test_a_gap_is_no_start_where_episodes_start_in_several_states():
    assert evaluate_on_log(stairs().drop(index=[2, 19]), "logged", 0.9).start == {0: 0.5, 1: 0.5}


def test_every_episode_may_have_a_gap():
    log = stairs().query("episode % 2 == 0 and state != 1 + episode % 3")
    assert evaluate_on_log(log, "logged", 0.9).start == {0: 1}


def test_rows_out_of_order_do_not_pass_for_gaps(lake_log):
    one_swap = stairs().rename(index={0: 2, 2: 0}).sort_index()
    for log in (one_swap, lake_log.sample(frac=1, random_state=0), lake_log.sort_values("next_state")):
        with pytest.raises(ValueError, match="Pass start"):
            evaluate_on_log(log, "logged", 0.9)
