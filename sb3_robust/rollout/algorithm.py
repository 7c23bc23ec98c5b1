"""``learn`` for the online algorithms."""

from collections import deque
from typing import Literal, TypeVar

from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_robust.base.endless_evaluation import cap_evaluations, uncap_evaluations
from sb3_robust.base.normalization import normalized_keys
from sb3_robust.common import validation
from sb3_robust.rollout.learn_loop import Training
from sb3_robust.rollout.online_model import OnlineModel

Self = TypeVar("Self", bound="OnlineAlgorithm")


class OnlineAlgorithm(OnlineModel):
    """An online learner with a robust target. The subclasses document the arguments."""

    def learn(
        self: Self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | Literal["auto"] | None = "auto",
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """
        Train.

        :param total_timesteps: The number of steps, counted over all environments.
        :param callback: A callback, a list of them or a function, as in SB3.
        :param log_interval: "auto" dumps the logs 100 times a run, evenly spaced. An integer counts episodes, as in
            DQN. None or 0 dumps nothing.
        :param tb_log_name: The run's name in TensorBoard. By default, the algorithm's.
        :param reset_num_timesteps: If False, go on from the last call: the episode continues, and exploration does
            not rise again.
        :param progress_bar: Whether to show one.
        :return: The model itself.
        """
        self._check_env()
        self._check_settings()
        self._check_same_units()
        self._adopt_labels()
        total_timesteps = validation.whole_number("total_timesteps", total_timesteps, 0, 1 << 62)
        if log_interval not in ("auto", None):
            log_interval = validation.whole_number("log_interval", log_interval, 0) or None
        tb_log_name = tb_log_name or self.algorithm_name
        training = Training(self, callback)  # Any refusal comes before the counters are reset.

        is_fresh = reset_num_timesteps or self._last_obs is None  # SB3 is about to reset the environment.
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        if not normalized_keys(self.get_vec_normalize_env()):
            self._last_original_obs = None  # In a saved model, it is a sign of z-scores.
        if is_fresh:
            training.note_reset()
        for name in ("ep_info_buffer", "ep_success_buffer", "_recent_starts"):
            setattr(self, name, deque(getattr(self, name), maxlen=self._stats_window_size))
        if self.num_timesteps == 0:
            self._tally[:] = 0
            self._recent_starts.clear()
        self._update_current_progress_remaining(self.num_timesteps, max(total_timesteps, 1))
        self._record_hyperparameters()
        training.stand()

        env = self.env
        cap_evaluations(callback, self)
        try:
            callback.on_training_start(locals(), globals())
            training.run(callback, log_interval)
        finally:
            uncap_evaluations(callback)
        callback.on_training_end()
        return self
