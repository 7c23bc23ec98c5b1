"""An actor that sees the last few steps, and a critic that may also see the episode's draw of parameters."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, preprocess_obs
from stable_baselines3.common.torch_layers import CombinedExtractor, MlpExtractor
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule

State = tuple[np.ndarray, ...]


def action_scales(space: spaces.Space) -> np.ndarray:
    """What a history divides each action by, so that it lies in [-1, 1]. Discrete actions are one-hot, and have 1."""
    if not isinstance(space, spaces.Box):
        return np.ones(get_flattened_obs_dim(space), dtype=np.float32)
    largest = np.maximum(abs(space.low), abs(space.high)).ravel()
    return np.where(largest > 0, largest, 1).astype(np.float32)


def clipped(policy: ActorCriticPolicy, actions: np.ndarray) -> np.ndarray:
    """A policy's actions as the environment gets them."""
    space = policy.action_space
    if not isinstance(space, spaces.Box):
        return actions
    return policy.unscale_action(actions) if policy.squash_output else np.clip(actions, space.low, space.high)


class _SplitExtractor(MlpExtractor):
    """The actor is given only the first entries of a row."""

    def __init__(self, actor_width: int, row_width: int, **settings: Any) -> None:
        super().__init__(row_width, **settings)
        actor = MlpExtractor(actor_width, **settings)
        self.policy_net, self.latent_dim_pi, self.actor_width = actor.policy_net, actor.latent_dim_pi, actor_width

    def forward_actor(self, features: th.Tensor) -> th.Tensor:
        return self.policy_net(features[:, : self.actor_width])


class HistoryPolicy(ActorCriticPolicy):
    """
    The policy of a RobustPPO with ``history`` or ``privileged_critic``.

    ``predict`` takes observations. ``forward``, ``evaluate_actions``, ``get_distribution`` and ``predict_values`` take
    rows: the observation, the earlier observations, the earlier actions, each from the latest back, and last the draw.

    :param observation_space: That of one observation.
    :param action_space: That of one action.
    :param lr_schedule: The step size.
    :param history: The number of earlier steps in a row.
    :param n_ranges: The length of the draw.
    :param is_adversary: Whether the actor sees the draw too.
    :param settings: The other arguments of SB3's ``ActorCriticPolicy``.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        history: int = 0,
        n_ranges: int = 0,
        is_adversary: bool = False,
        **settings: Any,
    ) -> None:
        self.history, self.n_ranges, self.is_adversary = history, n_ranges, is_adversary
        if isinstance(observation_space, spaces.Dict):
            settings["features_extractor_class"] = CombinedExtractor
        super().__init__(observation_space, action_space, lr_schedule, **settings)
        self.register_buffer("action_scales", th.tensor(action_scales(action_space)), persistent=False)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = {"history": self.history, "n_ranges": self.n_ranges, "is_adversary": self.is_adversary}
        return super()._get_constructor_parameters() | own

    def _build_mlp_extractor(self) -> None:
        self.past_width = self.history * (self.features_dim + len(action_scales(self.action_space)))
        self.row_width = self.features_dim + self.past_width + self.n_ranges
        actor_width = self.row_width if self.is_adversary else self.row_width - self.n_ranges
        self.mlp_extractor = _SplitExtractor(
            actor_width, self.row_width, net_arch=self.net_arch, activation_fn=self.activation_fn, device=self.device
        )

    def take_ranges(self, places: list[int | None]) -> None:
        """
        See other ranges from now on, and keep what has been learned.

        :param places: For each, its place among those seen so far, or None if it is new.
        """
        first = self.row_width - self.n_ranges
        self.n_ranges = len(places)
        self.row_width = first + len(places)
        layers = [[*self.mlp_extractor.value_net, self.value_net][0]]
        if self.is_adversary:
            layers.append([*self.mlp_extractor.policy_net, self.action_net][0])
            self.mlp_extractor.actor_width = self.row_width
        for layer in layers:
            columns = [*range(first), *(-1 if place is None else first + place for place in places)]
            weights = th.nn.functional.pad(layer.weight.detach(), (0, 1))[:, columns]
            self.optimizer.state.pop(layer.weight, None)
            layer.weight.grad = None
            layer.weight.data = weights.contiguous()
            layer.in_features = self.row_width

    def first_rows(self, observations: PyTorchObs) -> th.Tensor:
        """
        Before an episode's start stand its first observation, and actions of zero.

        :param observations: A batch.
        :return: The rows of episodes that start there, with a draw in the middle of each range.
        """
        features = self.features_extractor(preprocess_obs(observations, self.observation_space))
        repeated = th.cat([features] * (self.history + 1), dim=1)
        return th.nn.functional.pad(repeated, (0, self.row_width - repeated.shape[1]))

    def recall(self, observations: PyTorchObs, past: th.Tensor, is_start: th.Tensor) -> th.Tensor:
        """
        Put observations before their past.

        :param observations: A batch.
        :param past: What :meth:`remember` gave on the step before.
        :param is_start: For each, whether an episode starts.
        :return: The rows, without the draw.
        """
        first = self.first_rows(observations)
        features, first_past = first[:, : self.features_dim], first[:, self.features_dim :][:, : self.past_width]
        return th.cat([features, th.where(is_start[:, None], first_past, past)], dim=1)

    def remember(self, rows: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """
        Move the past on by one step.

        :param rows: What the actions were chosen from.
        :param actions: The agent's own. They are remembered as clipped.
        :return: The past of the next step.
        """
        flat = actions.reshape(rows.shape[0], -1)
        if isinstance(self.action_space, spaces.Box):
            low, high = (flat.new_tensor(end.ravel()) for end in (self.action_space.low, self.action_space.high))
            flat = low + 0.5 * (flat + 1.0) * (high - low) if self.squash_output else flat
            flat = th.minimum(th.maximum(flat, low), high)
        elif not isinstance(self.action_space, spaces.MultiBinary):
            flat = preprocess_obs(flat, self.action_space).flatten(1)  # type: ignore[union-attr]
        observations = rows[:, : self.history * self.features_dim]
        earlier_actions = rows[:, (self.history + 1) * self.features_dim :]
        past = th.cat([observations, flat.float() / self.get_buffer("action_scales"), earlier_actions], dim=1)
        return past[:, : self.past_width]

    def act(
        self, observations: PyTorchObs, state: th.Tensor, episode_start: th.Tensor, deterministic: bool = True
    ) -> tuple[th.Tensor, th.Tensor]:
        """
        ``predict``, on tensors.

        :param observations: A batch.
        :param state: A 1 and then the past, or zeros at first.
        :param episode_start: For each, whether an episode starts.
        :param deterministic: Whether to take the most likely actions.
        :return: The actions before clipping, and the next state.
        """
        rows = self.recall(observations, state[:, 1:], episode_start | (state[:, 0] == 0))
        actions = self.get_distribution(rows).get_actions(deterministic)
        return actions, th.cat([th.ones_like(state[:, :1]), self.remember(rows, actions)], dim=1)

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        """Only without a history."""
        return self.get_distribution(self.first_rows(observation)).get_actions(deterministic)

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: State | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, State | None]:
        """
        Choose an action.

        :param observation: One observation, or a batch.
        :param state: What the last call returned. None starts an episode.
        :param episode_start: For each observation, whether it is the first of an episode.
        :param deterministic: Whether to take the most likely action.
        :return: The action or the actions, and the state for the next call.
        """
        if not self.history:
            return super().predict(observation, state, episode_start, deterministic)
        self.set_training_mode(False)
        observations, is_batch = self.obs_to_tensor(observation)
        n_rows = len(next(iter(observations.values())) if isinstance(observations, dict) else observations)
        memory, starts = self._checked_memory(state, episode_start, n_rows)
        with th.no_grad():
            chosen, memory = self.act(observations, memory, starts, deterministic)
        actions = clipped(self, chosen.cpu().numpy().reshape(-1, *self.action_space.shape or ()))
        return actions if is_batch else actions.squeeze(axis=0), (memory.cpu().numpy(),)

    def _checked_memory(self, state: State | None, episode_start: Any, n_rows: int) -> tuple[th.Tensor, th.Tensor]:
        shape = (n_rows, 1 + self.past_width)
        if state is None and (episode_start is None or not np.all(episode_start)):
            raise ValueError(
                f"With history={self.history}, predict needs the state that its last call returned: action, state = "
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

    def extract_features(self, obs: Any, features_extractor: Any = None) -> Any:
        """
        :param obs: Rows, which need no more work.
        :param features_extractor: Ignored.
        :return: The features of the actor and the critic.
        """
        return obs if self.share_features_extractor else (obs, obs)

    def get_distribution(self, obs: Any) -> Distribution:
        """
        :param obs: Rows. The agent's may end before the draw.
        :return: The distribution of the actions.
        """
        return self._get_action_dist_from_latent(self.mlp_extractor.forward_actor(obs))

    def predict_values(self, obs: Any) -> th.Tensor:
        """
        :param obs: Rows.
        :return: Their values.
        """
        if obs.shape[1:] != (self.row_width,):
            raise ValueError(f"The critic takes rows of {self.row_width} entries, with any history and draw.")
        return self.value_net(self.mlp_extractor.forward_critic(obs))
