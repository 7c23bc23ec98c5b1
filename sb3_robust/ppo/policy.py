"""RobustPPO's own policy. It scales for itself, its actor may remember, and its critic may see more."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, preprocess_obs
from stable_baselines3.common.torch_layers import CombinedExtractor, MlpExtractor
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import nn

from sb3_robust.ppo.memory import Memory
from sb3_robust.ppo.scaling import ActionScaling, InputScaling, RewardScaling

State = tuple[np.ndarray, ...]
Parts = dict[str | None, spaces.Space]
"""A Dict's spaces by their keys. Any other space has the key None."""


def actions_for_env(policy: ActorCriticPolicy, actions: th.Tensor) -> np.ndarray:
    """What any policy's ``forward`` gave, as the environment gets it."""
    space = policy.action_space
    if not isinstance(space, spaces.Box):
        return actions.cpu().numpy()
    if policy.squash_output:
        return policy.unscale_action(actions.cpu().numpy())
    if isinstance(policy, HistoryPolicy):
        actions = policy.in_own_units(actions)
    return np.clip(actions.cpu().numpy(), space.low, space.high)


def _features_of(observations: PyTorchObs, parts: Parts) -> list[th.Tensor]:
    features = []
    for key, space in parts.items():
        part: PyTorchObs
        if isinstance(observations, dict) and key is not None:
            part = observations[key]
        else:
            part = observations
        encoded = preprocess_obs(part, space)
        assert isinstance(encoded, th.Tensor)
        features.append(encoded.reshape(encoded.shape[0], -1))
    return features


def _width_of(parts: Parts) -> int:
    return sum(int(get_flattened_obs_dim(space)) for space in parts.values())


class _SplitExtractor(MlpExtractor):
    """The actor is given only the first entries of a row."""

    def __init__(self, actor_width: int, row_width: int, **settings: Any) -> None:
        super().__init__(row_width, **settings)
        actor = MlpExtractor(actor_width, **settings)
        self.policy_net = actor.policy_net
        self.latent_dim_pi = actor.latent_dim_pi
        self.actor_width = actor_width

    def forward_actor(self, features: th.Tensor) -> th.Tensor:
        return self.policy_net(features[:, : self.actor_width])


class HistoryPolicy(ActorCriticPolicy):
    """
    The policy of a RobustPPO with ``normalize``, a memory or a privileged critic.

    ``predict`` takes raw observations, and gives the environment's own actions. With a memory or a privileged critic,
    ``forward``, ``evaluate_actions``, ``get_distribution`` and ``predict_values`` take rows in place of observations:
    the raw observation, the memory, the critic's own keys, and last the draw. They work in the actor's units of
    action, and in scaled rewards.

    :param observation_space: That of one observation.
    :param action_space: That of one action.
    :param lr_schedule: The step size.
    :param history: The number of earlier steps in a row.
    :param n_ranges: The length of the draw.
    :param is_adversary: Whether the actor sees all that the critic does.
    :param traces: The spans of the running means in a row.
    :param keeps_changes: Whether the history holds changes of the observation, and not whole observations.
    :param critic_keys: The parts of a Dict observation that the actor does not see.
    :param takes_rows: Whether the methods named above do.
    :param normalize: Whether it scales its inputs, its rewards and its actions.
    :param scaled_keys: The parts of the observation that arrive as z-scores. None is the whole.
    :param settings: The other arguments of SB3's ``ActorCriticPolicy``.
    """

    mlp_extractor: _SplitExtractor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        history: int = 0,
        n_ranges: int = 0,
        is_adversary: bool = False,
        *,
        traces: Sequence[float] = (),
        keeps_changes: bool = False,
        critic_keys: Collection[str] = (),
        takes_rows: bool = True,
        normalize: bool = False,
        scaled_keys: Collection[str | None] = (),
        **settings: Any,
    ) -> None:
        self.history = history
        self.n_ranges = n_ranges
        self.is_adversary = is_adversary
        self.critic_keys = list(critic_keys)
        self.takes_rows = takes_rows
        self.normalize = normalize
        self.scaled_keys = list(scaled_keys)
        parts: Parts = {None: observation_space}
        if isinstance(observation_space, spaces.Dict):
            settings["features_extractor_class"] = CombinedExtractor
            parts = dict(observation_space.items())
        self._actor_parts = {key: part for key, part in parts.items() if key not in critic_keys}
        self._critic_parts = {key: part for key, part in parts.items() if key in critic_keys}
        n_action_features = int(get_flattened_obs_dim(action_space))
        self.memory = Memory(_width_of(self._actor_parts), n_action_features, history, tuple(traces), keeps_changes)
        super().__init__(observation_space, action_space, lr_schedule, **settings)

        self.input_scaling = InputScaling(self._scaled_inputs()) if normalize else None
        self.reward_scaling = RewardScaling() if normalize else None
        self.action_scaling = None
        if isinstance(action_space, spaces.Box):
            self.action_scaling = ActionScaling(action_space, normalize or self.squash_output, keeps_changes)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = ("history", "n_ranges", "is_adversary", "critic_keys", "takes_rows", "normalize", "scaled_keys")
        own = {name: getattr(self, name) for name in names}
        own |= {"traces": self.memory.spans, "keeps_changes": self.memory.keeps_changes}
        return super()._get_constructor_parameters() | own

    def _scaled_inputs(self) -> np.ndarray:
        """For each entry of a row before the draw. One-hot codes and z-scores stay as they are."""

        def flags(parts: Parts) -> list[bool]:
            found = []
            for key, space in parts.items():
                found += [isinstance(space, spaces.Box) and key not in self.scaled_keys] * _width_of({key: space})
            return found

        return np.array(flags(self._actor_parts) + [True] * self.past_width + flags(self._critic_parts))

    def _build_mlp_extractor(self) -> None:
        self.past_width = self.memory.width
        self.row_width = self.features_dim + self.past_width + self.n_ranges
        if self.is_adversary:
            actor_width = self.row_width
        else:
            actor_width = self.memory.n_features + self.past_width
        self.mlp_extractor = _SplitExtractor(
            actor_width, self.row_width, net_arch=self.net_arch, activation_fn=self.activation_fn, device=self.device
        )

    @property
    def actor_space(self) -> spaces.Space:
        """:return: The observation space without the keys that only the critic sees."""
        if not self.critic_keys:
            return self.observation_space
        return spaces.Dict([(str(key), part) for key, part in self._actor_parts.items()])

    def first_layers(self) -> list[nn.Linear]:
        """Of the critic and of the actor."""
        critic = next(iter(self.mlp_extractor.value_net), self.value_net)
        actor = next(iter(self.mlp_extractor.policy_net), self.action_net)
        return [layer for layer in (critic, actor) if isinstance(layer, nn.Linear)]

    def take_ranges(self, places: list[int | None]) -> None:
        """
        See other ranges from now on, and keep what has been learned.

        :param places: For each, its place among those seen so far, or None if it is new. A new one has weights of 0.
        """
        first = self.row_width - self.n_ranges
        self.n_ranges = len(places)
        self.row_width = first + len(places)
        layers = self.first_layers()[:1]
        if self.is_adversary:
            layers = self.first_layers()
            self.mlp_extractor.actor_width = self.row_width
        columns = list(range(first))
        for place in places:
            columns.append(-1 if place is None else first + place)
        for layer in layers:
            state = self.optimizer.state.get(layer.weight, {})
            for tensor in (layer.weight, *state.values()):
                if isinstance(tensor, th.Tensor) and tensor.ndim == 2:
                    tensor.grad = None
                    tensor.data = th.nn.functional.pad(tensor.detach(), (0, 1))[:, columns].contiguous()
            layer.in_features = self.row_width

    def features_of(self, observations: PyTorchObs) -> th.Tensor:
        """
        :param observations: A batch.
        :return: What the actor sees of them, flat and not yet scaled.
        """
        return th.cat(_features_of(observations, self._actor_parts), dim=1)

    def with_privileged(self, rows: th.Tensor, observations: PyTorchObs, draws: th.Tensor) -> th.Tensor:
        """
        :param rows: The actor's.
        :param observations: Those that they were made from.
        :param draws: The episodes' positions in the ranges.
        :return: The critic's rows.
        """
        return th.cat([rows, *_features_of(observations, self._critic_parts), draws], dim=1)

    def first_rows(self, observations: PyTorchObs) -> th.Tensor:
        """
        :param observations: A batch.
        :return: The rows of episodes that start there, with a draw in the middle of each range.
        """
        features = self.features_of(observations)
        rows = th.cat([features, self.memory.at_start(features)], dim=1)
        return self.with_privileged(rows, observations, rows.new_zeros((len(rows), self.n_ranges)))

    def recall(self, observations: PyTorchObs, past: th.Tensor, is_start: th.Tensor) -> th.Tensor:
        """
        Put observations before their past.

        :param observations: A batch.
        :param past: What :meth:`remember` gave on the step before.
        :param is_start: For each, whether an episode starts.
        :return: The actor's rows.
        """
        features = self.features_of(observations)
        going_on = self.memory.after_observation(features, past)
        return th.cat([features, th.where(is_start[:, None], self.memory.at_start(features), going_on)], dim=1)

    def remember(self, rows: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """
        Move the past on by one step.

        :param rows: What the actions were chosen from.
        :param actions: The agent's own, in the actor's units. They are remembered as clipped.
        :return: The past of the next step.
        """
        flat = actions.reshape(rows.shape[0], -1)
        if self.action_scaling is not None:
            flat = self.action_scaling.for_memory(flat)
        elif not isinstance(self.action_space, spaces.MultiBinary):
            [flat] = _features_of(flat, {None: self.action_space})
        n_features = self.memory.n_features
        return self.memory.after_action(rows[:, :n_features], rows[:, n_features:], flat.float())

    def in_own_units(self, actions: th.Tensor) -> th.Tensor:
        """
        :param actions: In the actor's units.
        :return: Them in the environment's units. Squashed ones are left to SB3, which rescales them.
        """
        if self.action_scaling is None or self.squash_output:
            return actions
        return self.action_scaling.for_env(actions.reshape(actions.shape[0], -1)).reshape(actions.shape)

    def act(
        self, observations: PyTorchObs, state: th.Tensor, episode_start: th.Tensor, deterministic: bool = True
    ) -> tuple[th.Tensor, th.Tensor]:
        """
        ``predict``, on tensors.

        :param observations: A batch.
        :param state: A 1 and then the past, or zeros at first.
        :param episode_start: For each, whether an episode starts.
        :param deterministic: Whether to take the most likely actions.
        :return: The actions in the environment's units, and the next state.
        """
        rows = self.recall(observations, state[:, 1:], episode_start | (state[:, 0] == 0))
        actions = self._distribution_of(rows).get_actions(deterministic)
        next_state = th.cat([th.ones_like(state[:, :1]), self.remember(rows, actions)], dim=1)
        return self.in_own_units(actions), next_state

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        """As at the start of an episode."""
        features = self.features_of(observation)
        rows = th.cat([features, self.memory.at_start(features)], dim=1)
        return self.in_own_units(self._distribution_of(rows).get_actions(deterministic))

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: State | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, State | None]:
        """
        Choose an action.

        :param observation: One observation, or a batch. It need not hold the keys that only the critic sees.
        :param state: What the last call returned. None starts an episode.
        :param episode_start: For each observation, whether it is the first of an episode.
        :param deterministic: Whether to take the most likely action.
        :return: The action or the actions, and the state for the next call.
        """
        if isinstance(observation, dict):
            observation = {key: part for key, part in observation.items() if key not in self.critic_keys}
        if not self.past_width:
            return super().predict(observation, state, episode_start, deterministic)
        self.set_training_mode(False)
        observations, is_batch = self.obs_to_tensor(observation)
        if isinstance(observations, dict):
            first_part = next(iter(observations.values()))
        else:
            first_part = observations
        memory, starts = self._checked_memory(state, episode_start, len(first_part))
        with th.no_grad():
            chosen, memory = self.act(observations, memory, starts, deterministic)
        space = self.action_space
        actions = chosen.cpu().numpy().reshape(-1, *space.shape or ())
        if isinstance(space, spaces.Box) and self.squash_output:
            actions = self.unscale_action(actions)
        elif isinstance(space, spaces.Box):
            actions = np.clip(actions, space.low, space.high)
        if not is_batch:
            actions = actions.squeeze(axis=0)
        return actions, (memory.cpu().numpy(),)

    def _checked_memory(
        self, state: State | None, episode_start: ArrayLike | None, n_rows: int
    ) -> tuple[th.Tensor, th.Tensor]:
        shape = (n_rows, 1 + self.past_width)
        if state is None and (episode_start is None or not np.all(episode_start)):
            raise ValueError(
                "This policy has a memory, so predict needs the state that its last call returned: action, state = "
                "model.predict(observation, state, episode_start). On the first call, pass episode_start=True."
            )
        memory = np.zeros(shape) if state is None else state[0]
        starts = np.ravel(False if episode_start is None else episode_start)
        if np.shape(memory) != shape or len(starts) not in (1, n_rows):
            raise ValueError(
                f"For {n_rows} observations, state must be as predict returned it for as many, a tuple of one array of "
                f"shape {shape}, and episode_start must have as many entries."
            )
        return th.tensor(memory, dtype=th.float32, device=self.device), th.tensor(starts != 0, device=self.device)

    def rows_of(self, obs: PyTorchObs) -> th.Tensor:
        """
        :param obs: What ``forward`` takes.
        :return: It as rows that are not yet scaled.
        """
        if not self.takes_rows:
            return self.features_of(obs)
        assert isinstance(obs, th.Tensor)
        return obs

    def _scaled(self, rows: th.Tensor) -> th.Tensor:
        if self.input_scaling is None:
            return rows
        return self.input_scaling(rows)

    def _distribution_of(self, rows: th.Tensor) -> Distribution:
        # The adversary may be asked without all that it sees in training.
        lacking = max(self.mlp_extractor.actor_width - rows.shape[1], 0)
        if lacking:
            inputs = th.nn.functional.pad(self._scaled(rows), (0, lacking))
        else:
            inputs = self._scaled(rows)
        return self._get_action_dist_from_latent(self.mlp_extractor.forward_actor(inputs))

    def values_of(self, rows: th.Tensor) -> th.Tensor:
        """
        :param rows: The critic's, not yet scaled.
        :return: Their values.
        """
        if rows.shape[1:] != (self.row_width,):
            raise ValueError(f"The critic takes rows of {self.row_width} entries, with any memory and draw.")
        return self.value_net(self.mlp_extractor.forward_critic(self._scaled(rows)))

    def extract_features(  # type: ignore[override]
        self, obs: PyTorchObs, features_extractor: object = None
    ) -> th.Tensor | tuple[th.Tensor, th.Tensor]:
        """
        :param obs: Observations, or rows.
        :param features_extractor: Ignored.
        :return: The scaled inputs of the actor and the critic.
        """
        inputs = self._scaled(self.rows_of(obs))
        if self.share_features_extractor:
            return inputs
        return (inputs, inputs)

    def get_distribution(self, obs: PyTorchObs) -> Distribution:
        """
        :param obs: Observations, or rows. The agent's may end before what only the critic sees.
        :return: The distribution of the actions, in the actor's units.
        """
        return self._distribution_of(self.rows_of(obs))

    def predict_values(self, obs: PyTorchObs) -> th.Tensor:
        """
        :param obs: Observations, or rows.
        :return: Their values, in scaled rewards.
        """
        return self.values_of(self.rows_of(obs))
