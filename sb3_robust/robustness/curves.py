"""Return against the level of a perturbation."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from tqdm.auto import tqdm

from sb3_robust.common import validation
from sb3_robust.common.files import csv_of_frame, write_bytes
from sb3_robust.robustness.idle import idle_names
from sb3_robust.robustness.plots import plot_curves
from sb3_robust.robustness.policies import Policy
from sb3_robust.robustness.scorer import Scorer
from sb3_robust.robustness.scoring import Scoring, Success
from sb3_robust.robustness.shifts import at_levels
from sb3_robust.robustness.sources import EnvSource, Perturb, checked_levels, env_maker, name_of_perturbation
from sb3_robust.robustness.summaries import by_point, limits_in_words, with_interval


def _rests_on_rare_episodes(returns: np.ndarray) -> bool:
    """
    Whether the returns are all alike, or so skewed that fewer than five episodes account for their spread.

    Student's interval is then too narrow: with one failure in 100 episodes, a 95% one covers 63% of the time.
    """
    deviations = returns - returns.mean()
    if np.abs(deviations).max() <= 1e-9 * np.abs(returns).max():
        return len(returns) > 1
    return bool(5 * np.mean((deviations / deviations.std()) ** 3) ** 2 > len(returns))


@dataclass(frozen=True)
class RobustnessCurve:
    """
    What :func:`robustness_curve` returns. ``print`` gives it in words. Each array has a row for each level.

    :ivar levels: Those of the perturbation.
    :ivar returns: The return of each episode. One that diverged has NaN.
    :ivar means: The mean return, which is exact where it can be.
    :ivar lows: The lower end of the mean's interval, which is Student's.
    :ivar highs: Its upper end.
    :ivar quantiles_5: The return that one episode in twenty falls below.
    :ivar success_rates: The share of episodes that succeeded, or NaN where nothing says what a success is.
    :ivar n_capped: How many episodes the cap cut short.
    :ivar exact_means: Where the environment has a transition table, the exact mean return. Elsewhere NaN.
    :ivar table: The same figures as a DataFrame.
    :ivar confidence: That of the intervals.
    :ivar perturbation: Its name.
    :ivar is_idle: Whether every episode went alike at every level.
    """

    levels: np.ndarray
    returns: np.ndarray
    means: np.ndarray
    lows: np.ndarray
    highs: np.ndarray
    quantiles_5: np.ndarray
    success_rates: np.ndarray
    n_capped: np.ndarray
    exact_means: np.ndarray
    table: pd.DataFrame = field(repr=False)
    confidence: float
    perturbation: str
    is_idle: bool

    def __str__(self) -> str:
        is_exact = ~np.isnan(self.exact_means)
        n_episodes = self.returns.shape[1]
        doubtful = []
        if is_exact.all():
            how = "exact"
        else:
            how = f"of {n_episodes} episodes, with its {100 * self.confidence:g}% interval"
        lines = [f"Mean return at each level of {self.perturbation}, {how}"]
        for place, row in enumerate(self.table.itertuples()):
            if np.isnan(row.success_rate):
                successes = ""
            else:
                successes = f", and {row.success_rate:.0%} succeed"
            lines.append(f"  {row.level:g}: {with_interval(row.mean, row.low, row.high)}{successes}")
            if not is_exact[place] and _rests_on_rare_episodes(self.returns[place]):
                doubtful.append(f"{row.level:g}")
        if doubtful:
            unseen = 1 - 0.05 ** (1 / n_episodes)  # It is missed one time in twenty.
            lines.append(
                f"At {', '.join(doubtful)}, the interval rests on few unusual episodes or none. A failure in "
                f"{100 * unseen:.2g}% of episodes can go unseen."
            )
        idle = [self.perturbation] if self.is_idle else []
        return "\n".join(lines + limits_in_words(self.n_capped.sum(), np.isnan(self.returns).sum(), idle))

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """
        Write :attr:`table`.

        :param path: The CSV file.
        """
        write_bytes(Path(path), csv_of_frame(self.table))

    def plot(self, ax: Axes | None = None, label: str = "") -> Axes:
        """
        Draw the curve. See :func:`plot_curves` for several.

        :param ax: By default, the axes of a new pyplot figure.
        :param label: The curve's name in the legend.
        :return: The Matplotlib axes.
        """
        return plot_curves({label: self}, ax)


def curve_of(scorer: Scorer, name: str, levels: list[float], confidence: float = 0.95) -> RobustnessCurve:
    """For one of the scorer's perturbations."""
    points = [((name, level),) for level in levels]
    episodes = scorer.score(points)
    table = by_point(episodes, confidence).assign(level=levels, n_episodes=scorer.scoring.n_episodes)
    return RobustnessCurve(
        levels=np.array(levels),
        returns=episodes["total"].to_numpy().reshape(len(levels), -1),
        means=table["mean"].to_numpy(),
        lows=table["low"].to_numpy(),
        highs=table["high"].to_numpy(),
        quantiles_5=table["quantile_5"].to_numpy(),
        success_rates=table["success_rate"].to_numpy(),
        n_capped=table["n_capped"].to_numpy(),
        exact_means=episodes.groupby("point")["exact"].first().to_numpy(),
        table=table[["level", "mean", "low", "high", "n_episodes", "n_capped", "quantile_5", "success_rate"]],
        confidence=confidence,
        perturbation=scorer.shifts.label(name),
        is_idle=name in idle_names(scorer),
    )


def robustness_curve(
    model: Policy,
    env: EnvSource,
    perturbation: Perturb,
    levels: Iterable[float],
    n_eval_episodes: int = 100,
    seed: int = 0,
    *,
    max_episode_steps: int | None = None,
    deterministic: bool = True,
    confidence: float = 0.95,
    progress_bar: bool = False,
    success: Success = None,
    already_wrapped: bool = False,
) -> RobustnessCurve:
    """
    Play the same seeded episodes at every level of a perturbation. With a transition table, the means are exact.

    :param model: Any SB3 model, or a function from one observation to an action. A model sees and acts through the
        normalisation, frame stack and rescaling that it was trained with, and is given the masks if it takes any.
        Where the environment has a transition table, it may also be a policy in any form that ``evaluate`` takes.
    :param env: An id, a function that makes a new environment, or a FiniteMDP.
    :param perturbation: Any ``(env, level) -> env``, such as :class:`ActionSlip`.
    :param levels: The levels to play at.
    :param n_eval_episodes: The number of episodes at each level.
    :param seed: Of the episodes, and of a policy that acts at random.
    :param max_episode_steps: The cap on an episode. By default the environment's time limit or, without one, 50,000.
    :param deterministic: Is passed to the model's ``predict``.
    :param confidence: Of each mean's interval.
    :param progress_bar: Whether to show one.
    :param success: The least return that counts as a success, a key of the last info, or a function of that info. By
        default the key "is_success" or "success" decides.
    :param already_wrapped: Whether ``env`` does, by other means, what the model's wrappers of observations and
        actions did in training. Without it, one that ``env`` lacks and that cannot be applied is refused by name.
    :return: The returns, with their means and intervals.
    """
    scoring = Scoring(n_eval_episodes, seed, max_episode_steps, deterministic, success, already_wrapped)
    confidence = validation.fraction("confidence", confidence)
    checked = checked_levels(levels).tolist()
    name = name_of_perturbation(perturbation)
    shifts = at_levels(env_maker(env), {name: (perturbation, checked)})
    bar = tqdm(total=len(shifts.points) * scoring.n_episodes, unit="episode", disable=not progress_bar)
    with bar, Scorer(model, shifts, scoring, bar=bar) as scorer:
        return curve_of(scorer, name, checked, confidence)
