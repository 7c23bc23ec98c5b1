"""From the evidence to a choice. The evidence is a DataFrame with a row for each candidate and seed."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from sb3_robust.kernels.sets import name_of
from sb3_robust.robustness.intervals import Estimate, half_width, welch_half_width
from sb3_robust.robustness.outcomes import SUCCESS_RATE
from sb3_robust.robustness.selection.criteria import criterion_in_words
from sb3_robust.robustness.selection.study import ADVERSARY_SHARE, Study
from sb3_robust.robustness.selection.variants import (
    ADVERSARY,
    NO_SET,
    NOMINAL,
    ORDINARY,
    RANDOMIZED,
    RANDOMIZED_ALONE,
    UNDER_SHIFT,
    WORST_POINT,
    Variant,
)
from sb3_robust.robustness.summaries import TOO_WIDE, with_interval, wrapped

BASELINE = "baseline"
"""The label of the user's own policy."""
# Shares of the returns' size. Exact scores can have no noise at all, so a smaller gain than the first counts as none.
# A plainer way may give up the second. And while the noise could hide the third, the question is still open.
_LEAST_GAIN = 0.01
_MOST_GIVEN_UP = 0.05
_WORTHWHILE_GAIN = 0.1
# Thinner than the usual 2.5%: if training fails now and then, five seeds with no failure understate the noise.
_TAIL = 0.015
_PAIRED_SHARE = 0.1
_TRAINED = {
    NOMINAL: "in the nominal environment",
    RANDOMIZED: "under DomainRandomization",
    ADVERSARY: f"under DomainRandomization with adversary={ADVERSARY_SHARE}",
    WORST_POINT: "at the worst point, which choice.randomization holds",
}

Variants = Mapping[str, Variant]
"""By their labels."""


def _rows(evidence: pd.DataFrame, label: str) -> pd.DataFrame:
    return evidence[evidence["candidate"] == label]


def _size_of_scores(rows: pd.DataFrame, criterion: str) -> float:
    if criterion == SUCCESS_RATE:
        return 1.0
    return float(rows[["worst", "mean"]].mean().abs().max())


def gain(evidence: pd.DataFrame, criterion: str, label: str, over: str) -> Estimate:
    """With its 95% interval, widened so that one study in twenty at most shows any gain that is not there."""
    own = _rows(evidence, label).set_index("seed")[criterion]
    other = _rows(evidence, over).set_index("seed")[criterion]
    difference = float(own.mean(skipna=False) - other.mean(skipna=False))
    if min(len(own), len(other)) < 2:
        return Estimate(difference, -np.inf, np.inf)
    # Any finalist might be chosen, and is then set against each other one and the baseline. They share one tail.
    n_claims = len(set(evidence["candidate"]) - {BASELINE}) ** 2
    tail = _TAIL / max(n_claims, 1)
    noise = welch_half_width(own.to_numpy(), other.to_numpy(), tail)
    if own.index.equals(other.index):
        # The runs of one seed meet the same episodes. Where their luck is most of the noise, the pairs show more.
        noise = min(noise, half_width(own - other, 1 - 2 * _PAIRED_SHARE * tail))
    noise = max(noise, _LEAST_GAIN * _size_of_scores(_rows(evidence, over), criterion))
    return Estimate(difference, difference - noise, difference + noise)


def cost(study: Study, evidence: pd.DataFrame, label: str) -> float:
    """What it gives up beside plain training when nothing is shifted."""
    return _rows(evidence, study.label(ORDINARY))["unshifted"].mean() - _rows(evidence, label)["unshifted"].mean()


def eligible(study: Study, evidence: pd.DataFrame, variants: Variants) -> pd.Series:
    """The mean score of each candidate that may be chosen. One that diverged, or failed on most seeds, may not."""
    scores = {}
    for label, rows in evidence[evidence["candidate"] != BASELINE].groupby("candidate", sort=False):
        is_sound = not rows["n_diverged"].any() and 2 * len(rows) >= evidence["seed"].nunique()
        is_affordable = study.max_cost is None or cost(study, evidence, label) <= study.max_cost
        if study.was_asked_for(variants[label]) and is_sound and is_affordable:
            scores[label] = rows[study.criterion].mean()
    return pd.Series(scores, dtype=float).dropna()


def finalists(study: Study, evidence: pd.DataFrame, variants: Variants) -> list[Variant]:
    """The baselines, the plainest first, and then the best of the candidates."""
    scores = eligible(study, evidence, variants).drop(study.label(ORDINARY), errors="ignore")
    leader = [] if scores.empty else [variants[scores.idxmax()]]
    return list(dict.fromkeys(study.baselines(list(variants.values())) + leader))


def verdict(study: Study, evidence: pd.DataFrame, variants: Variants, first: pd.DataFrame | None = None) -> str | None:
    """
    The highest mean, or an earlier and so plainer finalist that is within its noise and nearly as high.

    :param first: The evidence of the first seeds. A finalist that diverged on those is not chosen either.
    """
    scores = eligible(study, evidence, variants)
    if first is not None:
        scores = scores.drop(first.loc[first["n_diverged"] > 0, "candidate"], errors="ignore")
    for label, score in scores.items():
        shortfall = gain(evidence, study.criterion, scores.idxmax(), label)
        if shortfall.low <= 0 and scores.max() - score <= _MOST_GIVEN_UP * abs(scores.max()):
            return label
    return None


def _recommendation(study: Study, variant: Variant) -> str:
    if variant.training == UNDER_SHIFT:
        return f"Use {study.label(variant)}."
    settings = ", ".join(f"{key}={name_of(value)}" for key, value in variant.settings.items())
    if not variant.size:
        if study.ordinary == NO_SET:
            settings = "contamination=0"
        else:
            settings = study.ordinary
    if not study.shifts.ranges:
        return f"Use {settings}."
    if study.passes_ranges and variant.training in (RANDOMIZED, ADVERSARY):
        share = study.range_keywords(variant)["parameter_adversary"]
        return f"Use {settings}, with these ranges and parameter_adversary={share:g}."
    return f"Use {settings}, trained {_TRAINED[variant.training]}."


def _returns_in_words(rows: pd.DataFrame) -> str:
    worst, mean = rows[["worst", "mean"]].mean(skipna=False)
    return f"a worst return of {worst:.4g} and a mean of {mean:.4g}"


def _finding(study: Study, evidence: pd.DataFrame, chosen: str, other: str, is_plainer: bool) -> str:
    """How the choice stands beside another finalist, or the user's own policy."""
    found = gain(evidence, study.criterion, chosen, other)
    other_rows = _rows(evidence, other)
    if np.isnan(found.mean) or other_rows["n_diverged"].any():
        return "some of its episodes diverged."
    if np.isinf(found.low):
        return "one seed cannot tell a gain from noise."
    figures = with_interval(*found)
    if found.low > 0:
        return f"the choice's gain of {figures} is shown."
    if found.high < 0:
        why = "It was left out of the choice"
        if other == BASELINE:
            why = "Keep it"
        return f"the choice is worse than that, with a gain of {figures}. {why}."
    hidden_gain = found.high if is_plainer else -found.low
    if hidden_gain > _WORTHWHILE_GAIN * _size_of_scores(other_rows, study.criterion):
        return f"the choice's gain is {figures}, so these seeds are too few to tell."
    return f"the choice's gain is {figures}, so {'switching' if is_plainer else 'more robustness'} buys nothing here."


def advice(study: Study, evidence: pd.DataFrame, variants: Variants, chosen: str) -> str:
    """The choice, and whether its gain over each of the others is shown."""
    where = "ranges" if study.shifts.ranges else "levels"
    criterion = criterion_in_words(study.criterion)
    text = _recommendation(study, variants[chosen])
    baseline = _rows(evidence, BASELINE)[study.criterion].mean(skipna=False)
    if baseline >= _rows(evidence, chosen)[study.criterion].mean():
        text = f"Keep your baseline: no way of training beat its {criterion}. Among those, u{text[1:]}"
    text += f" Over the {where} it has {_returns_in_words(_rows(evidence, chosen))}."
    price = cost(study, evidence, chosen)
    if variants[chosen] != ORDINARY and not np.isnan(price):
        text += f" With nothing shifted it {'costs' if price >= 0 else 'gains'} {abs(price):.4g}."
    names = {study.label(ORDINARY): "Plain training", study.label(RANDOMIZED_ALONE): "Randomization alone"}
    names[BASELINE] = "Your baseline"
    paragraphs = [text]
    labels = list(evidence["candidate"].unique())
    for other in labels:
        if other != chosen:
            is_plainer = other == BASELINE or labels.index(other) < labels.index(chosen)
            paragraphs.append(
                f"{names.get(other, other)} has {_returns_in_words(_rows(evidence, other))}. "
                f"In the {criterion}, {_finding(study, evidence, chosen, other, is_plainer)}"
            )
    at_worst = evidence.get(f"worst {SUCCESS_RATE}")
    if study.shifts.ranges and at_worst is not None and at_worst.groupby(evidence["candidate"]).mean().max() < 0.5:
        paragraphs.append(f"No policy succeeds at its worst point. {TOO_WIDE}")
    return "\n".join(wrapped(paragraph) for paragraph in paragraphs)
