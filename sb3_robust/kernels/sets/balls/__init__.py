"""
The balls: sets that change the probabilities of the outcomes of each *pair*, a state and an action, within a radius.

With ``p`` the probabilities and ``z`` the outcomes' returns, each finds the ``q`` in its ball with the least ``q . z``.
"""

from sb3_robust.kernels.sets.balls import chi_square, cvar, interval, kl, likelihood, total_variation, wasserstein

BALLS = {
    module.BALL.name: module.BALL
    for module in (total_variation, kl, likelihood, chi_square, cvar, interval, wasserstein)
}
