"""Score each set's exact optimum in worlds whose probabilities are off. docs/results/shifts.md holds the results."""

from functools import partial

import numpy as np

import problems
from sb3_robust.kernels.sets import sized
from sb3_robust.planning import episode_return, solve

SIZES = {
    "global": (0.1,),
    "adjacent": (0.1, 0.4),
    "action": (0.1, 0.4),
    "total_variation": (0.05, 0.3),
    "kl": (0.02, 0.2),
    "likelihood": (0.02, 0.3),
    "chi_square": (0.05, 0.4),
    "cvar": (0.1, 0.3),
    "interval": (0.02, 0.1),
    "wasserstein": (0.1, 1.0),
}
# For each, the discount and the worlds, the nominal one first.
PROBLEMS = {
    "lake": (0.99, {f"grip {rate:.2f}": partial(problems.lake, rate) for rate in (1 / 3, 0.2, 2 / 3)}),
    "inventory": (0.95, {f"demand {mean}": partial(problems.inventory, mean) for mean in (5, 4, 3, 6)}),
}


def main() -> None:
    worlds = {name: {label: make() for label, make in makers.items()} for name, (_, makers) in PROBLEMS.items()}
    labels = [f"{name}, {label}" for name in worlds for label in worlds[name]]
    print(f"| set and size | {' | '.join(labels)} |\n|---|{'--:|' * len(labels)}")
    cells = np.argwhere(np.ones((8, 8)))
    steps_apart = np.abs(cells[:, np.newaxis] - cells).sum(axis=2)
    variants = [(each, size) for each in SIZES for size in SIZES[each]]
    for name, size in [("global", 0), *variants]:
        figures = []
        for problem, (gamma, _) in PROBLEMS.items():
            nominal = next(iter(worlds[problem].values()))
            options = None
            if (name, problem) == ("wasserstein", "lake"):
                options = {"distance": steps_apart}
            policy = solve(nominal, gamma, set_kwargs=options, **sized(name, size))
            returns = (episode_return(world, policy) for world in worlds[problem].values())
            figures += [f"{each:.3f}" if problem == "lake" else f"{each:.0f}" for each in returns]
        print(f"| {f'`{name}` {size:g}' if size else 'R = 0'} | {' | '.join(figures)} |")


if __name__ == "__main__":
    main()
