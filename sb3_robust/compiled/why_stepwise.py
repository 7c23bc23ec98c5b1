"""Whether a rollout can be compiled, and why not."""

from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_robust.common.classes import has_own_methods
from sb3_robust.compiled.callback_timing import why_unpredictable
from sb3_robust.compiled.handover import Handover
from sb3_robust.compiled.stacks import StepwiseOnlyError
from sb3_robust.envs.legal_actions import MaskSource


class RolloutChoice:
    """
    Tells a verbose model's user which rollout runs, whenever that changes.

    :ivar rollout: The model's setting: "auto", "compiled" or "stepwise".
    """

    def __init__(self, rollout: str, verbose: int) -> None:
        self.rollout = rollout
        self._verbose = verbose
        self._last_said = ""
        self._handover: Handover | None = None

    def allows(self, callback: MaybeCallback, obstacle: str | None) -> bool:
        """:param obstacle: The algorithm's own reason to go stepwise, if it has one."""
        reason = None
        if self.rollout == "stepwise":
            reason = 'rollout="stepwise" asks for it'
        reason = reason or why_unpredictable(callback) or obstacle
        if reason is not None:
            self.go_stepwise(reason)
        return reason is None

    def hand_over(self, env: VecEnv, masks: MaskSource | None = None, for_network: bool = False) -> Handover | None:
        """None if the environments have no compiled form."""
        try:
            self._handover = handover_of(env, masks, self._handover, for_network)
        except StepwiseOnlyError as reason:
            self._handover = None
            self.go_stepwise(reason)
        return self._handover

    def go_compiled(self, kind_of_envs: str) -> None:
        self._say(f"Using the compiled rollout: the environment is {kind_of_envs}.")

    def go_stepwise(self, reason: StepwiseOnlyError | str) -> None:
        if self.rollout == "compiled":
            raise ValueError(f'rollout="compiled" is not possible: {reason}. Use rollout="auto".') from None
        self._say(f"Using the stepwise rollout: {reason}.")

    def _say(self, sentence: str) -> None:
        if self._verbose >= 1 and sentence != self._last_said:
            print(sentence)
        self._last_said = sentence


def handover_of(
    env: VecEnv, masks: MaskSource | None = None, earlier: Handover | None = None, for_network: bool = False
) -> Handover:
    """Or a ``StepwiseOnlyError`` that says why there is none."""
    if type(env) is not DummyVecEnv or has_own_methods(env):
        raise StepwiseOnlyError(f"the environments are in a {type(env).__name__}, not in a plain DummyVecEnv")
    first = env.envs[0]
    # Tuples are compared by identity first, and comparing two Boxes is slow.
    if (first.observation_space, first.action_space) != (env.observation_space, env.action_space):
        raise StepwiseOnlyError("the environments differ in their spaces")
    return Handover(env.envs, masks, env.reset_infos, earlier, for_network)
