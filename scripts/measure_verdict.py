"""Measure the verdict of ``choose`` on synthetic studies. docs/results/ranges.md holds the results."""

import argparse
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import pandas as pd

from sb3_robust.robustness.scoring import Scoring
from sb3_robust.robustness.selection.study import Study
from sb3_robust.robustness.selection.variants import NO_SET, ORDINARY, TRAININGS, Variant
from sb3_robust.robustness.selection.verdict import BASELINE, finalists, gain, verdict
from sb3_robust.robustness.shifts import over_ranges
from sb3_robust.robustness.sources import env_maker

N_SEEDS = 5
SIZES = [ORDINARY, Variant("action", 0.1), Variant("action", 0.3)]
VARIANTS = {
    variant.label(NO_SET): variant for variant in (each._replace(training=way) for way in TRAININGS for each in SIZES)
}
LABELS = [*VARIANTS, BASELINE]

Noise = Callable[[np.random.Generator], np.ndarray]
"""Gives a deviation for each seed, with mean 0 and variance 1."""


def failing_seeds(generator: np.random.Generator) -> np.ndarray:
    """One seed in five fails, and the others hardly differ."""
    fails = generator.random(N_SEEDS) < 0.2
    return 0.96 * (0.2 - fails) / 0.4 + 0.28 * generator.normal(size=N_SEEDS)


NOISES: dict[str, Noise] = {"normal": lambda generator: generator.normal(size=N_SEEDS), "failing seeds": failing_seeds}


def run_study(study: Study, truth: pd.Series, spreads: pd.Series, noise: Callable[[], np.ndarray]) -> pd.DataFrame:
    """The evidence of the fresh seeds."""

    def train(labels: Iterable[str]) -> pd.DataFrame:
        scores = {label: truth[label] + spreads[label] * noise() for label in labels}
        rows = [(label, seed, score) for label in scores for seed, score in enumerate(scores[label])]
        evidence = pd.DataFrame(rows, columns=["candidate", "seed", "worst"])
        return evidence.assign(mean=evidence["worst"], unshifted=evidence["worst"], n_diverged=0)

    return train([*map(study.label, finalists(study, train(VARIANTS), VARIANTS)), BASELINE])


def measure(noise: Noise, n_studies: int, seed: int) -> dict[str, float]:
    shifts = over_ranges(env_maker("FrozenLake-v1"), {"action_slip": (0, 0.1)}, False, 2)
    study = Study(shifts, Scoring(1), SIZES, list(TRAININGS), "worst", None, NO_SET)
    generator = np.random.default_rng(seed)
    seen = []
    lost = []
    n_claims = 0

    def uniform(low: float, high: float) -> pd.Series:
        return pd.Series(generator.uniform(low, high, len(LABELS)), LABELS)

    for _ in range(n_studies):
        truth = uniform(50, 500)
        fresh = run_study(study, truth, uniform(0, 100), partial(noise, generator))
        means = fresh.groupby("candidate")["worst"].mean().drop(BASELINE)
        chosen = verdict(study, fresh, VARIANTS)
        seen.append(1 - means[chosen] / means.max())
        lost.append(1 - truth[chosen] / truth[means.index].max())

        fresh = run_study(study, uniform(200, 200), uniform(5, 50), partial(noise, generator))
        chosen = str(verdict(study, fresh, VARIANTS))
        n_claims += any(gain(fresh, "worst", chosen, other).low > 0 for other in set(fresh["candidate"]) - {chosen})
    return {
        "most below the best finalist's score, %": 100 * max(seen),
        "mean below the truly best finalist, %": 100 * float(np.mean(lost)),
        "most below the truly best finalist, %": 100 * max(lost),
        "studies with a false gain, %": 100 * n_claims / n_studies,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n-studies", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=3)
    arguments = parser.parse_args()
    results = {name: measure(noise, arguments.n_studies, arguments.seed) for name, noise in NOISES.items()}
    print(pd.DataFrame(results).round(1).to_string())


if __name__ == "__main__":
    main()
