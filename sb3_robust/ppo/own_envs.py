"""The environments of a RobustPPO that has ``ranges``, ``n_envs`` or ``n_jobs``: it makes and randomizes them."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_robust.base.in_workers import Workers, call_on_wrappers
from sb3_robust.base.parallel_envs import ParallelEnvs
from sb3_robust.common import validation
from sb3_robust.compiled.handover import Handover
from sb3_robust.compiled.simulators import CompiledSimulators
from sb3_robust.compiled.stacks import StepwiseOnlyError
from sb3_robust.envs.independence import MakeEnv, are_independent, close_for_good, collect_closed
from sb3_robust.envs.vec_envs import has_method, local_envs
from sb3_robust.perturbations.making import maker_of
from sb3_robust.perturbations.randomization import DomainRandomization, randomizations_in
from sb3_robust.perturbations.ranges import RangesByName, read_written

EnvSource = str | gym.Env | VecEnv | Callable[[], gym.Env]
MOST_ENVS = 4096
_N_COMPILED_ENVS = 128
_N_PYTHON_ENVS = 16
_MOST_PROCESSES = 32
_EPISODES_KEPT = 1000
_GIVEN_TWICE = (
    "The ranges are given twice: env is wrapped in DomainRandomization, and the model has ranges. Leave out one of "
    "the two."
)


class _ModelsRandomization(DomainRandomization):
    """One that a model has added, and whose ranges a model may replace."""


@dataclass(frozen=True)
class EnvSettings:
    """:ivar n_envs: None leaves it to the environment and the ranges."""

    ranges: RangesByName | None
    adversary: float
    n_envs: int | None
    n_jobs: int


def randomized(env: gym.Env, ranges: RangesByName | None, adversary: float) -> gym.Env:
    """The environment under a model's ranges."""
    if not ranges:
        return env
    present = randomizations_in(env)
    if not present:
        return _ModelsRandomization(env, ranges, adversary=adversary)
    if not isinstance(present[0], _ModelsRandomization):
        raise ValueError(_GIVEN_TWICE)
    present[0].ranges = ranges
    present[0].draws.adversary[0] = adversary
    return env


def _randomize_within(ranges: RangesByName, adversary: float, outermost: gym.Wrapper) -> str | None:
    """In a worker, which an error would end. Return its message."""
    try:
        if randomizations_in(outermost):
            randomized(outermost, ranges, adversary)
        else:
            outermost.env = randomized(outermost.env, ranges, adversary)
    except (ValueError, TypeError) as error:
        return str(error)
    return None


def randomize_in_place(env: VecEnv, ranges: RangesByName, adversary: float) -> None:
    inner = env.unwrapped
    if isinstance(inner, DummyVecEnv):
        inner.envs[:] = [randomized(each, ranges, adversary) for each in inner.envs]
        return
    if isinstance(inner, Workers):
        errors = call_on_wrappers(inner, partial(_randomize_within, ranges, adversary))
    else:
        errors = []
    if len(errors) < env.num_envs:
        raise ValueError(
            f"The ranges cannot reach the environments of this {type(inner).__name__}. Pass the function that makes "
            "one environment as env, or wrap each in DomainRandomization and leave out ranges."
        )
    for error in filter(None, errors):
        raise ValueError(error)
    if isinstance(inner, ParallelEnvs):
        inner.env_method("set_wrapper_attr", "ranges", ranges)  # Workers that start later get them too.


def has_users_randomization(env: EnvSource) -> bool:
    envs = local_envs(env) if isinstance(env, VecEnv) else [env]
    found = [each for one in envs if isinstance(one, gym.Env) for each in randomizations_in(one)]
    return any(not isinstance(each, _ModelsRandomization) for each in found)


def _training_env(make_env: MakeEnv, ranges: RangesByName | None, adversary: float) -> gym.Env:
    env = randomized(make_env(), ranges, adversary)
    if is_wrapped(env, Monitor):
        return env
    monitor = Monitor(env)
    for name in ("episode_returns", "episode_lengths", "episode_times"):
        setattr(monitor, name, deque(maxlen=_EPISODES_KEPT))  # So that memory does not grow with the steps.
    return monitor


def is_compiled(make_env: MakeEnv) -> bool:
    """Whether even its own step runs in compiled code."""
    env = make_env()
    try:
        return isinstance(Handover([env]).envs, CompiledSimulators)
    except StepwiseOnlyError:
        return False
    finally:
        close_for_good(env)


def counts_for(make_env: MakeEnv, n_envs: int | None, n_jobs: int) -> tuple[int, int]:
    """How many environments to train in, and in how many processes. Those that disturb each other get one each."""
    if is_compiled(make_env):
        return n_envs or _N_COMPILED_ENVS, 1
    if n_envs is not None and n_envs <= n_jobs:
        return n_envs, n_envs
    is_shareable = are_independent(make_env, make_env, for_training=True)
    collect_closed()
    if is_shareable:
        return n_envs or max(_N_PYTHON_ENVS, n_jobs), n_jobs
    if n_envs is not None and n_envs > _MOST_PROCESSES:
        raise ValueError(
            "Copies of this environment disturb each other, as on a shared engine, or do not repeat under their "
            f"seeds. So each needs a process, and n_envs may be at most {_MOST_PROCESSES}."
        )
    return n_envs or n_jobs, n_envs or n_jobs


def _made_anew(make_env: MakeEnv, settings: EnvSettings) -> VecEnv:
    make = partial(_training_env, make_env, settings.ranges, settings.adversary)
    n_envs = settings.n_envs
    if n_envs is None and settings.ranges is None:
        n_envs = settings.n_jobs
    n_jobs = 1
    if n_envs != 1:
        n_envs, n_jobs = counts_for(make, n_envs, settings.n_jobs)
    env: VecEnv
    if n_jobs == 1:
        env = DummyVecEnv([make] * n_envs)
    else:
        env = ParallelEnvs([make] * n_envs, n_jobs)
    env.seed()  # Copies of one Simulator would otherwise draw alike. A model's seed takes its place.
    return env


def own_envs(source: EnvSource, settings: EnvSettings) -> str | gym.Env | VecEnv:
    """What SB3 is given. With no ranges and one environment, that is what the user gave."""
    is_factory = callable(source) and not isinstance(source, gym.Env | VecEnv)
    is_one = settings.n_envs in (None, 1) and settings.n_jobs == 1
    if not (is_factory or isinstance(source, str | gym.Env | VecEnv)):
        return source  # type: ignore[return-value]
    if isinstance(source, VecEnv):
        n_jobs = 1
        if isinstance(source.unwrapped, ParallelEnvs):
            n_jobs = len(source.unwrapped.shares)
        if settings.n_envs not in (None, source.num_envs) or settings.n_jobs not in (1, n_jobs):
            raise ValueError(
                f"env is a VecEnv of {source.num_envs}, which is used as it is. Leave out n_envs and n_jobs, or pass "
                "the id or the function that makes one environment."
            )
        if settings.ranges:
            randomize_in_place(source, settings.ranges, settings.adversary)
        return source
    if is_one and settings.ranges is None and isinstance(source, str | gym.Env):
        return source
    if settings.ranges and has_users_randomization(source):
        raise ValueError(_GIVEN_TWICE)
    make_env = maker_of(source)
    if make_env is not None:
        return _made_anew(make_env, settings)
    assert isinstance(source, gym.Env)
    if not is_one:
        raise ValueError(
            f"This {type(source.unwrapped).__name__} cannot be made again, so n_envs and n_jobs must be 1. Pass its "
            "class or a function that makes it: MyEnv or lambda: MyEnv(...), and not MyEnv()."
        )
    return DummyVecEnv([partial(_training_env, lambda: source, settings.ranges, settings.adversary)])


def plain_ranges(ranges: RangesByName) -> dict[str, tuple[float | str, ...]]:
    """A copy that holds only Python's own numbers, and so is saved as readable JSON."""
    if not isinstance(ranges, Mapping) or not ranges:
        raise ValueError(
            f'ranges must be a dict from names to ranges, like {{"length": (0.25, 2)}}, not {ranges!r:.60}.'
        )
    plain = {}
    for name, given in ranges.items():
        read_written(name, given)
        plain[name] = tuple(each.item() if isinstance(each, np.generic) else each for each in given)
    return plain


def checked_count(name: str, value: int | None) -> int | None:
    if value is None:
        return None
    return validation.whole_number(name, value, 1, MOST_ENVS)


def range_names_in(env: VecEnv) -> list[str] | None:
    """Those that the environments draw from, or None unless all have the same."""
    if has_method(env, "_privileged_draw"):
        draws = env.env_method("_privileged_draw")
    else:
        draws = []
    names = [[name for name, _ in draw] for draw in draws]
    if names and all(each == names[0] for each in names):
        return names[0]
    return None


def draws_in(env: VecEnv, names: list[str], indices: list[int] | None = None) -> np.ndarray:
    """``[env, name]``: the standard positions of the episodes' draws. A range that is gone has 0."""
    if not names:
        return np.zeros((env.num_envs if indices is None else len(indices), 0), np.float32)
    draws = [dict(draw) for draw in env.env_method("_privileged_draw", indices=indices)]
    return np.array([[draw.get(name, 0.0) for name in names] for draw in draws], np.float32)
