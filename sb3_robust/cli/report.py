"""``sb3-robust report``: the robustness of a finished zoo run, or a comparison of several."""

import argparse
import math
import re
import textwrap
from pathlib import Path

import gymnasium as gym
from matplotlib.figure import Figure
from stable_baselines3.common.type_aliases import PolicyPredictor
from tqdm.auto import tqdm

from sb3_robust.base.robust_model import RobustModel
from sb3_robust.cli.shift_flags import add_shift_flags, scoring_of, shifts_of, take_ranges_of
from sb3_robust.common.files import check_writable, csv_of_frame, png_of, write_keeping_earlier
from sb3_robust.kernels.sets import SETS, GlobalSet, make_set, overridden
from sb3_robust.planning import FiniteMDP, evaluate, solve
from sb3_robust.planning.mdp.model_actions import is_recurrent
from sb3_robust.robustness import plot_maps
from sb3_robust.robustness.comparison import compare_under
from sb3_robust.robustness.curves import curve_of
from sb3_robust.robustness.exact import mdp_of, policy_to_score
from sb3_robust.robustness.grids import RobustnessGrid, grid_of
from sb3_robust.robustness.maps import GRID_ENVS
from sb3_robust.robustness.margins import margin_of
from sb3_robust.robustness.outcomes import check_keys_are_held, outcomes_in_cells, outcomes_of
from sb3_robust.robustness.scorer import Scorer
from sb3_robust.robustness.summaries import with_interval, wrapped
from sb3_robust.robustness.worst_case import find_worst, most_episodes
from sb3_robust.zoo.runs import Run, by_method, load_run

# For a model that has none of its own, as ARS has no discount.
_DEFAULT_GAMMA = 0.99
_DEFAULT_SET = {"uncertainty_set": GlobalSet.name, "contamination": 0.1}

Files = dict[str, bytes]


def _parse(flags: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="sb3-robust report", description="Measure a zoo run, or compare several.")
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a folder, such as logs/robust_q/Taxi-v4_1")
    parser.add_argument(
        "-o", "--output", type=Path, help="where to write (default: RUN/report, or results/comparison for several)"
    )
    parser.add_argument("--load-best", action="store_true", help="use best_model.zip")
    add_shift_flags(parser)
    parser.add_argument("--n-jobs", type=int, default=1, help="processes for the points of --range (default: 1)")
    parser.add_argument("--seed", type=int, default=0, help="of the episodes")
    parser.add_argument("--set", help=f"of the certificate: {', '.join(SETS)} (default: the model's, or global)")
    parser.add_argument("--contamination", type=float, help="R of the certificate (default: the model's, or 0.1)")
    parser.add_argument("--radius", type=float, help="of the certificate, for a ball (default: the model's)")
    parser.add_argument("-P", "--progress", action="store_true", help="show a progress bar")
    return parser.parse_args(flags)


def _certificate(model: PolicyPredictor, mdp: FiniteMDP, gamma: float, arguments: argparse.Namespace) -> list[str]:
    flags = {"uncertainty_set": arguments.set, "contamination": arguments.contamination, "radius": arguments.radius}
    if isinstance(model, RobustModel):
        own = model.set_settings
    else:
        own = _DEFAULT_SET
    settings = overridden(own, {name: value for name, value in flags.items() if value is not None})
    uncertainty = make_set(**settings)
    policy = policy_to_score(model)
    lines = [
        f"Discounted start values, exact (gamma {gamma:g}, set {uncertainty.name}, {uncertainty.size_in_words})",
        f"  certified worst case of this policy: {evaluate(mdp, policy, gamma, **settings).start_value:.6g}",
        f"  best worst case of any policy:       {solve(mdp, gamma, **settings).start_value:.6g}",
        f"  this policy with no adversary:       {evaluate(mdp, policy, gamma, 0.0).start_value:.6g}",
    ]
    if uncertainty.jumps:
        lines.append(
            "  The certificate holds mean rewards fixed: a shift that also takes rewards away can score lower."
        )
    return lines


def _tables(model: PolicyPredictor, env: gym.Env, arguments: argparse.Namespace, files: Files) -> list[str]:
    mdp = mdp_of(env, model)
    gamma = getattr(model, "gamma", _DEFAULT_GAMMA)
    if is_recurrent(model):
        return ["No certificate: the policy is recurrent, so no table describes it."]
    if mdp is None or gamma == 1:
        return ["No certificate: that needs an environment with a transition table, and gamma below 1."]
    if isinstance(env.unwrapped, GRID_ENVS):
        agents = {"ordinary optimum (exact)": solve(mdp, gamma, 0.0), "this model": model}
        files["maps.png"] = png_of(plot_maps(agents, env))
    return _certificate(model, mdp, gamma, arguments)


def _curves(scorer: Scorer, files: Files) -> list[str]:
    shifts = scorer.shifts
    check_keys_are_held([scorer])
    lines = []
    figure = Figure(figsize=(5.5 * len(shifts.perturbations), 4), layout="constrained")
    for place, name in enumerate(shifts.perturbations):
        curve = curve_of(scorer, name, [level for [(own_name, level)] in shifts.points if own_name == name])
        files[re.sub(r"[/\\]", "-", name) + ".csv"] = csv_of_frame(curve.table)
        curve.plot(figure.add_subplot(1, len(shifts.perturbations), place + 1))
        lines += ["", str(curve)]
    files["curves.png"] = png_of(figure)
    if scorer.scoring.costs:
        worst = find_worst(scorer)
        outcomes = outcomes_of(scorer, worst, scorer.has_successes(), scorer.highest_costs())
        files["outcomes_at_levels.csv"] = csv_of_frame(outcomes.reset_index())
        lines += [
            "",
            outcomes_in_cells(outcomes).set_axis(["at the worst level", "over the levels"], axis=1).to_string(),
        ]
    return lines


def _effects_in_words(grid: RobustnessGrid) -> str:
    largest = [f"{name} {with_interval(*row)}" for name, row in grid.effects.head(3).iterrows()]
    return wrapped(
        f"The largest effects, as the return's gain from a range's low end to its high end: {', '.join(largest)}."
    )


def _grid(scorer: Scorer, points: int | None, files: Files) -> list[str]:
    grid = grid_of(scorer)
    files["grid.csv"] = csv_of_frame(grid.table)
    files["grid.png"] = png_of(grid.plot(Figure()))
    files["effects.csv"] = csv_of_frame(grid.effects.reset_index())
    files["worst.csv"] = csv_of_frame(grid.record_worst().select_dtypes(exclude=object))
    files["worst.png"] = png_of(grid.plot_worst(Figure()))
    parts = [str(grid), _effects_in_words(grid)]
    if len(grid.outcomes):
        files["outcomes.csv"] = csv_of_frame(grid.outcomes.reset_index())
    has_nominal_point = not any(math.isnan(each.nominal) for each in scorer.shifts.ranges)
    if scorer.has_successes() and has_nominal_point:
        parts += ["", str(margin_of(scorer.policy, scorer.shifts, scorer.scoring, points, scorer.n_jobs))]
    elif has_nominal_point:
        parts.append("With --success, the report also has the success rate and the margin.")
    heading = f"Over the ranges, with {scorer.scoring.n_episodes} episodes at each point"
    return ["", heading, textwrap.indent("\n".join(parts), "  ")]


def _one_run(run: Run, arguments: argparse.Namespace, files: Files) -> list[str]:
    all_shifts = shifts_of(arguments, run.make_env)
    with run.make_env() as env:
        lines = _tables(run.model, env, arguments, files)
    for shifts in all_shifts:
        scoring = scoring_of(arguments, shifts, seed=arguments.seed)
        if shifts.ranges:
            n_episodes = most_episodes(shifts, scoring)
        else:
            n_episodes = len(shifts.points) * scoring.n_episodes
        bar = tqdm(total=n_episodes, unit="episode", disable=not arguments.progress)
        with bar, Scorer(run.model, shifts, scoring, arguments.n_jobs, bar) as scorer:
            lines += _grid(scorer, arguments.points, files) if shifts.ranges else _curves(scorer, files)
    return lines


def _several_runs(runs: list[Run], arguments: argparse.Namespace, files: Files) -> list[str]:
    methods = by_method(runs)
    make_env = runs[0].make_env
    models = {name: [run.model for run in own] for name, own in methods.items()}
    lines = [f"{name}: {', '.join(str(run.folder) for run in own)}" for name, own in methods.items()]
    for shifts in shifts_of(arguments, make_env):
        scoring = scoring_of(arguments, shifts, seed=arguments.seed)
        comparison = compare_under(models, shifts, scoring, arguments.n_jobs, arguments.progress)
        name = "ranges" if shifts.ranges else "levels"
        files[f"{name}.csv"] = csv_of_frame(comparison.table.reset_index())
        files[f"{name}_by_point.csv"] = csv_of_frame(comparison.by_point)
        files[f"{name}.png"] = png_of(comparison.plot(Figure()))
        files[f"{name}_gains.csv"] = csv_of_frame(comparison.gains.reset_index())
        files[f"{name}_worst.png"] = png_of(comparison.plot_worst(Figure()))
        if len(comparison.outcomes):
            files[f"{name}_outcomes.csv"] = csv_of_frame(comparison.outcomes.reset_index())
        lines += ["", f"Over the {name}", str(comparison)]
    return lines


def main(flags: list[str]) -> None:
    arguments = _parse(flags)
    runs = [load_run(folder, arguments.load_best) for folder in dict.fromkeys(arguments.runs)]
    take_ranges_of(runs[0].entry, arguments)
    output = arguments.output or (runs[0].folder / "report" if len(runs) == 1 else Path("results", "comparison"))
    check_writable(output / "report.txt")

    files: Files = {}
    if len(runs) == 1:
        lines = _one_run(runs[0], arguments, files)
    else:
        lines = _several_runs(runs, arguments, files)
    files["report.txt"] = "\n".join([*lines, "", f"Its files: {', '.join(files)}", ""]).encode()
    write_keeping_earlier(output, files)
    print(*lines, "", f"Written to {output}", sep="\n")
