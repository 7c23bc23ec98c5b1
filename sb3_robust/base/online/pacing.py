"""Decides for how many steps the table and TDC run compiled, between those on which a callback has work."""

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_robust.compiled.callback_timing import quiet_span
from sb3_robust.envs.table_env import TABLE_ENVS, TableEnv
from sb3_robust.envs.vec_envs import local_envs

# Handing the environments over and back costs about as much as this many real steps.
_HANDOVER_STEPS = 12
# And checking that so many pairs of a toy-text table are unchanged costs one more.
_PAIRS_A_STEP = 300
# Gymnasium's checker looks at an environment's first two steps.
_CHECKED_STEPS = 2
_LONGEST_PAUSE = 64
_NO_LIMIT = 1 << 62


def _shortest_worthwhile_run(env: VecEnv) -> int:
    """The number of vector steps from which the compiled loop is quicker than real ones."""
    for each in local_envs(env)[:1]:
        core = each.unwrapped
        if type(core) in TABLE_ENVS and type(core) is not TableEnv:
            n_pairs = getattr(core.observation_space, "n", 0) * getattr(core.action_space, "n", 0)
            return _HANDOVER_STEPS + int(n_pairs) // _PAIRS_A_STEP
    return _HANDOVER_STEPS


class Pacing:
    """:param insists: Whether every step that can be compiled must be."""

    def __init__(self, env: VecEnv, num_timesteps: int, insists: bool) -> None:
        self._n_envs = env.num_envs
        self._insists = insists
        self._shortest_run = 1 if insists else _shortest_worthwhile_run(env)
        self._next_look = num_timesteps + _CHECKED_STEPS * env.num_envs
        self._pause = 0

    def plan(
        self, callback: BaseCallback, num_timesteps: int, most_steps: float, most_episodes: int | None
    ) -> tuple[int, int] | None:
        """The steps and the episodes that a compiled run may make now, or None if the next step must be real."""
        if num_timesteps < self._next_look:
            return None
        quiet_steps, quiet_episodes = quiet_span(callback, num_timesteps, self._n_envs)
        n_steps = int(min(quiet_steps, most_steps))
        # The kernel stops after the step that reaches n_episodes, and every environment may end one on that step.
        n_episodes = int(min(quiet_episodes - self._n_envs + 1, most_episodes or _NO_LIMIT))
        if n_steps < self._shortest_run or n_episodes < 1:
            self._look_later(num_timesteps)
            return None
        return n_steps, n_episodes

    def note_run(self, n_steps: int, num_timesteps: int) -> None:
        if n_steps < self._shortest_run:
            self._look_later(num_timesteps)
        else:
            self._pause = 0

    def wait_until(self, num_timesteps: int) -> None:
        self._next_look = num_timesteps

    def _look_later(self, num_timesteps: int) -> None:
        """Looking for a chance to run compiled has a cost, so each look in vain doubles the pause before the next."""
        if not self._insists:
            self._next_look = num_timesteps + self._pause * self._n_envs
            self._pause = min(2 * self._pause + 1, _LONGEST_PAUSE)
