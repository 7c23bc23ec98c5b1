"""``sb3-robust sweep``: train over seeds, sets, values of R and ways of training, and compare."""

import argparse
import inspect
import io
import sys
from contextlib import redirect_stdout
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import gymnasium as gym
import pandas as pd
from matplotlib.figure import Figure
from rl_zoo3 import ALGOS
from rl_zoo3.utils import StoreDict

from sb3_robust.base.robust_model import DEFAULT_CONTAMINATION
from sb3_robust.cli.shift_flags import add_shift_flags, as_ranges, scoring_of, shifts_of, take_ranges_of
from sb3_robust.common import validation
from sb3_robust.common.files import csv_of_frame, png_of, write_keeping_earlier
from sb3_robust.common.processes import checked_n_jobs
from sb3_robust.kernels.sets import SETS, class_of, make_set, overridden
from sb3_robust.robustness.outcomes import SUCCESS_RATE
from sb3_robust.robustness.selection.criteria import CRITERIA
from sb3_robust.robustness.selection.evidence import draw_evidence, summary, table_in_words
from sb3_robust.robustness.selection.fingerprint import modules_named_in
from sb3_robust.robustness.selection.runner import Runner
from sb3_robust.robustness.selection.study import Study, checked_criterion, checked_trainings
from sb3_robust.robustness.selection.variants import NO_SET, NOMINAL, ORDINARY, TRAININGS, Variant
from sb3_robust.robustness.selection.verdict import advice, finalists, verdict
from sb3_robust.zoo import register
from sb3_robust.zoo.environments import unshifted_env_maker, unshifted_wrappers
from sb3_robust.zoo.manager import ALGORITHMS, RobustExperimentManager


def _parse(flags: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="sb3-robust sweep", description="Train over seeds, sets and values of R.")
    add = parser.add_argument
    add("--algo", choices=ALGOS, default="robust_q", help="the zoo's own algorithms have no set or R to sweep")
    add("--env", required=True, help="environment id")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4], help="default: 0 1 2 3 4")
    add("--sets", nargs="+", help=f"{', '.join(SETS)}, or your.module.function (default: the config's)")
    add("--contaminations", type=float, nargs="+", metavar="R", help="default: 0 and the config's")
    add("--radii", type=float, nargs="+", metavar="RADIUS", help="for balls (default: the config's)")
    add("--trainings", nargs="+", choices=TRAININGS, help="with --range, the ways of training (default: as in choose)")
    add("--criterion", choices=CRITERIA, help="what to choose by (default: worst with --range, and else mean)")
    add("--no-baseline", action="store_true", help="leave out R = 0 trained under the first --shift")
    add("--max-cost", type=float, help="the most return that the advice may give up when nothing is shifted")
    add_shift_flags(parser)
    add("-o", "--output", type=Path, help="default: results/ALGO/ENV")
    add("--n-jobs", type=int, default=-1, help="processes on this machine (default: one for each core)")
    add("--scheduler", metavar="ADDRESS", help="run on this Dask cluster, such as tcp://127.0.0.1:8786")
    add("-n", "--n-timesteps", type=int, default=-1, help="as for train, like the flags below")
    add("-conf", "--conf-file")
    add("-params", "--hyperparams", nargs="+", action=StoreDict)
    add("--env-kwargs", nargs="+", action=StoreDict)
    add("--gym-packages", nargs="+", default=[])
    return parser.parse_args(flags)


def _read_entry(arguments: argparse.Namespace) -> dict[str, Any]:
    for package in arguments.gym_packages:
        import_module(package)
    env_id = gym.spec(arguments.env).id
    options = {name: getattr(arguments, name) for name in ("n_timesteps", "hyperparams", "env_kwargs")}
    if arguments.range and arguments.algo == "robust_ppo":  # It then needs no config.
        options["hyperparams"] = {**(arguments.hyperparams or {}), "ranges": as_ranges(arguments.range)}
    manager = RobustExperimentManager(arguments, arguments.algo, env_id, "", config=arguments.conf_file, **options)
    with redirect_stdout(io.StringIO()):
        entry, _ = manager.read_hyperparameters()
    if manager.env_kwargs:
        entry["env_kwargs"] = manager.env_kwargs
    if arguments.n_timesteps > 0:
        entry["n_timesteps"] = arguments.n_timesteps
    return entry


def _sizes(arguments: argparse.Namespace, entry: dict[str, Any]) -> list[Variant]:
    if arguments.algo not in ALGORITHMS:
        if arguments.sets or arguments.contaminations or arguments.radii:
            raise ValueError(
                f"{arguments.algo} has no uncertainty set. Leave out --sets, --contaminations and --radii."
            )
        return [ORDINARY]
    defaults = inspect.signature(ALGORITHMS[arguments.algo]).parameters
    own = {name: entry.get(name, defaults[name].default) for name in ("uncertainty_set", "contamination", "radius")}
    if own["contamination"] is None and arguments.algo == "robust_ppo":
        own["contamination"] = 0.0 if arguments.range else DEFAULT_CONTAMINATION
    given = {"contamination": arguments.contaminations, "radius": arguments.radii}
    sets = arguments.sets or [own["uncertainty_set"]]
    if arguments.radii and not any(class_of(name).size_name == "radius" for name in sets):
        raise ValueError("--radii are for balls. Name one with --sets.")
    if any(arguments.contaminations or ()) and all(class_of(name).size_name == "radius" for name in sets):
        raise ValueError("A ball takes --radii, not --contaminations. For those, name another set with --sets.")
    if 0 in (arguments.contaminations or [0]):
        variants = [ORDINARY]
    else:
        variants = []
    for name in sets:
        size_name = class_of(name).size_name
        for size in sorted(given[size_name] or [own[size_name]]):
            checked = make_set(name, **{size_name: size}).size
            if not isinstance(checked, float):
                raise ValueError(f"A sweep needs one radius for each run of {name}. Give some with --radii.")
            variants.append(Variant(name, checked) if checked else ORDINARY)
    return list(dict.fromkeys(variants))


def _study(arguments: argparse.Namespace, entry: dict[str, Any]) -> Study:
    if arguments.range and arguments.shift:
        raise ValueError("Give --range or --shift, not both. A range can be a perturbation's: action_slip=0:0.2.")
    [shifts] = shifts_of(arguments, unshifted_env_maker(arguments.env, entry))
    has_sets = arguments.algo in ALGORITHMS
    passes_ranges = arguments.algo == "robust_ppo" and bool(shifts.ranges)
    trainings = checked_trainings(arguments.trainings, shifts, passes_ranges)
    criterion = checked_criterion(arguments.criterion, shifts)
    needs_episodes = arguments.success is not None or bool(arguments.costs) or criterion == SUCCESS_RATE
    if not shifts.ranges and (arguments.no_baseline or not has_sets):
        trainings = [NOMINAL]
    return Study(
        shifts,
        scoring_of(arguments, shifts, plays_tables=needs_episodes),
        _sizes(arguments, entry),
        trainings,
        criterion,
        arguments.max_cost,
        NO_SET if has_sets else arguments.algo,
        passes_ranges,
    )


def _build(
    algo: str, env_id: str, entry: dict[str, Any], packages: list[str], study: Study, variant: Variant, seed: int
) -> tuple[Any, dict[str, Any]]:
    """It may be called in a process that has imported nothing yet."""
    register()
    for package in packages:
        import_module(package)
    manager = RobustExperimentManager(argparse.Namespace(), algo, env_id, "", seed=seed, verbose=0)
    entry = overridden(entry, study.settings(variant) | study.range_keywords(variant))
    model, callbacks = manager.untrained_model(entry, partial(study.training_env, variant))
    return model, {"total_timesteps": int(entry["n_timesteps"]), "callback": callbacks}


def _summarise(runner: Runner, evidence: pd.DataFrame, title: str, output: Path) -> None:
    figure = draw_evidence(Figure(), runner.study, evidence)
    figure.suptitle(title, parse_math=False)
    table = csv_of_frame(summary(runner.study, evidence, runner.variants))
    write_keeping_earlier(output, {"sweep.csv": table, "sweep.png": png_of(figure)})
    print(f"\n{table_in_words(runner.study, evidence)}\n")
    print(f"Mean return over seeds, with its 95% interval. Written to {output / 'sweep.csv'} and sweep.png.")


def _advise(runner: Runner, evidence: pd.DataFrame, seeds: list[int]) -> None:
    study = runner.study
    candidates = [each for each in runner.variants.values() if each != ORDINARY and study.was_asked_for(each)]
    if not candidates or ORDINARY not in runner.variants.values():
        return
    best = finalists(study, evidence, runner.variants)
    if len(candidates) > 1 and len(seeds) > 1:
        deciding = runner.run(best, range(max(seeds) + 1, max(seeds) + 1 + len(seeds)))
        if not deciding.empty:
            print(f"\nThe best candidate and the baselines again, on fresh seeds:\n{table_in_words(study, deciding)}")
    else:  # Nothing has been picked, or one seed shows nothing anyway.
        deciding = pd.concat([evidence[evidence["candidate"] == study.label(each)] for each in best])
    chosen = verdict(study, deciding, runner.variants, evidence)
    print(f"\n{advice(study, deciding, runner.variants, chosen) if chosen else 'No candidate can be chosen.'}")


def main(flags: list[str]) -> None:
    arguments = _parse(flags)
    entry = _read_entry(arguments)
    take_ranges_of(entry, arguments)
    if arguments.range:  # The sweep alone decides what each run trains under.
        entry.pop("ranges", None)
        entry.pop("parameter_adversary", None)
        if entry.get("env_wrapper"):
            entry["env_wrapper"] = unshifted_wrappers(entry)
    study = _study(arguments, entry)
    seeds = [validation.whole_number("A seed", seed, 0) for seed in dict.fromkeys(arguments.seeds)]
    settings = (arguments.algo, arguments.env, entry, arguments.gym_packages)
    _build(*settings, study, study.sizes[0], 0)[0].get_env().close()  # It imports the modules that the entry names.
    code = [*modules_named_in(entry), *map(import_module, arguments.gym_packages)]
    build = partial(_build, *settings, study)
    runner = Runner(build, (settings, code), study, checked_n_jobs(arguments.n_jobs), arguments.scheduler)
    output = arguments.output or Path("results", arguments.algo, arguments.env.replace("/", "-"))

    print(f"The sweep makes at most {len(seeds) * study.most_variants()} runs, in up to three rounds.", flush=True)
    with runner.working_in(output / "runs", len(seeds), True):
        evidence = runner.run_all(seeds)
        if not evidence.empty:
            _summarise(runner, evidence, f"{arguments.algo} on {arguments.env}", output)
            _advise(runner, evidence, seeds)
    print(f"\n{runner.n_reused} of the {runner.n_runs} runs had been trained before.")
    if runner.failures:
        sys.exit(
            f"sb3-robust: {len(runner.failures)} of {runner.n_runs} runs failed. The same command tries them again."
        )
