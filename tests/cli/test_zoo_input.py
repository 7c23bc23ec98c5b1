"""Configs and flags, good and bad. These run in one process, since no state outlives a command."""

import argparse
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import optuna
import pytest
import yaml
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.vec_env import SubprocVecEnv

from helpers import ROOT, assert_same_model, tiny
from sb3_robust import RobustDQN, RobustQLearning
from sb3_robust.cli.main import main
from sb3_robust.robustness import DomainRandomization, SharedAdversaryCallback
from sb3_robust.zoo import register
from sb3_robust.zoo.manager import ALGORITHMS, RobustExperimentManager
from sb3_robust.zoo.search_spaces import SAMPLERS

CLEAN = "FrozenLake-v1:\n  n_timesteps: 1000\n  contamination: 0.01\n  env_kwargs:\n    max_episode_steps: 10\n"
PACKAGED = [
    (algo, env_id) for algo in ALGORITHMS for env_id in yaml.safe_load((ROOT / f"zoo_configs/{algo}.yml").read_text())
]


@pytest.fixture(autouse=True)
def own_argv(monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", sys.path.copy())


def train(config):
    Path("own.yml").write_bytes(config if isinstance(config, bytes) else config.encode())
    main(["train", "--env", "FrozenLake-v1", "-conf", "own.yml", "--seed", "0"])
    return RobustQLearning.load(max(Path("logs").glob("*/*/FrozenLake-v1.zip")))


def refusal(action, *arguments):
    with pytest.raises(SystemExit) as stop:
        action(*arguments)
    assert "\n" not in stop.value.code
    return stop.value.code


@pytest.mark.parametrize(("algo", "env_id"), PACKAGED)
def test_every_packaged_entry_trains_with_an_adversary(algo, env_id):
    main(["train", "--algo", algo, "--env", env_id, "-n", "320", "--eval-freq", "320", "--eval-episodes", "1"])
    model = ALGORITHMS[algo].load(f"logs/{algo}/{env_id.replace('/', '-')}_1/best_model.zip")
    # PPO finishes its rollout, so its best model may be that of a later evaluation.
    period = 320 - 320 % model.n_envs
    end = model.n_steps * model.n_envs if algo == "robust_ppo" else 320
    assert model.num_timesteps in range(period, end + 1, period)
    assert model.uncertainty.size > 0 or model.privileged_critic


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.replace("0.01", "1e-2").replace("1000", "1e3").replace(" 10\n", " 1e1\n"),
        CLEAN.replace("0.01", '"0.01"'),
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN + "  policy:\n  env_wrapper:\n  n_envs:\n",
        CLEAN + "  learning_rate: null  # Schrittweite für später\n",
    ],
)
def test_a_config_as_users_type_it_gives_the_same_model(typed):
    assert_same_model(train(typed), train(CLEAN))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (CLEAN + "  policy: MlpPolicy", 'Write "TabularPolicy"'),
        (CLEAN + "  buffer_size: 1000", "buffer_size"),
        (CLEAN + "  gama: 0.9", "Did you mean 'gamma'"),
        (CLEAN + "  learning_rate: exp_0.1", "learning_rate"),
        (CLEAN + "  env_wrapper: gymnasium.wrappers.ClipRewad", "ClipRewad"),
        (CLEAN + "  seed: 3", "--seed"),
        (CLEAN.replace("0.01", "0,01"), "contamination must be a number"),
        (CLEAN.replace("0.01", "2"), "contamination"),
        (CLEAN.replace("  n_timesteps: 1000\n", ""), "n_timesteps"),
        (CLEAN.replace("  ", "\t"), "own.yml"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        ("", "must hold 'FrozenLake-v1:'"),
    ],
)
def test_a_bad_config_is_answered_in_a_line(config, cause):
    assert cause in refusal(train, config)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("train --env Acrobot-v1", "no entry for Acrobot-v1"),
        ("train --env Taxi-v4 -params uncertainty_set:action", "needs quotes"),
        ("train --env Taxi-v4 -P -params rollout:'compiled' --env-kwargs fickle_passenger:True", "fickle_passenger"),
        ("train --env Taxi-v4 --trial-id 0", "--storage"),
        ("report nowhere", "not the folder of one zoo run"),
        ("sweep --env Taxi-v4 --contaminations 2", "contamination"),
        ("sweep --env Taxi-v4 --shift length=2", "no parameter 'length'"),
        ("sweep --env Taxi-v4 --shift action_slp=0.1", "action_slip"),
        ("sweep --env Taxi-v4 --algo robust_tdc --sets adjacent", "uncertainty_set"),
    ],
)
def test_bad_flags_are_answered_in_a_line(flags, cause):
    assert cause in refusal(main, flags.split())


def test_a_config_with_another_ending_is_answered_in_a_line():
    Path("own.YML").write_text(CLEAN)
    assert "Rename own.YML" in refusal(main, ["train", "--env", "FrozenLake-v1", "-conf", "own.YML"])


def test_without_the_extra_the_command_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "rl_zoo3", None)
    assert 'pip install ".[zoo]"' in refusal(main, ["train"])


def test_on_resuming_a_setting_takes_effect_or_is_refused():
    main(["train", "--env", "CartPole-v1", "-n", "100"])
    resume = "train --env CartPole-v1 -n 100 -i logs/robust_q/CartPole-v1_1/CartPole-v1.zip -params"
    main(f"{resume} learning_rate:None".split())
    assert RobustQLearning.load("logs/robust_q/CartPole-v1_2/CartPole-v1.zip").learning_rate is None
    assert "policy_kwargs cannot change" in refusal(main, f"{resume} policy_kwargs:dict(bins=4)".split())


STRICT = """
import gymnasium as gym, numpy as np

class Strict(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.mask = np.eye(2, dtype=bool)[self.np_random.integers(2)]
        return np.zeros(1, np.float32), {"action_mask": self.mask}

    def step(self, action):
        assert self.mask[action]
        return np.zeros(1, np.float32), 1.0, True, False, {"action_mask": self.mask}

class Offering(Strict):
    def action_masks(self):
        return self.mask

gym.register("Strict-v0", Strict, max_episode_steps=5)
gym.register("Offering-v0", Offering, max_episode_steps=5)
"""


@pytest.mark.parametrize(
    ("algo", "env_id", "entry"),
    [
        ("robust_tdc", "Offering-v0", ""),
        ("robust_q", "Strict-v0", "use_masking: true"),
        ("robust_dqn", "Offering-v0", ""),
        ("robust_dqn", "Strict-v0", "use_masking: true"),
    ],
)
def test_the_zoo_passes_masks_where_none_can_be_remembered(algo, env_id, entry, capsys):
    Path("strict_envs.py").write_text(STRICT)
    Path("own.yml").write_text(f"{env_id}: {{n_timesteps: 40, {entry}}}")
    shared = f"--algo {algo} --env {env_id} --gym-packages strict_envs"
    main(f"train {shared} -conf own.yml --eval-freq 20 --eval-episodes 20".split())
    main(f"enjoy {shared} --no-render -n 30".split())
    main(f"train {shared} -conf own.yml -optimize --n-trials 1 --no-optim-plots --eval-episodes 20".split())
    printed = capsys.readouterr().out
    assert "Mean reward: 1.00" in printed
    assert "Value:  1.0" in printed


def test_enjoy_passes_info_masks_from_subprocesses_and_allocates_no_replay_buffer(monkeypatch):
    Path("own.yml").write_text("Taxi-v4: {n_timesteps: 4, use_masking: true, buffer_size: 5000}")
    main(["train", "--algo", "robust_dqn", "--env", "Taxi-v4", "-conf", "own.yml", "--eval-freq", "-1"])
    seen, predict, taxi = [], RobustDQN.predict, gym.make("Taxi-v4").unwrapped

    def watched(model, states, **named):
        seen.append(
            (model.replay_buffer.buffer_size, (named["action_masks"] == [*map(taxi.action_mask, states)]).all())
        )
        return predict(model, states, **named)

    monkeypatch.setattr(RobustDQN, "predict", watched)
    monkeypatch.setattr(ExperimentManager, "default_vec_env_cls", partial(SubprocVecEnv, start_method="fork"))
    main(["enjoy", "--algo", "robust_dqn", "--env", "Taxi-v4", "--no-render", "-n", "210", "--n-envs", "2"])
    assert seen == [(1, True)] * 210


def test_a_flag_that_switches_to_a_ball_drops_the_configs_contamination():
    main(["train", "--env", "FrozenLake-v1", "-n", "100", "-params", "uncertainty_set:'cvar'", "radius:0.2"])
    model = RobustQLearning.load("logs/robust_q/FrozenLake-v1_1/FrozenLake-v1.zip")
    assert (model.uncertainty_set, model.radius, model.contamination) == ("cvar", 0.2, None)


def test_enjoying_an_environment_that_is_not_registered_names_the_flag():
    Path("logs/robust_q/Mine-v0_1").mkdir(parents=True)
    Path("logs/robust_q/Mine-v0_1/Mine-v0.zip").touch()
    assert "--gym-packages" in refusal(main, ["enjoy", "--env", "Mine-v0"])


def test_episodes_that_are_cut_short_are_counted_beside_the_scores(capsys):
    Path("own.yml").write_text("CliffWalking-v1: {n_timesteps: 1}")
    shared, shift = "--env CliffWalking-v1 -conf own.yml", "--shift action_slip=0 --eval-episodes 2"
    main(f"train {shared} --eval-freq -1 --seed 0".split())
    main(f"report logs/robust_q/CliffWalking-v1_1 {shift} --max-episode-steps 7 -o out".split())
    assert all(words in Path("out/report.txt").read_text() for words in ("0: -7\n", "2 episodes were cut short"))
    for _ in ("trained", "kept"):
        capsys.readouterr()
        # It plays two episodes at the level, and two with no shift.
        main(f"sweep {shared} {shift} --seeds 0 --contaminations 0 --n-jobs 1".split())
        assert "4 episodes were cut short" in capsys.readouterr().out


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_an_algorithm_takes_what_its_search_space_suggests(algo):
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
    for _ in range(4):
        suggested = SAMPLERS[algo](study.ask())
        assert tiny(ALGORITHMS[algo], **suggested).learn(20).num_timesteps == 20


def test_a_python_config_that_holds_the_class_gets_the_shared_adversary():
    register()
    wrapper = {DomainRandomization: {"ranges": {"length": (0.5, 1)}, "adversary": 0.5}}
    manager = RobustExperimentManager(argparse.Namespace(), "robust_q", "CartPole-v1", "", verbose=0)
    _, callbacks = manager.untrained_model({"policy": "TabularPolicy", "n_timesteps": 1, "env_wrapper": [wrapper]})
    assert [type(each) for each in callbacks] == [SharedAdversaryCallback]
