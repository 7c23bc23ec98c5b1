"""A VecEnv whose processes each hold a share of the environments, and get one message for all of them."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_robust.base.worker_process import Worker
from sb3_robust.envs.global_streams import seed_global_streams
from sb3_robust.envs.registry import register_specs, registered_specs

MakeEnv = Callable[[], gym.Env]


def _make_share(makers: list[MakeEnv], specs: dict[str, bytes]) -> DummyVecEnv:
    register_specs(specs)
    return DummyVecEnv(makers)


def _spaces(env: DummyVecEnv) -> tuple[gym.Space, gym.Space]:
    return env.observation_space, env.action_space


def _reset(env: DummyVecEnv, seeds: list[int | None], options: list[dict[str, Any]]) -> tuple[VecEnvObs, list[Any]]:
    if seeds[0] is not None:
        seed_global_streams(seeds[0] % 2**32)  # In one process, SB3 would have seeded these.
        env.seed(seeds[0])
    env.set_options(options)
    return env.reset(), env.reset_infos


def _step(env: DummyVecEnv, actions: np.ndarray) -> tuple[VecEnvStepReturn, list[Any]]:
    return env.step(actions), env.reset_infos


def _call(env: DummyVecEnv, method: str, arguments: tuple[object, ...], keywords: dict[str, object]) -> object:
    return getattr(env, method)(*arguments, **keywords)


def _joined(batches: Sequence[Any]) -> VecEnvObs:
    if isinstance(batches[0], dict):
        return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
    return np.concatenate(batches)


def _stop(workers: list[Worker], at_once: bool = False) -> None:
    while workers:
        workers.pop().stop(at_once)


class ParallelEnvs(VecEnv):
    """
    After an error or Ctrl-C no process is left, and the next use starts new ones.

    :param env_fns: Each makes one environment.
    :param n_jobs: The number of processes.
    :ivar shares: For each process, its environments.
    """

    waiting = False

    def __init__(self, env_fns: list[MakeEnv], n_jobs: int) -> None:
        self._makers = env_fns
        shares = np.array_split(np.arange(len(env_fns)), min(n_jobs, len(env_fns)))
        self.shares = [slice(int(share[0]), int(share[-1]) + 1) for share in shares]
        self._assigned: dict[str, object] = {}
        self.__setstate__({})
        super().__init__(len(env_fns), *self.apply(_spaces)[0])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"processes": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.processes: list[Worker] = []
        weakref.finalize(self, _stop, self.processes)

    @property
    def closed(self) -> bool:
        return not self.processes

    def close(self) -> None:
        _stop(self.processes)

    def kill(self) -> None:
        _stop(self.processes, at_once=True)

    def _start(self) -> None:
        self.processes += [Worker() for _ in self.shares]
        specs = registered_specs()
        self.apply(_make_share, [(self._makers[share], specs) for share in self.shares])
        for name, value in list(self._assigned.items()):
            self.env_method("set_wrapper_attr", name, value)

    def apply(self, function: Callable[..., Any], arguments: Sequence[tuple[object, ...]] | None = None) -> list[Any]:
        """
        Call ``function(DummyVecEnv, ...)`` in all the processes at once.

        :param arguments: The others, for each process.
        """
        try:
            if self.closed:
                self._start()
            for worker, own in zip(self.processes, arguments or [()] * len(self.shares), strict=True):
                worker.ask(function, own)
            return [worker.answer() for worker in self.processes]
        except BaseException:
            self.kill()
            raise

    def reset(self) -> VecEnvObs:
        results = self.apply(_reset, [(self._seeds[share], self._options[share]) for share in self.shares])
        self._reset_seeds()
        self._reset_options()
        self.reset_infos = [info for _, infos in results for info in infos]
        return _joined([observations for observations, _ in results])

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        results = self.apply(_step, [(self._actions[share],) for share in self.shares])
        self.reset_infos = [info for _, infos in results for info in infos]
        observations, rewards, dones, infos = zip(*(step for step, _ in results), strict=True)
        all_infos = [info for own in infos for info in own]
        return _joined(observations), np.concatenate(rewards), np.concatenate(dones), all_infos

    def _call_on(self, indices: VecEnvIndices, method: str, *arguments: object, **keywords: object) -> list[Any]:
        """A method of DummyVecEnv that takes ``indices``."""
        wanted = [index % len(self._makers) for index in self._get_indices(indices)]
        by_share = [[index for index in wanted if share.start <= index < share.stop] for share in self.shares]
        jobs = []
        for share, own in zip(self.shares, by_share, strict=True):
            jobs.append((method, arguments, keywords | {"indices": [index - share.start for index in own]}))
        found: dict[int, object] = {}
        for own, results in zip(by_share, self.apply(_call, jobs), strict=True):
            found |= dict(zip(own, results or (), strict=False))
        return [found.get(index) for index in wanted]

    def has_attr(self, attr_name: str) -> bool:
        return all(self.apply(_call, [("has_attr", (attr_name,), {})] * len(self.shares)))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if not self.has_attr(attr_name):  # An error in a worker would end them all.
            raise AttributeError(f"The environments have no attribute {attr_name!r}.")
        return self._call_on(indices, "get_attr", attr_name)

    def set_attr(self, attr_name: str, value: object, indices: VecEnvIndices = None) -> None:
        self._call_on(indices, "set_attr", attr_name, value)

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        results = self._call_on(indices, "env_method", method_name, *method_args, **method_kwargs)
        if method_name == "set_wrapper_attr" and indices is None:
            self._assigned[method_args[0]] = method_args[1]
        return results

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return self._call_on(indices, "env_is_wrapped", wrapper_class)
