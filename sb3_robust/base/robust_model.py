"""What all the algorithms share: checked settings and overrides, and whole, versioned files."""

import inspect
import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Literal, TypeVar

import gymnasium as gym
import numpy as np
import torch as th
from numpy.typing import ArrayLike
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import HParam
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.save_util import json_to_data, load_from_zip_file
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule, TensorDict
from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_robust.base.endless_evaluation import cap_evaluations, uncap_evaluations
from sb3_robust.base.in_workers import Workers
from sb3_robust.base.layers import Layer, keys_normalized_by, normalized_keys
from sb3_robust.base.migrations import AS_IN_PPO, FORMAT_VERSION, added_settings
from sb3_robust.base.saving import Location, check_is_from, read_whole, saving
from sb3_robust.base.schedules import step_size
from sb3_robust.base.statistics import guarding_statistics, restore_statistics
from sb3_robust.base.worker_layers import note_of
from sb3_robust.base.wrapping import layers_from, layers_in, link_policy, record_of, was_trained_on_scores, wrapping_of
from sb3_robust.common import validation
from sb3_robust.common.spaces import Observation, Observations
from sb3_robust.envs.table_env import labels_of
from sb3_robust.envs.vec_envs import local_envs
from sb3_robust.kernels.sets import check_is_taken, make_set, overridden
from sb3_robust.kernels.sets.action import ActionSet
from sb3_robust.kernels.sets.interface import UncertaintySet
from sb3_robust.kernels.tables.layout import Labels

Self = TypeVar("Self", bound="RobustModel")
DEFAULT_CONTAMINATION = 0.1
"""That of the algorithms with networks."""
_SET_SETTINGS = ("uncertainty_set", "contamination", "radius", "set_kwargs")


class _Parameters(dict[str, dict]):
    """State dicts by name, and the layers that they were learned under."""

    layers: list[Layer] | None = None


class RobustModel(BaseAlgorithm):
    """
    What all the algorithms share. Each documents its own arguments.

    :param policy: The policy's name or class.
    :param env: The environment, a VecEnv or a Gymnasium id.
    :param settings: The algorithm's optional arguments. Those that SB3's class does not take become attributes.
    :param unknown: The keywords that it does not take, which are refused.
    :param for_sb3: Further arguments for SB3's class.
    :ivar ordinary_algorithm: SB3's class that it builds on.
    :ivar algorithm_name: The name of the class, as saved files and messages give it.
    :ivar uncertainty_sets: The names of the sets that the algorithm takes.
    :ivar hyperparameters: The attributes that TensorBoard shows, and that a callback may change during training.
    """

    algorithm_name: ClassVar[str]
    uncertainty_sets: ClassVar[tuple[str, ...]]
    hyperparameters: tuple[str, ...] = ("learning_rate", "gamma", "contamination", "uncertainty_set")
    ordinary_algorithm: ClassVar[type[BaseAlgorithm]] = BaseAlgorithm  # type: ignore[type-abstract]
    _default_contamination: ClassVar[float | None] = DEFAULT_CONTAMINATION
    _fixed_device: ClassVar[str | None] = None
    _fixed_on_loading: ClassVar[tuple[str, ...]] = ()
    _usual_log_interval: ClassVar[int] = 1
    _has_foreign_parameters = False
    gamma: float
    contamination: float | None
    uncertainty_set: str | Callable[..., object]
    radius: ArrayLike | None
    set_kwargs: dict[str, Any] | None

    def __init__(
        self, policy: Any, env: Any, settings: dict[str, Any], unknown: dict[str, Any], **for_sb3: Any
    ) -> None:
        validation.reject_unknown(self.algorithm_name, unknown, self.keywords())
        if env is None:
            env = None
        else:
            env = maybe_make_env(env, settings["verbose"])
        if isinstance(env, gym.Env | VecEnv):
            self._check_spaces(env.observation_space, env.action_space)
        for name in inspect.signature(self.ordinary_algorithm).parameters.keys() & settings.keys():
            for_sb3[name] = settings.pop(name)
        super().__init__(policy, env, **for_sb3)
        vars(self).update(settings)
        self.algorithm = self.algorithm_name
        self.format_version = FORMAT_VERSION
        self._normalized_keys = normalized_keys(self.get_vec_normalize_env())
        self._labels = tuple(Labels(None, None))
        self._adopt_labels()
        self._wrapping: dict[str, Any] | None = None
        if self.env is not None:
            layers_in(self.env)  # This notes what workers hold, and starts to watch the wrappers of unknown kind.

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "policy" and isinstance(value, BasePolicy):
            link_policy(self)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a VecNormalize forgets what it wraps, so that is copied beside it."""
        state = vars(self) | {"_wrapping": record_of(self, wrapping_of(self))}
        normalizer = self.get_vec_normalize_env()
        if normalizer is not None and normalizer.venv is not None and local_envs(normalizer):
            state["_normalized_env"] = normalizer.venv
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        normalized_env = state.pop("_normalized_env", None)
        vars(self).update(state)
        if normalized_env is not None and self._vec_normalize_env is not None:
            self._vec_normalize_env.set_venv(normalized_env)
        if "policy" in state:
            link_policy(self)

    @staticmethod
    def _check_spaces(observation_space: gym.Space, action_space: gym.Space) -> None:
        """Refuse those that the algorithm does not take. SB3 would stumble over them without naming them."""

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        if hasattr(env, "to_env"):  # SB3 would ask for the old gym to be installed.
            raise TypeError("A model learns on an environment, not on a FiniteMDP. Pass mdp.to_env(max_episode_steps).")
        return BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    @classmethod
    def keywords(cls) -> list[str]:
        """:return: The names of the constructor's optional arguments, with those that a subclass passes on."""
        owners = [owner for owner in cls.__mro__ if getattr(owner, "algorithm_name", None)]
        return list(dict.fromkeys(name for owner in owners for name in validation.keywords_of(owner)))

    @property
    def lr_schedule(self) -> Schedule:
        """:return: ``learning_rate`` as a schedule. Assigning to either changes the step size."""
        return FloatSchedule(step_size("learning_rate", 0.0 if self.learning_rate is None else self.learning_rate))

    @lr_schedule.setter
    def lr_schedule(self, schedule: Schedule) -> None:
        self.learning_rate = schedule

    def _setup_lr_schedule(self) -> None:
        """SB3 would make the schedule once, after which an assignment to ``learning_rate`` would do nothing."""

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "lr_schedule", "_observations"]

    @property
    def uncertainty(self) -> UncertaintySet:
        """:return: The uncertainty set, as the attributes now describe it."""
        check_is_taken(self.uncertainty_set, self.algorithm_name, self.uncertainty_sets)
        return make_set(**self.set_settings)

    @property
    def set_settings(self) -> dict[str, Any]:
        """:return: The uncertainty set and its size, as keywords for :func:`~sb3_robust.planning.solve`."""
        return {name: getattr(self, name) for name in _SET_SETTINGS}

    @property
    def labels(self) -> Labels:
        """:return: The names of the states and actions of the FiniteMDP that it learned on, if it had any."""
        # A label of several columns is a tuple, which a saved file gives back as a list.
        states, actions = (
            part and [tuple(label) if isinstance(label, list) else label for label in part] for part in self._labels
        )
        return Labels(states, actions)

    def _adopt_labels(self) -> None:
        for env in local_envs(self.env)[:1] if self.env else ():
            labels = labels_of(env.unwrapped)
            if labels.states is not None:
                if self.num_timesteps and self.labels.states is not None and list(labels) != list(self.labels):
                    raise ValueError("The environment's labels differ from those learned, or are in another order.")
                self._labels = tuple(labels)

    def _check_settings(self) -> None:
        """Check the attributes, which may come from the constructor, from ``load`` or from an assignment."""
        self.gamma = validation.fraction("gamma", self.gamma)
        if self.contamination is None:
            self.contamination = self._default_contamination
        uncertainty = self.uncertainty
        setattr(self, uncertainty.size_name, uncertainty.size)
        self._stats_window_size = validation.whole_number("stats_window_size", self._stats_window_size)
        if self.seed is not None:
            self.seed = validation.whole_number("seed", self.seed, 0)

    def _check_flags(self, *names: str) -> None:
        for name in names:
            if not isinstance(getattr(self, name), bool | np.bool_):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}.")

    def _prepare_building(self) -> None:
        if not hasattr(self, "observation_space"):
            raise ValueError(f"{self.algorithm_name} needs an environment or its id as env, not None.")
        self._observations = Observations(self.observation_space)
        self._check_settings()

    def set_random_seed(self, seed: int | None = None) -> None:
        """
        Seed what SB3 seeds, and start the model's own random streams afresh.

        :param seed: The seed. None changes nothing.
        """
        super().set_random_seed(seed)
        if seed is not None:
            self._seed_streams(seed)

    def _seed_streams(self, seed: int | None) -> None:
        """Start any random streams of the model's own."""

    def _check_env(self) -> None:
        """An assignment to ``env`` passes by the checks of ``set_env``."""
        if self.env is None:
            raise ValueError("This model has no environment to learn from. Pass env to load(), or call set_env().")
        found = (self.env.observation_space, self.env.action_space, getattr(self.env, "num_envs", None))
        wanted = (self.observation_space, self.action_space, self.n_envs)
        if found != wanted:
            raise ValueError(
                f"The environment's spaces and count are {found}, not the model's {wanted}. "
                "Change the environment with set_env(), or make a new model."
            )

    def _check_same_units(self) -> None:
        """Refuse to go on with z-scores where it has seen raw observations, or the other way round."""
        keys = normalized_keys(self.get_vec_normalize_env())
        if self._normalized_keys and set(keys) != set(self._normalized_keys):
            raise ValueError(
                "The model takes VecNormalize's z-scores, and this environment does not give them. Wrap it in "
                "VecNormalize as before: load and set_env give a new one the model's statistics."
            )
        if keys and not self._normalized_keys and not was_trained_on_scores(self):
            raise ValueError(
                "The model takes raw observations, and this environment gives VecNormalize's z-scores. Pass "
                "norm_obs=False to VecNormalize, or make a new model on the wrapped environment."
            )

    @property
    def _has_learned(self) -> bool:
        """Or has been given the parameters of a model that has."""
        return self.num_timesteps > 0 or self._has_foreign_parameters

    def _adopt_units(self) -> None:
        """A network that has learned nothing takes observations in any units."""
        if self._has_learned:
            self._check_same_units()
        self._normalized_keys = normalized_keys(self.get_vec_normalize_env())

    @contextmanager
    def _learning(self, callback: MaybeCallback) -> Iterator[None]:
        """Around the whole of ``learn``. A refusal comes before anything is reset."""
        self._check_env()
        self._check_settings()
        self._adopt_labels()
        self._adopt_units()
        assert self.env is not None
        layers_in(self.env)
        is_interrupted = False
        try:
            with guarding_statistics(self.env):
                yield
        except KeyboardInterrupt:
            is_interrupted = True
            raise
        finally:
            uncap_evaluations(callback)
            self._record_workers(is_interrupted)

    def _record_workers(self, is_interrupted: bool) -> None:
        """They may be closed by the time that the model is saved. Ctrl-C has reached them too."""
        if self.env is not None and isinstance(self.env.unwrapped, Workers):
            note_of(self.env.unwrapped).is_interrupted = is_interrupted
            self._wrapping = record_of(self, layers_in(self.env, trusts_notes=True))

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        """The last rollout may overshoot, and a schedule would then go below 0."""
        super()._update_current_progress_remaining(min(num_timesteps, total_timesteps), total_timesteps)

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

        :param total_timesteps: The number of steps, counted over all environments. The last rollout is finished.
        :param callback: A callback, a list of them or a function, as in SB3.
        :param log_interval: The number of episodes between dumps of the logs or, for ``RobustPPO``, of rollouts.
            "auto" is SB3's default: four episodes, or one rollout.
        :param tb_log_name: The run's name in TensorBoard. By default, the algorithm's.
        :param reset_num_timesteps: If False, go on from the last call.
        :param progress_bar: Whether to show one.
        :return: The model itself.
        """
        interval: Any = self._usual_log_interval if log_interval == "auto" else log_interval
        name = tb_log_name or self.algorithm_name
        with self._learning(callback):
            return super().learn(  # type: ignore[safe-super]
                total_timesteps, callback, interval, name, reset_num_timesteps, progress_bar
            )

    def _setup_learn(
        self, total_timesteps: int, callback: MaybeCallback = None, *rest: Any, **named: Any
    ) -> tuple[int, BaseCallback]:
        result = super()._setup_learn(total_timesteps, callback, *rest, **named)
        cap_evaluations(callback, self)
        settings = {name: getattr(self, name) for name in self.hyperparameters}
        shown = {name: value if isinstance(value, int | float) else str(value) for name, value in settings.items()}
        metrics = {"rollout/ep_rew_mean": 0.0, "robust/start_value": 0.0}
        hyperparameters = HParam({"algorithm": self.algorithm_name, **shown}, metrics)
        self.logger.record("hparams", hyperparameters, exclude=("stdout", "log", "json", "csv"))
        return result

    @contextmanager
    def _new_episode_after_an_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._last_obs = None  # The environment may have moved on, so going on from it would teach a false step.
            raise

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """
        Choose an action. No adversary plays here.

        :param observation: One observation, or a batch. NaN and infinity are refused.
        :param state: For a ``RobustPPO`` with a memory, what the last call returned.
        :param episode_start: For such a model, whether each observation is the first of an episode. Pass True at first.
        :param deterministic: If False, explore as in training.
        :return: The action or the actions, and the state for the next call.
        """
        self._check_observation(observation)
        return super().predict(observation, state, episode_start, deterministic)  # type: ignore[arg-type]

    def _check_observation(self, observation: Observation) -> None:
        self._observations.check(observation)

    def save(self, path: Location, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """
        Save as SB3 does, with the statistics of any normalisation. A file at ``path`` stays until the new one is whole.

        :param path: A path, to which ``.zip`` is added if it has no suffix, or an open binary file.
        :param exclude: Attributes to leave out, beside those that always are.
        :param include: Attributes to save that would otherwise be left out.
        """
        self._prepare_saving()
        with saving(self, path) as file:
            super().save(file, exclude, include)

    def _prepare_saving(self) -> None:
        """Bring up to date the attributes that stand in a file for what is not saved as it is."""

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """
        Learn on another environment from now on. Its normalisation gets the model's statistics.

        :param env: One with the same spaces, and as many copies.
        :param force_reset: Whether the next ``learn`` starts a new episode.
        """
        env = self._wrap_env(env, self.verbose)
        layers = wrapping_of(self)
        super().set_env(env, force_reset)
        if self._has_learned:
            self._adopt_wrapping(layers)

    def _adopt_wrapping(self, layers: list[Layer] | None) -> None:
        """:param layers: Those that the parameters were learned under."""
        self._wrapping = record_of(self, layers)
        if self.env is not None and layers is not None:
            restore_statistics(layers, self.env)

    @staticmethod
    def _is_ordinary_file(saved: dict[str, Any]) -> bool:
        """Whether the JSON part of a file with no format version is that of ``ordinary_algorithm``."""
        return False

    @classmethod
    def _read(cls, path: Location) -> tuple[io.BytesIO, dict[str, Any], dict[str, Any]]:
        """The file's bytes, its JSON part, and the attributes that it lacks."""
        content, saved, name = read_whole(path)
        if "format_version" not in saved and cls._is_ordinary_file(saved):
            no_adversary = {"uncertainty_set": ActionSet.name, "contamination": 0}
            return content, saved, dict.fromkeys(_SET_SETTINGS) | no_adversary | AS_IN_PPO
        check_is_from(cls.algorithm_name, saved, name)
        return content, saved, added_settings(saved["format_version"])

    def get_parameters(self) -> dict[str, dict]:
        """:return: The state dicts by name. They carry the statistics along, for :meth:`set_parameters`."""
        parameters = _Parameters(super().get_parameters())
        parameters.layers = wrapping_of(self)
        return parameters

    def set_parameters(
        self, load_path_or_dict: Location | TensorDict, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """
        Replace what the model has learned, with the statistics of any normalisation, and keep its settings.

        :param load_path_or_dict: What ``get_parameters`` returns, or a saved model of this algorithm or of the one in
            SB3 that it builds on.
        :param exact_match: Whether every parameter must be given.
        :param device: Accepted for SB3's sake. The parameters go to the model's own device.
        """
        given: Any = load_path_or_dict
        layers = getattr(given, "layers", None)
        if not isinstance(given, dict):
            content, saved, _ = self._read(given)
            given = load_from_zip_file(content, load_data=False, device=self.device)[1]
            record = json_to_data(json.dumps({"record": saved.get("_wrapping")}))["record"]
            layers = None if record is None else layers_from(record)
        for name, tensor in given.get("policy", {}).items():
            if th.is_tensor(tensor) and tensor.isnan().any():
                raise ValueError(f"The parameter {name} holds NaN. Use an earlier checkpoint.")
        if layers is not None:
            self._check_takes_units_of(layers)
        self._prepare_for_parameters(given)
        super().set_parameters(self._optional_parameters() | given, exact_match, self.device)
        if layers is not None and "policy" in given:
            self._normalized_keys = keys_normalized_by(layers)
            self._has_foreign_parameters = True
            self._adopt_wrapping(layers)

    def _check_takes_units_of(self, layers: list[Layer]) -> None:
        """Refuse parameters that were learned in units which this policy cannot take."""

    def _prepare_for_parameters(self, given: dict[str, Any]) -> None:
        """Make the model fit them, where they come from a model of another form."""

    def _optional_parameters(self) -> dict[str, Any]:
        """Those that a model of ``ordinary_algorithm`` lacks, as they are now."""
        return {}

    @classmethod
    def _check_overrides(cls, saved: dict[str, Any], overrides: dict[str, Any]) -> None:
        """Refuse what ``load`` cannot honour. ``saved`` is the file's JSON part."""
        validation.reject_unknown(f"{cls.algorithm_name}.load", overrides, cls.keywords())
        for name in cls._fixed_on_loading:
            own = saved.get(name, False)
            if not _same(overrides.get(name, own), own):
                raise ValueError(
                    f"{name} cannot change on loading: the policy was built with {name}={own}. Make a new model."
                )

    @classmethod
    def _implied_by(cls, saved: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
        """Saved attributes that must give way, for the overrides to take effect."""
        return {}

    def check_same_policy_kwargs(self, given: Mapping[str, Any] | None) -> None:
        """
        Raise a ValueError if a loaded model is asked for another policy than the one that it has.

        :param given: The ``policy_kwargs`` asked for. None always passes.
        """
        if given is not None and not _same(given, self.policy_kwargs):
            raise ValueError(
                f"policy_kwargs cannot change on loading: the model was learned with {self.policy_kwargs}. "
                "Give those or none, or train a new model."
            )

    @classmethod
    def _env_to_load_with(cls, env: Any, saved: dict[str, Any], overrides: dict[str, Any]) -> GymEnv | None:
        """What SB3 gets for the user's ``env``. Overrides that go with it are turned into attributes."""
        if isinstance(env, str):
            return maybe_make_env(env, verbose=0)
        return env

    def _finish_loading(self, overrides: dict[str, Any]) -> None:
        """Whatever must follow once the parameters are in."""

    @classmethod
    def load(
        cls: type[Self],
        path: Location,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **overrides: Any,
    ) -> Self:
        """
        Load a saved model. The file holds pickles: load only files that you trust.

        :param path: The path of the file, or an open binary file.
        :param env: The environment to learn on, or its id. Predicting needs none.
        :param device: Where a neural network runs.
        :param custom_objects: Attributes to use in place of the saved ones, which are then not unpickled.
        :param print_system_info: Whether to print the versions that saved the file, and those installed.
        :param force_reset: Whether the next ``learn`` starts a new episode.
        :param overrides: Arguments of the constructor, which replace the saved ones. ``seed`` starts the random
            streams afresh.
        :return: A new model.
        """
        content, saved, lacking = cls._read(path)
        cls._check_overrides(lacking | saved, overrides)
        policy_kwargs = overrides.pop("policy_kwargs", None)
        if "stats_window_size" in overrides:
            overrides["_stats_window_size"] = overrides.pop("stats_window_size")
        before = {name: (lacking | saved)[name] for name in _SET_SETTINGS}
        if not isinstance(before["uncertainty_set"], str):  # A user's function, which is still pickled here.
            before["uncertainty_set"] = "saved.function"
        dropped = dict.fromkeys(before.keys() - overridden(before, overrides).keys())
        env = cls._env_to_load_with(env, lacking | saved, overrides)
        arguments: Any = (content, env, cls._fixed_device or device, custom_objects, print_system_info, force_reset)
        attributes: dict[str, Any] = lacking | dropped | cls._implied_by(saved, overrides) | overrides
        try:
            model = super().load(*arguments, **attributes)
        except KeyError as error:  # SB3 answers a ValueError from the policy by looking for an optimizer.
            if isinstance(error.__context__, ValueError):
                raise error.__context__ from None
            raise
        model.check_same_policy_kwargs(policy_kwargs)
        if model.env is not None:
            restore_statistics(wrapping_of(model) or [], model.env)
        if force_reset is False and saved.get("n_envs") != model.n_envs:
            model._last_obs = None
        model._finish_loading(overrides)
        return model


def keyword_arguments(algorithm: type[RobustModel], constructor_locals: Mapping[str, Any]) -> dict[str, Any]:
    """The optional arguments of an algorithm's constructor by name, from its ``locals()``."""
    return {name: constructor_locals[name] for name in validation.keywords_of(algorithm)}


def _same(left: Any, right: Any) -> bool:
    """Equality that holds across SB3's JSON, which turns tuples into lists."""
    if isinstance(left, Mapping) and isinstance(right, Mapping):
        return left.keys() == right.keys() and all(_same(left[key], right[key]) for key in left)
    if callable(left) and callable(right):  # A loaded function is a copy, and only its name can be compared.
        return getattr(left, "__qualname__", type(left)) == getattr(right, "__qualname__", type(right))
    return np.array_equal(left, right)
