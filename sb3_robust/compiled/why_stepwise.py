"""The one place that decides whether the rollout is compiled or stepwise."""

from typing import Any

from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_robust.common.classes import has_own_methods
from sb3_robust.compiled import compile_envs
from sb3_robust.compiled.callback_timing import why_unpredictable
from sb3_robust.compiled.interface import CompiledEnvs
from sb3_robust.compiled.stacks import StepwiseOnlyError
from sb3_robust.envs.legal_actions import MaskSource
from sb3_robust.envs.table_env import TABLE_ENVS, TableEnv
from sb3_robust.envs.vec_envs import local_envs

# Handing the environments over and back costs about as much as this many real steps.
_HANDOVER_STEPS = 12
# And checking that so many pairs of a toy-text table are unchanged costs one more.
_PAIRS_A_STEP = 300


def shortest_worthwhile_run(rollout: str, env: VecEnv) -> int:
    """The number of vector steps from which the compiled loop is quicker than real ones."""
    if rollout == "compiled":
        return 1
    core: Any = next((each.unwrapped for each in local_envs(env)), None)
    if type(core) in TABLE_ENVS and type(core) is not TableEnv:
        return _HANDOVER_STEPS + int(getattr(core.observation_space, "n", 0) * core.action_space.n) // _PAIRS_A_STEP
    return _HANDOVER_STEPS


def compiled_form(
    model: Any, env: VecEnv, masks: MaskSource | None, obstacle: str | None, callback: Any, known: CompiledEnvs | None
) -> CompiledEnvs:
    """
    The environments to run compiled, or a ``StepwiseOnlyError`` that says why there are none.

    :param obstacle: The learner's own reason to go stepwise, if it has one.
    :param known: Their compiled form so far.
    """
    if model.rollout == "stepwise":
        raise StepwiseOnlyError('rollout="stepwise" asks for it')
    if type(env) is not DummyVecEnv or has_own_methods(env):
        raise StepwiseOnlyError(f"the environments are in a {type(env).__name__}, not in a plain DummyVecEnv")
    reason = why_unpredictable(callback) or obstacle
    if reason:
        raise StepwiseOnlyError(reason)
    if (env.envs[0].observation_space, env.envs[0].action_space) != (env.observation_space, env.action_space):
        raise StepwiseOnlyError("the environments differ in their spaces")
    return compile_envs(env.envs, masks, known)


class RolloutNotice:
    """Tells a verbose model's user which rollout runs, whenever that changes."""

    def __init__(self, model: Any) -> None:
        self._model, self._last = model, ""

    def compiled(self, envs: CompiledEnvs) -> None:
        self._say(f"Using the compiled rollout: the environment is {envs.kind}.")

    def stepwise(self, reason: StepwiseOnlyError) -> None:
        if self._model.rollout == "compiled":
            raise ValueError(f'rollout="compiled" is not possible: {reason}. Use rollout="auto".') from None
        self._say(f"Using the stepwise rollout: {reason}.")

    def _say(self, sentence: str) -> None:
        if self._model.verbose >= 1 and sentence != self._last:
            print(sentence)
        self._last = sentence
