"""``sb3-robust plan``: a policy for a table, a set of scenarios or a log. It needs no extra."""

import argparse
import re
from pathlib import Path
from typing import Any

from sb3_robust.cli.plan_table import Report, plan_table
from sb3_robust.common.files import check_writable
from sb3_robust.kernels.sets import SETS, GlobalSet
from sb3_robust.planning import plan_from_log, read_scenarios, solve_scenarios
from sb3_robust.planning.mdp.policy_files import PolicyColumns, write_policy
from sb3_robust.planning.mdp.readers.rows import has_scenarios
from sb3_robust.planning.mdp.readers.sheet import Sheet, read_sheet
from sb3_robust.planning.mdp.readers.table_or_log import has_probabilities, is_table
from sb3_robust.planning.offline.results import describe_plan, plan_columns
from sb3_robust.planning.scenarios.criteria import CRITERIA
from sb3_robust.planning.scenarios.reading import with_scenario_columns
from sb3_robust.planning.scenarios.results import describe_scenarios
from sb3_robust.planning.solvers.settings import DEFAULT_GAMMA
from sb3_robust.planning.solvers.solution import policy_columns
from sb3_robust.planning.wording import COSTS, REWARDS, Terms

_FOR_TABLES = ("set", "contamination", "radius", "distance", "average", "plot", "horizon", "progress")
_FOR_SCENARIOS = ("criterion", "weights", "max_nodes", "horizon", "progress")
_FOR_LOGS = ("confidence", "caution", "worst_reward", "worst_cost", "drop_reset_rows")


def _names(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


def _sizes(text: str) -> list[float]:
    if re.search(r",0\d", text) or not all(re.fullmatch(r"[\d.]+(e-?\d+)?", part) for part in _names(text)):
        raise argparse.ArgumentTypeError(f"write one size like 0.05, or several like 0,0.05,0.2, not {text!r}")
    return list(dict.fromkeys(map(float, _names(text))))


def _weights(text: str) -> dict[str, float]:
    weights = {}
    for part in _names(text):
        name, _, weight = part.rpartition("=")
        if not name:
            raise argparse.ArgumentTypeError(f"name each scenario, like low=0.2,high=0.8, not {text!r}")
        weights[name] = weight
    return {name: float(weight) for name, weight in weights.items()}


def _parse(flags: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="sb3-robust plan",
        description="Find a policy. A table has the columns state, action, next_state, probability (or lower and "
        "upper) and reward (or cost). Scenarios are a table with one more column, scenario. A log has state, action, "
        "reward (or cost) and next_state. All may have terminated, and a log truncated and episode.",
    )
    add = parser.add_argument
    add("file", type=Path, help="a CSV file")
    add("--gamma", type=float, help=f"the discount (default: {DEFAULT_GAMMA}, or 1 with --horizon)")
    add("--state", type=_names, metavar="A,B", help="the state's columns. The next state is in next_A and next_B")
    add(
        "--start",
        metavar="STATE",
        help="such as 3,winter (default: any state with rows, or where a log's episodes start)",
    )
    add("--no-check-spelling", action="store_true", help="allow labels that seem to be misspellings of each other")
    add("-o", "--output", type=Path, metavar="CSV", help="write the policy there")
    add("--overwrite", action="store_true", help="let -o and --plot replace a file that exists")

    add = parser.add_argument_group("for a table or scenarios").add_argument
    add("--horizon", type=int, help="the number of steps, if there is a last one")
    add("-P", "--progress", action="store_true", default=None, help="show a progress bar")

    add = parser.add_argument_group("for a table").add_argument
    add("--set", help=f"{', '.join(SETS)}, or your.module.function (default: {GlobalSet.name}, or interval for bounds)")
    add(
        "--contamination",
        type=_sizes,
        metavar="R",
        help="for the first three sets (default: 0.01), or several to compare",
    )
    add("--radius", type=_sizes, help="for the others, or several to compare, such as 0,0.05,0.2")
    add("--plot", type=Path, metavar="FILE", help="draw the values against several sizes, as .png, .svg or .pdf")
    add("--distance", type=Path, metavar="CSV", help="for wasserstein: a grid, with the states above and on its left")
    add("--average", action="store_true", default=None, help="maximise the reward a step, in the long run")

    add = parser.add_argument_group("for scenarios").add_argument
    add(
        "--criterion",
        choices=CRITERIA,
        help="the best worst case, the least regret or the best mean (default: worst, or mean with weights)",
    )
    add("--weights", type=_weights, metavar="A=1,B=3", help="of the scenarios, for the mean (default: equal)")
    add("--max-nodes", type=int, help="the limit on the search (default: as many as take some seconds)")

    add = parser.add_argument_group("for a log").add_argument
    add("--confidence", type=float, help="of the bounds (default: 0.95)")
    add(
        "--caution",
        help="how far to distrust actions with few rows, or auto. With a number, its plan is given even if it is not "
        "shown to be better (default: 1)",
    )
    add("--worst-reward", type=float, help="the lowest that can occur (default: the lowest in the log)")
    add("--worst-cost", type=float, help="the same for a log of costs: the highest that can occur")
    add(
        "--drop-reset-rows",
        action=argparse.BooleanOptionalAction,
        help="those that gymnasium.vector adds after an ending",
    )
    return parser.parse_args(flags)


def _given(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in names if getattr(arguments, name) is not None}


def _check_outputs(arguments: argparse.Namespace) -> None:
    used = [path.resolve() for path in _given(arguments, "file", "distance").values()]
    for flag, path in _given(arguments, "output", "plot").items():
        if path.resolve() in used:
            raise ValueError(f"--{flag} would overwrite {path}, which is in use. Name another file.")
        if path.is_file() and path.stat().st_size and not arguments.overwrite:
            raise FileExistsError(f"{path} exists. Name another file, or pass --overwrite.")
        check_writable(path)
        used.append(path.resolve())


def _check_flags(arguments: argparse.Namespace, own: tuple[str, ...], kind: str) -> None:
    others = [name for name in (*_FOR_TABLES, *_FOR_SCENARIOS, *_FOR_LOGS) if name not in own]
    misplaced = _given(arguments, *others)
    if misplaced:
        named = " or ".join(f"--{name.replace('_', '-')}" for name in misplaced)
        raise ValueError(f"{arguments.file} {kind}, and takes no {named}.")


def _gamma(arguments: argparse.Namespace) -> float:
    if arguments.gamma is not None:
        return arguments.gamma
    if arguments.horizon is not None:
        return 1.0
    return DEFAULT_GAMMA


def _plan_scenarios(sheet: Sheet, arguments: argparse.Namespace, terms: Terms) -> Report:
    scenarios = read_scenarios(sheet, arguments.start)
    options = _given(arguments, "criterion", "weights", "max_nodes", "horizon")
    best = solve_scenarios(scenarios, _gamma(arguments), **options, progress_bar=bool(arguments.progress))
    size = f"Scenarios: {len(scenarios):,}. States: {len(best.actions):,}."
    lines = [size, "", describe_scenarios(best, terms)]
    if not best.is_optimal:
        lines += ["", "A higher --max-nodes searches for longer."]
    if arguments.output and best.actions_by_step is None:
        lines += ["", f"In the policy's file, {terms.value} is the discounted total, as a mean over the scenarios."]
    return Report(lines, policy_columns(best))


def _plan_log(sheet: Sheet, arguments: argparse.Namespace, terms: Terms) -> Report:
    if sheet.has_costs:
        wrong_flag = arguments.worst_reward
    else:
        wrong_flag = arguments.worst_cost
    if wrong_flag is not None:
        raise ValueError(f"{arguments.file} has a column {terms.reward}, so the flag is --worst-{terms.reward}.")
    options = _given(arguments, "confidence", "caution", "worst_reward", "drop_reset_rows", "start")
    if arguments.worst_cost is not None:
        options["worst_reward"] = -arguments.worst_cost
    plan = plan_from_log(sheet, _gamma(arguments), **options)
    lines = [describe_plan(plan, terms), ""]
    if sheet.others and "episode" not in sheet.columns:
        lines += ["If a column tells machines, patients or runs apart, name it episode: the bound depends on it.", ""]
    size = f"Rows: {len(sheet.columns):,}. States acted from: {len(plan.policy):,}."
    if has_probabilities(sheet):
        lines.append(f"Its probabilities are not those of a table, so this is a log, and they are not read. {size}")
    else:
        lines.append(f"With no probability column, this is a log. {size}")
    return Report(lines, plan_columns(plan))


def _in_costs(columns: PolicyColumns) -> PolicyColumns:
    cost_names = {"value": "cost", "estimate": "estimated_cost", "lower_bound": "upper_bound"}
    converted = {}
    for name, column in columns.items():
        if name in cost_names:
            converted[cost_names[name]] = [0.0 - value for value in column]  # Negating would write -0.0.
        else:
            converted[name] = column
    return converted


def main(flags: list[str]) -> None:
    arguments = _parse(flags)
    _check_outputs(arguments)
    sheet = read_sheet(arguments.file, arguments.state, not arguments.no_check_spelling)
    if arguments.start is not None and len(arguments.state or ()) > 1:
        arguments.start = tuple(_names(arguments.start))
    if not is_table(sheet):
        if has_probabilities(sheet):
            _check_flags(arguments, _FOR_LOGS, "has a row for each step, so it is a log")
        else:
            _check_flags(arguments, _FOR_LOGS, "has no probability column, so it is a log")
        plan = _plan_log
        unread = sheet.others
    elif has_scenarios(sheet):
        _check_flags(arguments, _FOR_SCENARIOS, "holds several scenarios")
        plan = _plan_scenarios
        unread = with_scenario_columns(sheet).others
    else:
        _check_flags(arguments, _FOR_TABLES, "has probabilities and no scenarios, so it is a table")
        plan = plan_table
        unread = sheet.others
    terms = COSTS if sheet.has_costs else REWARDS
    lines, columns = plan(sheet, arguments, terms)
    has_start = arguments.start is not None or "start_probability" in sheet.columns
    if not has_start and plan is not _plan_log and not arguments.average:
        lines += ["", "The start is uniform over the states that have rows. --start names one."]
    if unread:
        lines += ["", f"Columns that were not read: {', '.join(unread)}"]
    print("\n".join(lines), flush=True)
    if arguments.output:
        if sheet.has_costs:
            columns = _in_costs(columns)
        write_policy(arguments.output, columns, sheet.state_columns)
        print(f"\nThe policy is written to {arguments.output}.")
