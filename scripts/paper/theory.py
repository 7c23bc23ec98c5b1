"""The theorems, and the TDC experiment, all on FrozenLake 4x4."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from paper.seeds import QUICK_SEEDS, QUICK_SHORTENING, UNIFORM_BEHAVIOUR, draw_band, for_seeds
from sb3_robust import RobustQLearning, RobustTDC
from sb3_robust.planning import FiniteMDP, evaluate, solve
from sb3_robust.robustness import ExactErrorCallback

LAKE = "FrozenLake-v1"
Q_GAMMA = 0.96
TDC_GAMMA = 0.9
CONTAMINATION = 0.1


def _q_errors(seed: int, steps: np.ndarray, contamination: float, learning_rate: float | None) -> list[float]:
    mdp = FiniteMDP.from_env(LAKE)
    exact = solve(mdp, Q_GAMMA, contamination).q_values
    model = RobustQLearning(
        "TabularPolicy", LAKE, learning_rate, gamma=Q_GAMMA, contamination=contamination, seed=seed, **UNIFORM_BEHAVIOUR
    )
    errors = []
    for total in steps:
        model.learn(total - model.num_timesteps, log_interval=None, reset_num_timesteps=False)
        errors.append(np.abs(model.predict_q_values(np.arange(mdp.n_states)) - exact)[mdp.live].max())
    return errors


def _plot_q_errors(by_level: Any, by_step: Any, n_seeds: int, n_steps: int) -> Iterator[str]:
    steps = np.geomspace(n_steps / 1000, n_steps, 10).round().astype(int)
    for axes, label, contamination, learning_rate in (
        ([by_level], "ordinary, falling step", 0.0, None),
        ([by_level, by_step], "robust, falling step", CONTAMINATION, None),
        ([by_step], "robust, step 0.1", CONTAMINATION, 0.1),
        ([by_step], "robust, step 0.01", CONTAMINATION, 0.01),
    ):
        errors = for_seeds(n_seeds, _q_errors, steps, contamination, learning_rate)
        for ax in axes:
            draw_band(ax, steps, errors, label)
        early, late = np.median(errors[:, [-4, -1]], axis=0)
        yield f"- Sup error, {label}: {early:.2g} after {steps[-4]:,} steps, {late:.2g} after {steps[-1]:,}"
    for ax, title in ((by_level, "Robust beside ordinary"), (by_step, "Constant beside falling steps")):
        ax.set(title=title, xlabel="steps", ylabel="sup error from its own exact table", xscale="log")


def _plot_smoothing(ax: Any) -> Iterator[str]:
    mdp = FiniteMDP.from_env(LAKE)
    smoothings = np.geomspace(1, 1e5, 11)
    hard, *soft = (
        evaluate(mdp, "uniform", TDC_GAMMA, CONTAMINATION, smoothing=smoothing, tolerance=0).values[mdp.live]
        for smoothing in (None, *smoothings)
    )
    gaps = (hard - np.array(soft)).max(axis=1)
    n_anchors = mdp.live.sum() + 1
    bounds = TDC_GAMMA * CONTAMINATION * np.log(n_anchors) / (smoothings * (1 - TDC_GAMMA))
    ax.plot(smoothings, gaps, "o-", label="exact gap")
    ax.plot(smoothings, bounds, "--", label="bound")
    ax.set(title="Smoothing", xlabel="rho", ylabel="largest drop in value", xscale="log", ylim=(1e-7, 10))
    yield f"- Smoothing gap: {gaps[4]:.2g} at rho {smoothings[4]:g}, and at most {max(gaps / bounds):.2f} of its bound"


def _squared_gradients(seed: int, n_steps: int, contamination: float) -> list[list[float]]:
    model = RobustTDC(
        "LinearPolicy",
        LAKE,
        learning_rate=0.1,
        secondary_learning_rate=0.5,
        gamma=TDC_GAMMA,
        contamination=contamination,
        smoothing=100,
        target_policy="uniform",
        policy_kwargs={"features": np.random.default_rng([seed, 1]).uniform(size=(16, 5)), "initial_weights": 1.0},
        seed=seed,
    )
    callback = ExactErrorCallback(n_steps // 100)
    model.learn(n_steps, callback, log_interval=None)
    return [callback.history["timesteps"], callback.history["gradient_norm_squared"]]


def _plot_tdc(ax: Any, n_seeds: int, n_steps: int) -> Iterator[str]:
    for label, contamination in (("ordinary", 0.0), ("robust", CONTAMINATION)):
        steps, gradients = for_seeds(n_seeds, _squared_gradients, n_steps, contamination).swapaxes(0, 1)
        draw_band(ax, steps[0], gradients, label)
        first, last = np.median(gradients[:, [0, -1]], axis=0)
        yield f"- TDC's |grad J|^2, {label}: from {first:.2g} to {last:.2g} in {n_steps:,} steps"
    ax.set(title="TDC", xlabel="steps", ylabel="|grad J|^2")


def run(quick: bool, output: Path) -> Iterator[str]:
    n_seeds, shortening = (QUICK_SEEDS, QUICK_SHORTENING) if quick else (30, 1)
    figure = Figure(figsize=(11, 8), layout="constrained")
    figure.suptitle(f"{LAKE}, R = {CONTAMINATION}: median of {n_seeds} seeds, and 5th to 95th percentile")
    axes = figure.subplots(2, 2).ravel()
    yield f"Medians of {n_seeds} seeds:\n"
    yield from _plot_q_errors(axes[0], axes[1], n_seeds, 10_000_000 // shortening)
    yield from _plot_smoothing(axes[2])
    yield from _plot_tdc(axes[3], n_seeds, 100_000 // shortening)
    for ax in axes:
        ax.set_yscale("log")
        ax.legend()
    figure.savefig(output / "paper_theory.png", dpi=80)
