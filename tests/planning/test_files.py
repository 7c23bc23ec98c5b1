"""Files in and out: other formats, states of several columns, rows written back, and every form of a policy."""

import gzip
import os
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from scipy import sparse

from helpers import EVERY_SET, linear, masked_arrays, set_name
from sb3_robust.cli.main import main
from sb3_robust.common.spaces import Actions, Observations
from sb3_robust.planning import (
    FiniteMDP,
    episode_return,
    evaluate,
    evaluate_on_log,
    plan_from_log,
    read_scenarios,
    solve,
    solve_scenarios,
)
from sb3_robust.planning.mdp.policies import policy_table

COLUMNS = ["state", "action", "next_state", "probability", "reward"]
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def ring(states, actions):
    """The best action changes from state to state, pays 1 and moves on. The other stays, and pays 0."""
    rows = []
    for index, state in enumerate(states):
        rows += [(state, actions[index % 2], states[(index + 1) % len(states)], 1, 1)]
        rows += [(state, actions[1 - index % 2], state, 1, 0)]
    return pd.DataFrame(rows, columns=COLUMNS, dtype=object)


def shop():
    rows = [
        (
            stock,
            season,
            order,
            min(max(stock + order - sold, 0), 2),
            following,
            chance / 2,
            order + stock + 5 * (sold > stock + order),
        )
        for stock in range(3)
        for season, demand in (("summer", 0.1), ("winter", 0.8))
        for order in range(2)
        for sold, chance in ((0, 1 - demand), (1, demand))
        for following in ("summer", "winter")
    ]
    return pd.DataFrame(rows, columns=["stock", "season", "action", "next_stock", "next_season", "probability", "cost"])


def test_gzip_is_read_and_other_formats_are_named():
    text = ring("ab", "xy").to_csv(index=False).encode()
    Path("table.csv.gz").write_bytes(gzip.compress(text))
    assert solve(FiniteMDP.from_rows("table.csv.gz"), 0.9, 0).start_value == pytest.approx(10)
    for name, content, cause in [
        ("cut.csv.gz", gzip.compress(text)[:-9], "damaged"),
        ("table.xlsx", b"PK\x03\x04\x14\x00\xff\xfe", "workbook.*read_excel"),
        ("table.parquet", b"PAR1\x15\x04\x15\x80", "Parquet.*read_parquet"),
    ]:
        Path(name).write_bytes(content)
        with pytest.raises(ValueError, match=cause):
            FiniteMDP.from_rows(name)


@pytest.mark.parametrize("header", ["is_terminated", "terminateds", "episodeEnd", "is done", "Absorbing", "dones"])
def test_other_names_for_an_ending_are_read(header):
    rows = ring("ab", "xy").assign(**{header: [False, False, True, False]})
    assert solve(FiniteMDP.from_rows(rows, "a"), 0.5, 0).start_value == pytest.approx(1.5)


@pytest.mark.parametrize("header", ["Termniated", "finished", "not_done", "patient died", "final_state"])
def test_flags_that_may_mark_endings_are_refused_unless_they_would_change_nothing(header):
    rows = ring("ab", "xy").assign(**{header: [False, False, True, False]})
    with pytest.raises(ValueError, match=f"{header}' of The DataFrame may mark where episodes end"):
        FiniteMDP.from_rows(rows)
    assert FiniteMDP.from_rows(rows.assign(next_state=["b", "a", "c", "b"])).n_states == 3
    assert FiniteMDP.from_rows(rows.assign(terminated=False)).n_states == 2


def test_other_columns_are_no_endings():
    notes = dict.fromkeys(["weekend", "month_end", "deadline", "inspection_done", "abandoned"], True)
    mdp = FiniteMDP.from_rows(ring("ab", "xy").assign(terminal_id="T5", **notes))
    assert solve(mdp, 0.5, 0).start_value == pytest.approx(2)


def test_a_sparse_table_past_the_limit_is_refused_before_it_is_allocated():
    huge = sparse.coo_array(([1.0], ([0], [0])), shape=(10**11, 10**11))
    for transitions in (huge, [huge, huge]):
        with pytest.raises(ValueError, match="too large"):
            FiniteMDP.from_arrays(transitions, [0.0])


@pytest.mark.parametrize(
    ("states", "actions"),
    [
        (["007", "NA", "=x", "'=x", "a,b", 'say "b"'], ["+5%", "-5%"]),
        (["state", "action", "two\nlines", "é"], ["True", "None"]),
        ([1e-05, 0.1 + 0.2, -3, 2**60 + 1], [-1, 1]),
        ([(1, "=a"), (1, "b"), (2, "b")], [(0, 1), (1, 0)]),
        ([pd.Timestamp("2026-01-01"), pd.Timestamp("2026-01-02")], ["action_0", "action_1"]),
    ],
)
def test_a_policys_file_reads_back_whatever_its_labels(states, actions):
    rows = ring(states, actions)
    mdp, log = FiniteMDP.from_rows(rows[::-1]), rows.drop(columns="probability")
    log = pd.concat([log] * 30)
    for policy in (solve(FiniteMDP.from_rows(rows), 0.9, 0), plan_from_log(log, 0.9, caution=0, start=states[0])):
        policy.to_csv("policy.csv")
        assert evaluate(mdp, "policy.csv", 0.9, 0).start_value == pytest.approx(10)
        assert episode_return(mdp, Path("policy.csv"), 7) == pytest.approx(7)
        assert evaluate_on_log(log, "policy.csv", 0.9, start=states[0]).estimate == pytest.approx(10)


def test_a_plan_for_other_states_is_refused():
    plan = plan_from_log(ring("ab", "xy").drop(columns="probability"), 0.9, start="a")
    with pytest.raises(ValueError, match="no action for the state 'c'"):
        evaluate(FiniteMDP.from_rows(ring("cd", "xy")), plan)


def test_a_file_with_steps_is_followed_step_by_step_in_any_order_of_the_states():
    rows = [("poor", "cash", "poor", 1, 1), ("poor", "invest", "rich", 1, 0), ("rich", "cash", "poor", 1, 3)]
    mdp, reordered = (FiniteMDP.from_rows(pd.DataFrame(each, columns=COLUMNS), "poor") for each in (rows, rows[::-1]))
    (best := solve(mdp, 1, 0, horizon=3)).to_csv("policy.csv")
    for policy in (best, "policy.csv", pd.read_csv("policy.csv")):
        assert evaluate(reordered, policy, 1, 0).start_value == episode_return(reordered, policy) == 4
    with pytest.raises(ValueError, match="depends on the step"):
        evaluate_on_log(
            pd.DataFrame(rows, columns=COLUMNS).drop(columns="probability"), "policy.csv", 0.9, start="poor"
        )


def test_every_form_of_a_policy_means_the_same_on_a_table_a_log_and_a_space():
    rows, chosen = ring([0, 1, 2], [0, 1]), {2: 0, 0: 0, 1: 1}
    numbered = FiniteMDP.from_table(
        {s: {a: [(1, n, r, False)] for _, a, n, _, r in own.values} for s, own in rows.groupby("state")}, [1, 0, 0]
    )
    frame = pd.DataFrame({"state": list(chosen), "action": list(chosen.values())})
    frame.to_csv("policy.csv")
    for policy in (
        [0, 1, 0],
        np.eye(2)[[0, 1, 0]],
        chosen,
        chosen.get,
        {state: {action: 1.0, 1 - action: 0} for state, action in chosen.items()},
        pd.Series(chosen),
        pd.DataFrame({1: {2: 0, 0: 0, 1: 1}, 0: {2: 1, 0: 1}}),
        frame,
        frame[["action", "state"]],
        frame.assign(value=0.5)[["value", "state", "action"]],
        frame.set_index("state"),
        "policy.csv",
    ):
        for mdp in (numbered, FiniteMDP.from_rows(rows)):
            assert evaluate(mdp, policy, 0.9, 0).start_value == pytest.approx(10)
        assert evaluate_on_log(rows.drop(columns="probability"), policy, 0.9, start=0).estimate == pytest.approx(10)
        table = policy_table("policy", policy, Observations(spaces.Discrete(3)), Actions(spaces.Discrete(2)))
        assert table.argmax(axis=1).tolist() == [0, 1, 0]
    mixed = {state: {0: 0.25, 1: 0.75} for state in chosen}
    assert evaluate(numbered, mixed, 0.9, 0).values == pytest.approx(
        evaluate(numbered, [[0.25, 0.75]] * 3, 0.9, 0).values
    )


def test_on_a_space_a_label_is_an_observation_with_a_dicts_keys_sorted():
    space = spaces.Dict([("z", spaces.Discrete(2, start=5)), ("a", spaces.Discrete(3))])
    numbers = Observations(space), Actions(spaces.Discrete(2, start=7))
    assert policy_table("policy", lambda state: 7 + (state == (2, 5)), *numbers)[:, 1].tolist() == [0, 0, 1, 0, 0, 0]
    with pytest.raises(ValueError, match=r"no action for the state \(0, 5\)"):
        policy_table("policy", {(2, 5): 8}, *numbers)


def test_a_target_policy_needs_an_action_in_just_the_states_that_can_occur():
    rows = ring("ab", "xy").assign(next_state=["b", "a", "end", "b"])
    env = FiniteMDP.from_rows(rows, "a").to_env(20)
    assert linear(env, target_policy={"a": "x", "b": "y"}).target_policy.argmax(axis=1)[:2].tolist() == [0, 1]
    with pytest.raises(ValueError, match="no action for the state 'b'"):
        linear(env, target_policy={"a": "y"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("state,action\na,x\n", "no action for the state 'b'"),
        ("state,action\na,x\nb,z\n", "the action 'z'"),
        ("state,action\na,x\nb,y\na,y\n", "row 4: the state 'a' has a second action"),
        ("state,action\na,x\nb,\n", "row 3: the action is missing"),
        ("state_from,state_to,action\n0,1,x\n", "bins"),
        ("step,state,action\n1,a,x\n", "numbered from 0"),
        ("state,action at radius 0,action at radius 0.1\na,x,x\n", "several policies"),
    ],
)
def test_what_is_wrong_with_a_policys_file_is_named(text, cause):
    Path("policy.csv").write_text(text)
    with pytest.raises(ValueError, match=cause):
        evaluate(FiniteMDP.from_rows(ring("ab", "xy")), "policy.csv")


@pytest.mark.parametrize("last", [[0.0], [np.nan], -1, np.nan])
def test_a_policy_needs_no_action_in_a_terminal_state(last):
    mdp = FiniteMDP.from_arrays([[[0, 1]], [[0, 1]]], [[3], [0]], terminal=[False, True])
    assert evaluate(mdp, [[1.0] if np.ndim(last) else 0, last], 0.9, 0).start_value == 3


def test_a_state_of_several_columns_is_a_tuple_in_tables_logs_and_files():
    rows, parts = shop(), ["stock", "season"]
    joined = rows.assign(
        state=rows.stock.astype(str) + rows.season,
        next_state=rows.next_stock.astype(str) + rows.next_season,
        reward=-rows.cost,
    )
    expected = solve(FiniteMDP.from_rows(joined, "1winter"), 0.9, 0)
    mdp = FiniteMDP.from_rows(rows, (1, "winter"), state=parts)
    best = solve(mdp, 0.9, 0)
    assert best.start_value == pytest.approx(expected.start_value)
    assert {f"{stock}{season}": action for (stock, season), action in best.policy.items()} == expected.policy
    log = rows.loc[rows.index.repeat((rows.probability * 200).round().astype(int))].drop(columns="probability")
    plan = plan_from_log(log, 0.9, caution=0, start=(1, "winter"), state=parts)
    assert (plan.policy, plan.estimate) == (best.policy, pytest.approx(best.start_value))
    assert plan.predict((0, "winter"))[0] == best.policy[0, "winter"] == 1
    for policy in (best, plan):
        policy.to_csv("policy.csv")
        assert pd.read_csv("policy.csv").set_index(parts).action.to_dict() == best.policy
        assert evaluate(mdp, "policy.csv", 0.9, 0).start_value == pytest.approx(best.start_value)
    turned = pd.read_csv("policy.csv").iloc[:, ::-1]
    for policy in (turned, turned.set_index(parts[::-1]).action):
        assert evaluate(mdp, policy, 0.9, 0).start_value == pytest.approx(best.start_value)
    written = best.worst_mdp.to_rows()
    assert list(written)[:5] == list(rows)[:5]
    assert solve(FiniteMDP.from_rows(written, (1, "winter")), 0.9, 0).start_value == pytest.approx(best.start_value)
    with pytest.raises(ValueError, match=r"state=\['stock', 'season'\]"):
        FiniteMDP.from_rows(rows)
    with pytest.raises(ValueError, match="row 2: the state is missing"):
        FiniteMDP.from_rows(rows.assign(stock=rows.stock.mask(rows.index == 2)), state=parts)
    with pytest.raises(ValueError, match="one column 'next_season'"):
        FiniteMDP.from_rows(rows.drop(columns="next_season"), state=parts)


@pytest.mark.parametrize("settings", EVERY_SET[:4], ids=set_name)
def test_rows_that_an_mdp_writes_give_the_same_mdp(settings):
    for mdp in (FiniteMDP.from_arrays(**masked_arrays(1)), FiniteMDP.from_env("CliffWalkingSlippery-v1")):
        best = solve(mdp, 0.9, **settings)
        for written, options in ((mdp, settings), (best.worst_mdp, {"contamination": 0})):
            written.to_rows().to_csv("table.csv", index=False)
            again = FiniteMDP.from_rows("table.csv")
            assert again.start_distribution == pytest.approx(mdp.start_distribution)
            assert (again.action_mask == mdp.action_mask).all()
            assert evaluate(again, best.actions, 0.9, **options).values[mdp.live] == pytest.approx(
                best.values[mdp.live]
            )


def test_the_start_and_the_time_limit_are_written_back_for_scenarios_and_the_command_too(capsys):
    rows = ring("ab", "xy").assign(reward=[1, 0, 5, 0])
    written = {start: FiniteMDP.from_rows(rows, start, 3).to_rows() for start in "ab"}
    written["b"].to_csv("table.csv")
    main(["plan", "table.csv", "--gamma", "1", "--contamination", "0"])
    assert "ordinary policy 11 11" in " ".join(capsys.readouterr().out.split())
    scenarios = read_scenarios(pd.concat(each.assign(scenario=name) for name, each in written.items()))
    assert solve_scenarios(scenarios, 1).by_scenario.value.tolist() == pytest.approx([7, 11])
    assert solve(FiniteMDP.from_rows("table.csv", "a", 1), 1, 0).start_value == 1
    with pytest.raises(ValueError, match="differ in their start_probability"):
        FiniteMDP.from_rows(rows.assign(start_probability=[1, 0, 0, 0]))


def test_bounds_are_written_back():
    rows = {"state": ["a"] * 2, "action": ["go"] * 2, "next_state": ["won", "lost"], "reward": [1, 0]}
    written = FiniteMDP.from_rows(rows | {"lower": [0.2, 0.1], "upper": [0.9, 0.7]}).to_rows()
    assert (written.state.tolist(), written.upper.tolist()) == (["a", "a"], [0.9, 0.7])
    assert solve(FiniteMDP.from_rows(written)).start_value == pytest.approx(0.3)


def test_the_command_says_which_start_it_assumes(capsys):
    shop().to_csv("shop.csv", index=False)
    main(["plan", "shop.csv", "--state", "stock,season"])
    assert "The start is uniform" in capsys.readouterr().out


def test_the_command_gives_the_reward_a_step(capsys):
    ring("ab", "xy").assign(reward=[1, 0, 5, 0]).to_csv("table.csv")
    main(["plan", "table.csv", "--average", "--set", "action", "--contamination", "0.5"])
    printed = " ".join(capsys.readouterr().out.split())
    # Half of the time the adversary stays put, which earns nothing.
    assert printed.count("policy 3 1.5") == 2 and "Reward a step" in printed
    with pytest.raises(SystemExit, match="no discount"):
        main(["plan", "table.csv", "--average", "--gamma", "0.9"])


def test_the_command_compares_sizes_in_costs_and_draws_them(capsys):
    shop().to_csv("shop.csv", index=False)
    flags = "plan shop.csv --state stock,season --start 1,winter --gamma 0.9 --set total_variation -o policy.csv"
    main([*flags.split(), "--radius", "0,0.05,0.6", "--plot", "sizes.png"])
    printed, written = capsys.readouterr().out, pd.read_csv("policy.csv", index_col=[0, 1])
    assert "Cost from the start (gamma 0.9), exact to within" in printed and "uniform" not in printed
    mdp = FiniteMDP.from_rows(shop(), (1, "winter"), state=["stock", "season"])
    lines = {line.split()[0]: line.split()[1:] for line in printed.splitlines() if line.strip()}
    for radius in (0, 0.05, 0.6):
        best, ordinary = solve(mdp, 0.9, uncertainty_set="total_variation", radius=radius), solve(mdp, 0.9, 0)
        expected = [
            -evaluate(mdp, best, 0.9, 0).start_value,
            -best.start_value,
            (best.actions != ordinary.actions).sum(),
        ]
        assert [*map(float, lines[str(radius)][:3])] == pytest.approx(expected, rel=1e-5)
        assert written[f"action at radius {radius}"].to_dict() == best.policy
    assert expected[2] > 0
    assert Path("sizes.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit, match=r"exists.*--overwrite"):
        main([*flags.split(), "--radius", "0.6"])
    assert pd.read_csv("policy.csv", index_col=[0, 1]).equals(written)
    main([*flags.split(), "--radius", "0.6", "--overwrite"])
    assert pd.read_csv("policy.csv").cost.tolist() == pytest.approx(-best.values)


def test_the_command_checks_its_paths_first_and_writes_into_a_pipe():
    for flags, cause in (
        ("-o .", "is a folder"),
        (f"-o {__file__}/x.csv", "cannot be written"),
        ("-o a --plot a", "in use"),
    ):
        with pytest.raises(SystemExit, match=cause):
            main(["plan", "missing.csv", *flags.split()])
    ring("ab", "xy").to_csv("table.csv")
    os.mkfifo("pipe")
    received = []
    (reader := threading.Thread(target=lambda: received.append(Path("pipe").read_text()), daemon=True)).start()
    main(["plan", "table.csv", "-o", "pipe"])
    reader.join(10)
    assert Path("pipe").is_fifo()
    assert received[0].startswith("state,action,value")
