import contextlib
import copy
import subprocess
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.vec_env import DummyVecEnv
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from commands import Command
from sb3_robust import RobustDQN, RobustPPO, RobustQLearning, RobustSAC, RobustTDC
from sb3_robust.base.online.compiled_steps import CompiledSteps
from sb3_robust.kernels import sets
from sb3_robust.planning import FiniteMDP

ROOT = Path(__file__).parent.parent
SETS = tuple(sets.CONTAMINATION_SETS)
BALLS = tuple(sets.BALLS)
EVERY_SET = [sets.sized(name, 0.15) for name in sets.SETS]
ALGORITHMS = (RobustQLearning, RobustTDC)
"""Those that learn from each transition as it happens."""
OFF_POLICY = (RobustDQN, RobustSAC)
EVERY_ALGORITHM = (*ALGORITHMS, *OFF_POLICY, RobustPPO)
TINY = {"buffer_size": 500, "learning_starts": 10, "batch_size": 8, "train_freq": 10, "learning_rate": 0.01}
UNIFORM = {"exploration_initial_eps": 1.0, "exploration_final_eps": 1.0}


def make(algorithm, env, **settings):
    return algorithm(next(iter(algorithm.policy_aliases)), env, **{"seed": 0, **settings})


def short_env(algorithm):
    """One that the algorithm takes, whose episodes last five steps."""
    return gym.make("Pendulum-v1" if algorithm is RobustSAC else "CartPole-v1", max_episode_steps=5)


def tiny(algorithm, env=None, **settings):
    """A model of any algorithm that learns a hundred steps in no time."""
    own = {**TINY, "policy_kwargs": {"net_arch": [8]}} if algorithm in OFF_POLICY else {}
    if algorithm is RobustPPO:
        own = {
            "n_steps": 10,
            "batch_size": 10,
            "n_epochs": 2,
            "learning_rate": 0.01,
            "policy_kwargs": {"net_arch": [8]},
        }
    return make(algorithm, short_env(algorithm) if env is None else env, **own | settings)


def tabular(env, **settings):
    return make(RobustQLearning, env, **settings)


def linear(env, **settings):
    return make(RobustTDC, env, **settings)


def cliff():
    return gym.make("CliffWalking-v1", max_episode_steps=200)


def random_arrays(seed, n_states=6, n_actions=3, episodic=True, n_unreachable=0, lowest_reward=-1.0):
    """Keywords for ``FiniteMDP.from_arrays``. Unreachable states come last, and the terminal one before them."""
    generator = np.random.default_rng(seed)
    size = n_states + n_unreachable
    transitions = np.zeros((size, n_actions, size))
    for state, action in np.ndindex(size, n_actions):
        # The first action goes round a ring, so that every state can be reached.
        reached = [state + 1 if action == 0 else generator.integers(n_states), generator.integers(n_states)]
        np.add.at(transitions[state, action], np.mod(reached, n_states), generator.dirichlet([5, 5]))
    rewards = generator.uniform(lowest_reward, 2.0, (size, n_actions))
    rewards[n_states:] = -50.0
    terminal = (np.arange(size) == n_states - 1) & episodic
    start = (np.arange(size) < n_states) & ~terminal
    return {
        "transitions": transitions,
        "rewards": rewards,
        "start_distribution": start / start.sum(),
        "terminal": terminal,
    }


def random_mdp(seed, max_episode_steps=None, **options):
    return FiniteMDP.from_arrays(
        **random_arrays(seed, **options), action_first=False, max_episode_steps=max_episode_steps
    )


def masked_arrays(seed, **options):
    """The same, with about a third of the actions illegal. Those pay well, or are ruinous, so a leak shows."""
    arrays, generator = random_arrays(seed, **options), np.random.default_rng(seed + 1)
    legal = generator.random(arrays["rewards"].shape) < 0.55
    legal[:, 0] = True
    legal = legal | arrays["terminal"][:, np.newaxis]
    rewards = np.where(legal, arrays["rewards"], generator.choice([-99.0, 99.0], legal.shape))
    # The ring's action is moved about, so that action 0 is not always legal.
    turns = (np.arange(legal.shape[1]) + np.arange(len(legal))[:, np.newaxis]) % legal.shape[1]
    rows = np.arange(len(legal))[:, np.newaxis]
    turned = {"transitions": arrays["transitions"], "rewards": rewards, "action_mask": legal}
    return arrays | {name: array[rows, turns] for name, array in turned.items()}


def set_name(settings):
    return settings["uncertainty_set"] if isinstance(settings, dict) and "uncertainty_set" in settings else None


@contextlib.contextmanager
def counting_compiled_steps():
    """Yields a list that gets the number of vector steps of each call of the compiled loop."""
    counts, original = [], CompiledSteps.run

    def run(steps, *arguments):
        original(steps, *arguments)
        counts.append(steps.n_steps)

    with mock.patch.object(CompiledSteps, "run", run):
        yield counts


class Scripted(gym.Env):
    """Plays back (observation, reward, terminated, truncated) tuples. Episodes start at ``start``."""

    def __init__(self, steps, observation_space=None, n_actions=1, start=0):
        self.observation_space = observation_space or spaces.Discrete(3)
        self.action_space = spaces.Discrete(n_actions)
        self.steps, self.start, self.actions = iter(steps), start, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.start, {}

    def step(self, action):
        self.actions.append(int(action) if np.ndim(action) == 0 else action)
        return *next(self.steps), {}


class OwnVecEnv(DummyVecEnv):
    """Resets before the last mask can be read, as other libraries' do."""

    def step_wait(self):
        return super().step_wait()


class Recorder(KVWriter):
    """Keeps a model's log dumps, each as a dict with its "step"."""

    def __init__(self, model):
        self.dumps = []
        model.set_logger(Logger(None, [self]))

    def write(self, key_values, key_excluded, step=0):
        self.dumps.append({**key_values, "step": step})

    def close(self):
        pass


def learned_state(model):
    """All that a model has learned or drawn, in a form that ``np.testing.assert_equal`` compares exactly."""
    tensors = {name: tensor.numpy() for name, tensor in model.policy.state_dict().items()}
    counters = {
        name: vars(model).get(name) for name in ("num_timesteps", "_episode_num", "exploration_rate", "_stream")
    }
    return copy.deepcopy({**tensors, **counters})


def assert_same_model(left, right):
    np.testing.assert_equal(learned_state(left), learned_state(right))


def read_tensorboard(folder):
    [events] = Path(folder).rglob("events.out.*")
    return EventAccumulator(str(events), {"scalars": 0, "images": 0}).Reload()


def checked(result, succeeds):
    assert (result.returncode == 0) == succeeds, result.stdout[-3000:] + result.stderr[-3000:]
    return result


def run(*command, succeeds=True, **options):
    return checked(subprocess.run(list(map(str, command)), capture_output=True, text=True, **options), succeeds)


def sb3_robust(flags, *more, succeeds=True):
    with Command(flags, *more) as command:
        return checked(command.wait(), succeeds)
