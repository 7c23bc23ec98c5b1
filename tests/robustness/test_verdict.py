"""The verdict of ``choose``, on synthetic studies whose truth is known."""

import numpy as np
import pandas as pd
import pytest

from helpers import cliff
from sb3_robust.robustness.scoring import Scoring
from sb3_robust.robustness.selection.study import Study
from sb3_robust.robustness.selection.variants import NO_SET, ORDINARY, TRAININGS, Variant
from sb3_robust.robustness.selection.verdict import BASELINE, advice, finalists, verdict
from sb3_robust.robustness.shifts import over_ranges

VARIANTS = {each.label(NO_SET): each for each in (Variant(training=training) for training in TRAININGS)}
PLAIN, RANDOMIZED, ADVERSARY, WORST_POINT = VARIANTS


def study_of(trainings=TRAININGS, max_cost=None):
    shifts = over_ranges(cliff, {"action_slip": (0, 0.1)}, False, 2)
    return Study(shifts, Scoring(1), [ORDINARY], list(trainings), "worst", max_cost, NO_SET)


def evidence_of(scores):
    rows = [(label, seed, score) for label, own in scores.items() for seed, score in enumerate(own)]
    frame = pd.DataFrame(rows, columns=["candidate", "seed", "worst"])
    return frame.assign(mean=frame.worst, unshifted=frame.worst, n_diverged=frame.worst.isna())


def run(study, truth, spreads, rng):
    def draw(labels):
        return evidence_of({label: rng.normal(truth[label], spreads[label], 5) for label in labels})

    fresh = draw([*map(study.label, finalists(study, draw(VARIANTS), VARIANTS)), BASELINE])
    return fresh, verdict(study, fresh, VARIANTS)


def test_the_choice_is_never_far_below_the_best_finalist():
    study, rng, labels, regrets = study_of(), np.random.default_rng(0), [*VARIANTS, BASELINE], []
    for _ in range(300):
        truth, spreads = (dict(zip(labels, rng.uniform(*ends, 5), strict=True)) for ends in ((50, 500), (0, 100)))
        fresh, chosen = run(study, truth, spreads, rng)
        means = fresh.groupby("candidate").worst.mean().drop(BASELINE)
        assert means[chosen] >= 0.95 * means.max()
        regrets.append(max(truth[label] for label in means.index) - truth[chosen])
    assert np.mean(regrets) < 5 and max(regrets) < 150


def test_a_gain_that_is_not_there_is_called_shown_in_at_most_one_study_in_twenty():
    study, rng, labels, n_claims = study_of(), np.random.default_rng(1), [*VARIANTS, BASELINE], 0
    for _ in range(300):
        spreads = dict(zip(labels, rng.uniform(5, 50, 5), strict=True))
        fresh, chosen = run(study, dict.fromkeys(labels, 200), spreads, rng)
        n_claims += "is shown" in " ".join(advice(study, fresh, VARIANTS, chosen).split())
    assert n_claims <= 15


@pytest.mark.parametrize(
    ("leader", "options", "chosen", "words"),
    [
        ([150, 151, 152], {}, ADVERSARY, "is shown"),
        ([10, 400, 10], {}, ADVERSARY, "too few to tell"),
        ([103, 101, 102], {}, RANDOMIZED, "buys nothing"),
        ([900, 900, np.nan], {}, RANDOMIZED, "diverged"),
        ([900], {}, RANDOMIZED, "one seed"),
        ([30, 31, 32], {"trainings": ["adversary"]}, ADVERSARY, "left out"),
    ],
)
def test_the_highest_mean_that_was_asked_for_wins_unless_a_plainer_way_is_as_good(leader, options, chosen, words):
    study, evidence = (
        study_of(**options),
        evidence_of({PLAIN: [39, 40, 41], RANDOMIZED: [99, 100, 101], ADVERSARY: leader}),
    )
    assert verdict(study, evidence, VARIANTS) == chosen
    assert words in " ".join(advice(study, evidence, VARIANTS, chosen).split())


def test_nothing_is_chosen_if_all_that_was_asked_for_costs_too_much():
    evidence = evidence_of({PLAIN: [39, 40], RANDOMIZED: [20, 21]})
    assert verdict(study_of(["randomized"], max_cost=5), evidence, VARIANTS) is None


def test_a_finalist_that_diverged_on_the_first_seeds_is_not_chosen():
    first, fresh = (evidence_of({PLAIN: [39, 40], RANDOMIZED: [99, last]}) for last in (np.nan, 100))
    assert verdict(study_of(), fresh, VARIANTS, first) == PLAIN
