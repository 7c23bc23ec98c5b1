"""Misspelt labels are refused, and labels that are only alike are not."""

import pandas as pd
import pytest

from sb3_robust.cli.main import main
from sb3_robust.planning import FiniteMDP, evaluate_on_log, read_scenarios, solve

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SLIPS = [
    ("high", "hihg"),
    ("low", "olw"),
    ("low", "lw"),
    ("broken", "brokken"),
    ("worn", "worm"),
    ("ok", "OK"),
    ("worn", "worn\N{ZERO WIDTH SPACE}"),
    ("pump 1", "Pump1"),
    ("in_repair", "in repiar"),
    ("überholt", "überhlot"),
    ((0, "winter"), (0, "wintre")),
]
DIFFERENT = [
    ("s1", "s2"),
    ("pump 1", "pump 10"),
    ("low", "slow"),
    ("worn", "won"),
    ("fair", "fail"),
    ("cash", "crash"),
    ("cared", "cured"),
    ("store", "stored"),
    ("roomA", "roomB"),
    ("jan", "jun"),
    ("LAX", "LAS"),
    ("HHTH", "HHHT"),
    ("BB+", "BB-"),
    ("Aa", "AA"),
    ("X_O", "XO_"),
    ("employed", "unemployed"),
    ((0, "winter"), (1, "winter")),
]


def table(*rows):
    return pd.DataFrame(rows, columns=["state", "action", "next_state", "reward"]).assign(probability=1)


def leading_to(ending, state):
    return table((state, "stay", state, 1), (state, "leave", ending, 5))


def with_unreached(unreached, state):
    return table((state, "stay", state, 1), (unreached, "leave", state, 5), ("first", "go", state, 0))


@pytest.mark.parametrize(("meant", "slip"), SLIPS, ids=str)
def test_a_slip_is_refused_until_it_is_said_to_be_meant(meant, slip):
    for rows in (leading_to(slip, meant), with_unreached(slip, meant)):
        for read, given in ((FiniteMDP.from_rows, rows), (read_scenarios, rows.assign(scenario="only"))):
            with pytest.raises(ValueError, match="check_spelling=False") as refusal:
                read(given)
            assert repr(slip) in str(refusal.value) and repr(meant) in str(refusal.value)
        assert slip in FiniteMDP.from_rows(rows, check_spelling=False).state_labels
    marked = FiniteMDP.from_rows(leading_to(slip, meant).assign(terminated=[False, True]))
    assert solve(marked, 0.5, 0).start_value == pytest.approx(5)


@pytest.mark.parametrize(("state", "other"), DIFFERENT, ids=str)
def test_names_that_are_only_alike_are_two_states(state, other):
    best = solve(FiniteMDP.from_rows(leading_to(other, state)), 0.5, 0)
    assert best.start_value == pytest.approx(5)
    assert f"Terminal states: {other} (they have no rows" in str(best)
    assert FiniteMDP.from_rows(with_unreached(other, state)).n_states == 3


def test_a_slip_is_found_among_many_endings_and_a_named_start_is_none():
    endings = table(*(("high", f"sell {price}", f"sold at {price}", 0) for price in range(50)))
    with pytest.raises(ValueError, match="'hgih'"):
        FiniteMDP.from_rows(pd.concat([endings, leading_to("hgih", "high")]))
    assert FiniteMDP.from_rows(with_unreached("worm", "worn"), start="worm").n_states == 3


def test_a_row_that_is_marked_as_going_on_must_lead_to_rows():
    rows = table((0, "go", 11, 0), (1, "go", 2, 1))
    with pytest.raises(ValueError, match="no rows for the state 11"):
        FiniteMDP.from_rows(rows.assign(terminated=[False, True]))
    assert FiniteMDP.from_rows(rows).n_states == 4


def test_one_letter_in_two_encodings_is_one_state():
    assert FiniteMDP.from_rows(leading_to("e\N{COMBINING ACUTE ACCENT}", "é")).n_states == 1


@pytest.mark.parametrize("misspelt", [{"mend": "mned"}, {"worn": "wron"}])
def test_a_label_that_one_scenario_misspells_throughout_is_refused(misspelt):
    rows = table(("new", "run", "worn", 1), ("worn", "mend", "new", 0), ("worn", "run", "worn", 0))
    with pytest.raises(ValueError, match="One scenario"):
        read_scenarios(pd.concat([rows.assign(scenario="dry"), rows.replace(misspelt).assign(scenario="wet")]))


@pytest.mark.parametrize("column", ["state", "action", "next_state"])
def test_a_log_with_two_spellings_is_refused_but_its_episodes_may_differ_in_case(column, capsys):
    log = table(*[("new", "run", "worn", 0), ("worn", "mend", "new", 3)] * 2).drop(columns="probability")
    log["episode"] = ["abc", "abc", "ABC", "ABC"]
    assert evaluate_on_log(log, "logged", 0.5).estimate == pytest.approx(2)
    log.loc[3, column] = log.loc[3, column].title()
    log.to_csv("log.csv")
    with pytest.raises(SystemExit, match=log.loc[3, column]):
        main(["plan", "log.csv"])
    main(["plan", "log.csv", "--no-check-spelling", "--start", "new"])
    assert "Estimated value" in capsys.readouterr().out


@pytest.mark.parametrize(("state", "ending"), [("stable", "stale"), ("boom", "boot"), ("trial", "trail")])
def test_two_outcomes_of_one_state_and_action_are_no_slip(state, ending):
    rows = table((state, "wait", state, 1), (state, "wait", ending, 0)).assign(probability=0.5)
    assert FiniteMDP.from_rows(rows).state_labels == [state, ending]
    assert len(read_scenarios(pd.concat([rows.assign(scenario="dry"), rows.assign(scenario="wet")]))) == 2
    with pytest.raises(ValueError, match="check_spelling=False"):
        FiniteMDP.from_rows(leading_to(ending, state))


def test_the_outcomes_of_two_scenarios_may_be_a_slip():
    rows = table(("high", "wait", "high", 1), ("high", "wait", "hihg", 1)).assign(scenario=["dry", "wet"])
    with pytest.raises(ValueError, match="'hihg'"):
        read_scenarios(rows)
