"""Tables in the forms that people have, and the command that plans on them."""

import csv
import io
import itertools
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from helpers import make, masked_arrays, random_arrays, tabular
from sb3_robust import RobustDQN
from sb3_robust.cli.main import main
from sb3_robust.planning import FiniteMDP, evaluate, solve
from sb3_robust.robustness import ActionSlip, robustness_curve

CLEAN = """state,action,next_state,probability,reward
NA,run,NA,0.75,2.5
NA,run,=worn,0.25,2.5
NA,rest,NA,1,1
=worn,run,=worn,0.5,1
=worn,run,scrap é,0.5,-20
=worn,mend,NA,1,-0.5
"""


def q_values(mdp):
    return solve(mdp, 0.9, 0.2, "adjacent").q_values[mdp.live]


def from_text(text, **options):
    Path("table.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return FiniteMDP.from_rows("table.csv", **options)


def test_every_layout_of_arrays_gives_the_same_mdp():
    arrays = masked_arrays(0)
    expected = q_values(FiniteMDP.from_arrays(**arrays))
    p, r, legal = (arrays.pop(name) for name in ("transitions", "rewards", "action_mask"))
    unread = ~legal | arrays["terminal"][:, np.newaxis]
    by_outcome, first = np.repeat(r[..., np.newaxis], 6, axis=2), p.transpose(1, 0, 2)
    for transitions, rewards, options in [
        (p, np.where(legal, r, -np.inf), {}),
        (np.where(unread[..., np.newaxis], np.nan, p), np.where(unread, np.nan, r), {"action_mask": legal}),
        (p * ~unread[..., np.newaxis], sparse.csr_array(r), {"action_mask": legal & ~unread}),
        (first, r, {"action_mask": legal.astype(int), "action_first": True}),
        (first, by_outcome.transpose(1, 0, 2), {"action_mask": legal, "action_first": True}),
        (
            [*map(sparse.csr_matrix, first)],
            [*map(sparse.coo_array, by_outcome.transpose(1, 0, 2))],
            {"action_mask": legal},
        ),
        (sparse.coo_array(p.reshape(-1, 6)), sparse.csr_array(by_outcome.reshape(-1, 6)), {"action_mask": legal}),
    ]:
        mdp = FiniteMDP.from_arrays(transitions, rewards, **arrays, **options)
        assert (mdp.action_mask == legal).all()
        np.testing.assert_allclose(q_values(mdp), expected, rtol=1e-9)


def test_rewards_by_state_and_rounded_probabilities():
    thirds = FiniteMDP.from_arrays(np.full((3, 2, 3), 0.333), [0.0, 3.0, 6.0], [0.333] * 3)
    assert solve(thirds, 0.5, 0).values == pytest.approx([3, 6, 9])
    with pytest.raises(ValueError, match=r"state 0 and action 0 sum to 0\.99,"):
        FiniteMDP.from_arrays(np.full((3, 2, 3), 0.33), np.ones(3))


def test_a_shape_that_fits_only_the_other_layout_names_action_first():
    arrays = random_arrays(0)
    with pytest.raises(ValueError, match="action_first=False"):
        FiniteMDP.from_arrays(**arrays, action_first=True)
    with pytest.raises(ValueError, match="action_first=True"):
        FiniteMDP.from_arrays(**arrays | {"transitions": arrays["transitions"].transpose(1, 0, 2)})


def test_arrays_with_as_many_actions_as_states_must_name_their_layout():
    to_state = np.array([[[1, 0], [1, 0]], [[0, 1], [0, 1]]])  # By action. Only state 1 pays.
    for make_mdp in (FiniteMDP.from_arrays, partial(FiniteMDP.from_intervals, to_state)):
        with pytest.raises(ValueError, match="as many actions as states"):
            make_mdp(to_state, [0, 1])
        assert solve(make_mdp(to_state, [0, 1], action_first=True), 0.5, 0).values == pytest.approx([1, 2])
        assert solve(make_mdp(to_state, [0, 1], action_first=False), 0.5, 0).values == pytest.approx([0, 2])
    assert solve(FiniteMDP.from_arrays(np.full((2, 2, 2), 0.5), [0, 1]), 0.5, 0).values == pytest.approx([0.5, 1.5])


def test_a_state_with_no_legal_action_and_an_illegal_policy_are_refused():
    arrays = masked_arrays(0)
    mdp = FiniteMDP.from_arrays(**arrays)
    with pytest.raises(ValueError, match="illegal action"):
        evaluate(mdp, mdp.action_mask.argmin(axis=1))
    uniform = mdp.action_mask / mdp.action_mask.sum(axis=1, keepdims=True)
    assert evaluate(mdp, "uniform").start_value == evaluate(mdp, uniform).start_value
    arrays["action_mask"][2] = False
    with pytest.raises(ValueError, match="State 2 has no legal action"):
        FiniteMDP.from_arrays(**arrays)


@pytest.mark.parametrize("last_rows", [{}, {2: {}}, {2: {0: []}}, {2: {0: [(np.nan, 9, np.nan, False)]}}])
def test_a_ragged_table_keeps_every_action_and_terminal_rows_are_not_read(last_rows):
    table = {0: {0: [(1.0, 1, 0.0, False)]}, 1: {0: [(1.0, 0, 0.1, False)], 2: [(1.0, 2, 7.0, True)]}} | last_rows
    mdp = FiniteMDP.from_table(table, [1, 0, 0])
    assert mdp.action_mask[:2].tolist() == [[True, False, False], [True, False, True]]
    assert solve(mdp, 0.9, 0).start_value == pytest.approx(6.3)


def test_nothing_that_an_mdp_is_given_or_hands_out_can_change_it():
    arrays = masked_arrays(0)
    arrays["transitions"] = sparse.csr_array(arrays["transitions"].reshape(-1, 6))
    mdp = FiniteMDP.from_arrays(**arrays)
    before = solve(mdp, 0.9, 0.3)
    expected = before.values.copy()
    given = [arrays["transitions"].data, arrays["rewards"], arrays["start_distribution"], arrays["action_mask"]]
    for array in [
        *given,
        mdp.live,
        mdp.action_mask,
        mdp.start_distribution,
        before.values,
        mdp.to_env().action_masks(),
    ]:
        array[:] = 0
    mdp.state_labels.clear()
    np.testing.assert_array_equal(solve(mdp, 0.9, 0.3).values, expected)
    table = mdp.to_env().unwrapped.P
    assert (list(itertools.islice(table, 99)), len(table[0])) == (mdp.state_labels, 3)
    with pytest.raises(TypeError):
        table[0][0] = []


def test_rows_keep_their_labels_and_a_state_with_none_is_terminal():
    mdp = from_text(CLEAN, start={"NA": 0.5, "=worn": 0.5})
    assert (mdp.state_labels, mdp.action_labels) == (["NA", "=worn", "scrap é"], ["run", "rest", "mend"])
    assert mdp.action_mask[:2].tolist() == [[True, True, False], [True, False, True]]
    best = solve(mdp, 0.5, 0)
    assert best.policy == {"NA": "run", "=worn": "mend"}
    assert best.values[:2] == pytest.approx([13 / 3, 5 / 3])
    numbered = from_text("idstatefrom,idaction,idstateto,probability,reward\n10,1,9,1,0\n9,-1,10.0,1,0\n", start=9)
    assert (numbered.state_labels, numbered.action_labels, numbered.start_distribution[0]) == ([9, 10], [-1, 1], 1)


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ", "),
        CLEAN.replace("state,action,next_state", " State ,ACTION,Next State"),
        CLEAN.replace("\n", "\n\n,,,,\n"),
        CLEAN.replace("\n", ",note\n"),
        CLEAN.replace("0.75", "75%"),
        CLEAN.replace("\n", ",123\n"),
        CLEAN.replace("probability", "Transition Probability"),
        "Machine states, 2026\n\n" + CLEAN,
        '"Machine\nstates",,,,,,,,,\n' + CLEAN,
        ("\nMachines\n\n" + CLEAN.replace("\n", "\n\n")).replace("\n", "\r"),
        CLEAN.replace("\n", ',"worn, bent,\nold, rusty, slow, loud"\n').replace(
            '"worn, bent,\nold, rusty, slow, loud"', "note", 1
        ),
        CLEAN.replace("\n", ',5" disc\n'),
        CLEAN.replace("\n", ",123\n").replace("reward,123", "reward,cost"),
        CLEAN.replace("reward", "Cost")
        .replace(",2.5", ",-2.5")
        .replace(",1\n", ",-1\n")
        .replace("-20", "20")
        .replace("-0.5", "0.5"),
    ],
)
def test_a_file_as_a_spreadsheet_saves_it_gives_the_same_mdp(saved):
    mdp, clean = from_text(saved), from_text(CLEAN)
    assert (mdp.state_labels, mdp.action_labels) == (clean.state_labels, clean.action_labels)
    np.testing.assert_array_equal(q_values(mdp), q_values(clean))


@pytest.mark.parametrize(
    "cells", [("1,200.5", "-5,000", "0.5"), ("1.200,5", "-5.000", "0,5"), ("1\xa0200,5", "(5 000)", "0,5")]
)
def test_thousands_are_read_where_the_file_shows_what_marks_them(cells):
    rows = [f"a;{action};end;1;{cell}" for action, cell in enumerate(cells)]
    mdp = from_text("\n".join(["state;action;next_state;probability;reward", *rows]))
    assert mdp.to_rows().reward.tolist() == [1200.5, -5000, 0.5]


def test_a_dataframe_gives_the_same_mdp():
    frame = pd.read_csv(io.StringIO(CLEAN), keep_default_na=False)
    np.testing.assert_array_equal(q_values(FiniteMDP.from_rows(frame)), q_values(from_text(CLEAN)))
    frame.loc[3, "reward"] = np.nan
    with pytest.raises(ValueError, match="row 3: the reward is missing"):
        FiniteMDP.from_rows(frame)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace(".", ","), "row 2: .*decimal commas"),
        (CLEAN.replace("-20", '"1,200"'), "row 6: .*thousands"),
        ("state;action;next_state;probability;reward\na;x;a;100%;900\na;y;a;100%;1.200", "row 3: .*thousands"),
        ("state,action,next_state,probability,reward,note\na,x,a,1,900,\na,y,a,1,1,200,", "row 3: .*1,200"),
        ("state,action,next_state,probability,reward,note\na,x,a,1,900,new\na,y,a,1,1,200", "row 3: .*1,200"),
        (CLEAN.replace("NA,rest", ",rest"), "row 4: the state is missing"),
        (CLEAN.replace("-20", "ruin"), "row 6: the reward 'ruin' is not a number"),
        (CLEAN.replace("0.75", "75"), "row 2: the probability 75"),
        (CLEAN.replace("0.75", "0.7"), "state 'NA' and action 'run' sum to 0.95"),
        (CLEAN.replace(",reward", ",profit"), "no column 'reward'.*cost"),
        (CLEAN.replace(",reward", ",cost").replace("-20", "ruin"), "row 6: the cost 'ruin'"),
        (CLEAN.replace("NA,rest", '"NA,rest'), "stray quote"),
        (CLEAN.replace("NA,rest", '"NA,rest').replace("=worn,run,=worn", '=worn",run,=worn'), "row 4: a quote opens"),
        (
            CLEAN.replace(",1,1\n", ',1,1,"5\n').replace(",0.5,1\n", ',0.5,1,6"\n').replace("reward", "reward,inches"),
            "row 4: a quote opens",
        ),
        ('"Two\nlines"\r\r' + CLEAN.replace("-20", "ruin"), "row 8: the reward 'ruin'"),
        (CLEAN.replace("NA", "1.23457E+17"), "row 2: .*large id"),
        (CLEAN.encode("cp1252"), "UTF-8"),
        (CLEAN.splitlines()[0], "no rows"),
        ("", "no header"),
    ],
)
def test_what_is_wrong_with_a_file_is_named(text, cause):
    with pytest.raises(ValueError, match=cause):
        from_text(text)


def test_a_policy_follows_its_labels_into_a_table_in_another_order():
    best, (header, *rows) = solve(from_text(CLEAN), 0.9, 0), CLEAN.splitlines()
    reordered = from_text("\n".join([header, *rows[::-1]]))
    assert reordered.state_labels != best.labels.states
    assert evaluate(reordered, best, 0.9, 0).start_value == pytest.approx(best.start_value)


def read(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_a_solution_and_a_model_export_their_policy_in_the_users_labels():
    mdp = from_text(CLEAN)
    model = tabular(mdp.to_env(20), gamma=0.5, contamination=0).learn(50_000)
    model.save("model")
    for policy in (solve(mdp, 0.5, 0), type(model).load("model")):
        policy.to_csv("policy.csv")
        header, *rows = read("policy.csv")
        assert (header, [row[:2] for row in rows]) == (
            ["state", "action", "value"],
            [["NA", "run"], ["'=worn", "mend"]],
        )
        assert [float(row[2]) for row in rows] == pytest.approx([13 / 3, 5 / 3], rel=0.03)


def test_bins_are_exported_by_their_edges():
    model = tabular("CartPole-v1", policy_kwargs={"bins": 4}).learn(1000)
    model.to_csv("policy.csv")
    rows = pd.read_csv("policy.csv")
    lows, highs = (rows.filter(like=side).to_numpy().clip(-99, 99) for side in ("_from", "_to"))
    for inside in (lows + 1e-3, highs - 1e-3):
        assert model.predict_values(inside) == pytest.approx(rows["value"].to_numpy())


def test_the_command_needs_no_extra_and_compares_both_policies(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "rl_zoo3", None)
    mdp = from_text(CLEAN)
    main(["plan", "table.csv", "--gamma", "0.95", "--set", "adjacent", "--contamination", "0.3", "-o", "policy.csv"])
    printed, settings = capsys.readouterr().out, (0.95, 0.3, "adjacent")
    for name, policy in (("ordinary", solve(mdp, 0.95, 0)), ("robust", solve(mdp, *settings))):
        [row] = [line.split()[2:] for line in printed.splitlines() if line.startswith(f"  {name} policy")]
        expected = [evaluate(mdp, policy, 0.95, 0).start_value, evaluate(mdp, policy, *settings).start_value]
        assert [*map(float, row)] == pytest.approx(expected, rel=1e-5)
    assert "Terminal states: scrap é" in printed
    assert read("policy.csv")[0] == ["state", "action", "value"]
    main(["plan", "table.csv", "--gamma", "0.95", "--set", "action", "--contamination", "0.6"])
    assert "state NA: ordinary run, robust rest" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-o table.csv", "overwrite"),
        ("--confidence 0.9", "is a table"),
        ("--start nowhere", "'nowhere'"),
        ("--set kl", "radius"),
        ("--set wasserstein --radius 1", "--distance"),
        ("--set wasserstein --radius 1 --distance table.csv", "one row for each of"),
    ],
)
def test_bad_flags_of_the_command_are_answered_in_a_line(flags, cause):
    from_text(CLEAN)
    with pytest.raises(SystemExit, match=cause):
        main(f"plan table.csv {flags}".split())
    assert Path("table.csv").read_text(encoding="utf-8") == CLEAN


@pytest.mark.parametrize(
    "labels", [("01", "02", "03"), ("0.5", "1.5", "2.5"), ("1.1", "1.10", "1"), ("True", "False", "2")]
)
def test_a_label_means_the_same_in_both_columns(labels):
    rows = [f"{state},go,{reached},1,1" for state, reached in zip(labels, [*labels[1:], "end"], strict=True)]
    mdp = from_text("\n".join([CLEAN.splitlines()[0], *rows]), start=labels[0])
    assert ([*map(str, mdp.state_labels)], solve(mdp, 1, 0).start_value) == ([*labels, "end"], 3)


def test_in_an_environment_with_its_labels_in_another_order_a_solution_and_a_model_are_looked_up():
    mdp, (header, *rows) = from_text(CLEAN, start="NA"), CLEAN.splitlines()
    reordered, best = from_text("\n".join([header, *rows[::-1]]), start="NA", max_episode_steps=1), solve(mdp, 0.9, 0)
    assert robustness_curve(best, reordered.to_env, ActionSlip, [0], 2).means == [2.5]
    for model in (tabular(mdp.to_env(9), seed=0).learn(500), make(RobustDQN, mdp.to_env(), buffer_size=1)):
        assert evaluate(reordered, model).policy == evaluate(mdp, model).policy


def test_a_solution_plays_its_tables_own_numbers_in_an_environment_that_has_no_table():
    class Dial(gym.Env):
        """One step, which pays the action's number."""

        observation_space, action_space = gym.spaces.Discrete(9), gym.spaces.Discrete(6)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return 7, {}

        def step(self, action):
            return 8, float(action), True, False, {}

    best = solve(from_text("state,action,next_state,probability,reward\n7,3,8,1,3\n7,5,8,1,5\n"), 0.9, 0)
    assert robustness_curve(best, Dial, ActionSlip, [0], 2).means == [5]


def test_a_solution_with_a_horizon_is_looked_up_at_every_step():
    rows = pd.DataFrame(
        [("poor", "cash", "poor", 1, 1), ("poor", "invest", "rich", 1, 0), ("rich", "cash", "poor", 1, 3)],
        columns=["state", "action", "next_state", "probability", "reward"],
    )
    best = solve(FiniteMDP.from_rows(rows, start="poor"), 1.0, 0, horizon=3)
    reordered = FiniteMDP.from_rows(rows[::-1], start="poor", max_episode_steps=3)
    assert robustness_curve(best, reordered, ActionSlip, [0], 2).means == [4]


def test_a_probability_beside_bounds_is_the_nominal_one():
    rows = {"state": ["a"] * 2, "action": [0, 0], "next_state": ["won", "lost"], "reward": [1, 0]}
    mdp = FiniteMDP.from_rows(rows | {"probability": [0.9, 0.1], "lower": [0.5, 0.05], "upper": [0.95, 0.5]})
    values = [solve(mdp, **each).start_value for each in ({"contamination": 0}, {"uncertainty_set": "interval"})]
    assert values == pytest.approx([0.9, 0.5])


def test_dense_rewards_beside_a_list_of_matrices_go_by_action():
    rewards = np.zeros((2, 2, 2))
    rewards[1, 0, 0] = 1
    assert solve(FiniteMDP.from_arrays([sparse.eye_array(2)] * 2, rewards), 0.5, 0).values == pytest.approx([2, 0])


def test_grids_with_labels_go_by_them_or_are_refused(capsys):
    mdp = from_text(CLEAN)
    distance = pd.DataFrame([[0, 1, 9], [1, 0, 4], [9, 4, 0]], mdp.state_labels, mdp.state_labels)
    distance.iloc[[1, 2, 0], ::-1].to_csv("distance.csv")
    main(
        [
            "plan",
            "table.csv",
            "--set",
            "wasserstein",
            "--radius",
            "0.1",
            "--distance",
            "distance.csv",
            "-o",
            "policy.csv",
        ]
    )
    best = solve(mdp, uncertainty_set="wasserstein", radius=0.1, set_kwargs={"distance": distance.to_numpy()})
    assert pd.read_csv("policy.csv").value.tolist() == pytest.approx(best.values[:2])

    shares = pd.DataFrame(np.eye(3)[best.actions], mdp.state_labels, mdp.action_labels).iloc[::-1, [1, 2, 0]]
    for policy in (shares, pd.Series(best.policy)[::-1]):
        assert evaluate(mdp, policy).start_value == evaluate(mdp, best.actions).start_value
    for settings in ({"radius": distance}, {"radius": 1, "set_kwargs": {"distance": distance}}):
        with pytest.raises(TypeError, match=r"frame\.loc"):
            solve(mdp, uncertainty_set="wasserstein", **settings)


def test_an_mdp_is_played_in_a_curve_and_a_model_asks_for_its_environment():
    mdp = from_text(CLEAN, start="NA", max_episode_steps=1)
    assert robustness_curve(solve(mdp, 0.9, 0), mdp, ActionSlip, [0], 2).means == [2.5]
    for use in (lambda: tabular(mdp), lambda: make(RobustDQN, mdp), lambda: tabular(mdp.to_env()).set_env(mdp)):
        with pytest.raises(TypeError, match="to_env"):
            use()
    with pytest.raises(TypeError, match="ParameterShift"):
        robustness_curve(solve(mdp), mdp, "demand", [0])
