"""The manager's and the worker's networks."""

from typing import Any, NamedTuple, TypeVar

import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.common.utils import get_device
from torch import Tensor, nn
from torch.nn import functional as F

from sb3_ext.common.arguments import require_between, require_integers
from sb3_ext.feudal import losses, migrate
from sb3_ext.onpolicy.recurrence import advance, lasting_lstm, unroll, with_start_flag
from sb3_ext.onpolicy.stateful_policy import State, StatefulPolicy, Step

SelfPolicy = TypeVar("SelfPolicy", bound="FeudalPolicy")


class FeudalState(NamedTuple):
    """The first four are (envs, horizon, goal_dim), oldest first.

    The dilated LSTM continues from its oldest state and appends the new one, so each environment has its own clock.
    """

    goals: Tensor
    latents: Tensor
    manager_hidden: Tensor
    manager_cell: Tensor
    worker_hidden: Tensor
    worker_cell: Tensor
    age: Tensor


class Outputs(NamedTuple):
    """``values`` has three columns: the worker's return, its intrinsic return and the manager's return.

    :param goal_effect: (batch, action parameters) what the goals' change from ``earlier_sums`` does to the worker's logits, or
        to its means in units of their deviations. Only the goals get its gradient.
    """

    distribution: Distribution
    goals: Tensor
    values: Tensor
    goal_effect: Tensor | None = None


def _append(history: Tensor, newest: Tensor) -> Tensor:
    return th.cat([history[:, 1:], newest[:, None]], 1)


class FeudalPolicy(StatefulPolicy):
    """
    :param horizon: c: the steps that a goal looks ahead, and the dilation of the manager's LSTM.
    :param goal_dim: d: the size of the manager's state space.
    :param embedding_dim: k: the size of the goals' embedding, through which alone the worker acts.
    :param lstm_hidden_size: The size of the worker's LSTM, and of the encoding that both levels share.
    :param random_goal_prob: The chance that a goal is replaced by a random one, unless acting deterministically.
    :param memory_span: The steps that the slowest cells of the manager's LSTM remember before any training.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        horizon: int = 10,
        goal_dim: int = 32,
        embedding_dim: int = 16,
        lstm_hidden_size: int = 64,
        random_goal_prob: float = 0.02,
        log_std_init: float = 0.0,
        memory_span: int = 10_000,
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault("net_arch", [64])
        super().__init__(observation_space, action_space, **kwargs)
        self.horizon, self.goal_dim, self.embedding_dim = horizon, goal_dim, embedding_dim
        self.lstm_hidden_size, self.random_goal_prob, self.memory_span = lstm_hidden_size, random_goal_prob, memory_span
        sizes = ("horizon", "goal_dim", "embedding_dim", "lstm_hidden_size", "memory_span")
        require_integers(self, 1, *sizes)
        require_between("random_goal_prob", random_goal_prob, 0, 1)
        n_features, width = self.features_extractor.features_dim, lstm_hidden_size
        self.encoder = nn.Sequential(self._mlp(n_features, width, 2**0.5), self.activation_fn())
        self.manager_space = nn.Sequential(self._mlp(width, goal_dim, 2**0.5, []), nn.ReLU())
        self.manager_lstm = lasting_lstm(goal_dim, goal_dim, memory_span / horizon)
        # Without the LSTMs beneath them, the critics need a layer more of their own.
        critic_arch = [*self.net_arch, width]
        # The critics start at 0, or both levels would chase their noise until the first sparse reward.
        self.manager_critic = self._mlp(n_features, 1, 0, critic_arch)
        # With a long memory of its own, the worker would not need the goals, and would learn less steadily.
        self.worker_lstm = lasting_lstm(width, width, 2)
        self.action_embeddings = self._mlp(width, self.n_action_parameters * embedding_dim, 0.1, [])
        self.goal_embedding = nn.Linear(goal_dim, embedding_dim, bias=False)
        nn.init.orthogonal_(self.goal_embedding.weight)
        self.worker_critic = self._mlp(n_features, 2, 0, critic_arch)
        is_box = isinstance(action_space, spaces.Box)
        self.log_std = nn.Parameter(th.full((self.n_action_parameters,), float(log_std_init))) if is_box else None
        own = {name: getattr(self, name) for name in (*sizes, "random_goal_prob")}
        self._finish(lr_schedule, log_std_init=log_std_init, **own)

    @classmethod
    def load(cls: type[SelfPolicy], path: str, device: th.device | str = "auto") -> SelfPolicy:
        """As in SB3, for a policy that was saved alone."""
        saved = th.load(path, map_location=get_device(device), weights_only=False)
        policy = cls(**migrate.present_arguments(saved["data"]))
        policy.load_state_dict(migrate.present_weights(saved["state_dict"], policy))
        return policy.to(get_device(device))

    def initial_state(self, n_envs: int) -> State:
        shapes = [(self.horizon, self.goal_dim)] * 4 + [(self.lstm_hidden_size,)] * 2
        return *(th.zeros(n_envs, *s, device=self.device) for s in shapes), th.zeros(n_envs, dtype=th.long, device=self.device)

    def _heads(self, features: Tensor, worker_hidden: Tensor, goal_sum: Tensor) -> tuple[Distribution, Tensor]:
        # The manager learns from its own objective alone, or its goals would be just another hidden layer of the worker.
        goal_mean = goal_sum.detach() / self.horizon
        embeddings = self.action_embeddings(worker_hidden).unflatten(1, (-1, self.embedding_dim))
        parameters = (embeddings * self.goal_embedding(goal_mean)[:, None]).sum(2)
        # The critics see no memory: it follows the agent's own actions, and fitting it steers the agent at random for as long
        # as the reward tells it nothing.
        values = th.cat([self.worker_critic(features), self.manager_critic(features)], 1)
        return self.distribution(parameters, self.log_std), values

    def step(self, obs: PyTorchObs, state: State, deterministic: bool = False, goal: Tensor | None = None) -> Step:
        """:param goal: (envs, goal_dim) goals to hand the worker in place of the manager's."""
        last = FeudalState(*state)
        features = self.features(obs)
        encoded = self.encoder(features)
        latent = self.manager_space(encoded)
        hidden, cell = advance(
            self.manager_lstm, with_start_flag(latent, last.age), last.manager_hidden[:, 0], last.manager_cell[:, 0]
        )
        manager_hidden = _append(last.manager_hidden, hidden)
        manager_sum = manager_hidden.sum(1)
        own_goal = F.normalize(manager_sum, dim=1)
        goal = own_goal if goal is None else goal
        if not deterministic and self.random_goal_prob > 0:
            is_random = th.rand(len(goal), 1, device=self.device) < self.random_goal_prob
            goal = th.where(is_random, F.normalize(th.randn_like(goal), dim=1), goal)
        goals = _append(last.goals, goal)
        worker = advance(self.worker_lstm, with_start_flag(encoded, last.age), last.worker_hidden, last.worker_cell)

        goal_sum = goals.sum(1)
        distribution, values = self._heads(features, worker[0], goal_sum)
        actions = distribution.get_actions(deterministic)
        record = {"log_prob": distribution.log_prob(actions), "value": values[:, 0], "values": values, "age": last.age}
        record |= {"latent": latent, "goal": goal, "own_goal": own_goal, "goal_sum": goal_sum}
        manager = _append(last.latents, latent), manager_hidden, _append(last.manager_cell, cell)
        return Step(actions, (goals, *manager, *worker, last.age + 1), record)

    def replay(
        self,
        obs: PyTorchObs,
        state: State,
        ages: Tensor,
        goal_sums: Tensor | None = None,
        imposed: Tensor | None = None,
        earlier_sums: Tensor | None = None,
    ) -> Outputs:
        """What ``step`` gives along (steps, envs) sequences.

        :param obs: With its first two axes flattened, as are the results.
        :param goal_sums: The sums of recent goals that the worker follows. By default, they come from the present manager.
        :param imposed: Goals that take the place of the manager's wherever they are not 0.
        :param earlier_sums: Sums of goals to compare the present ones with.
        """
        first = FeudalState(*state)
        features = self.features(obs)
        encoded = self.encoder(features).unflatten(0, ages.shape)
        history, cells = first.manager_hidden.transpose(0, 1), first.manager_cell.transpose(0, 1)
        manager_hidden = unroll(self.manager_lstm, with_start_flag(self.manager_space(encoded), ages), ages, history, cells)
        manager_sum = losses.pooled(history, manager_hidden, ages).flatten(0, 1)
        own_goals = F.normalize(manager_sum, dim=1)
        if goal_sums is None:
            goals = own_goals.unflatten(0, ages.shape)
            goals = goals if imposed is None else th.where(imposed.any(2, keepdim=True), imposed, goals)
            goal_sums = losses.pooled(first.goals.transpose(0, 1), goals, ages)
        worker_hidden = unroll(
            self.worker_lstm, with_start_flag(encoded, ages), ages, first.worker_hidden[None], first.worker_cell[None]
        )
        distribution, values = self._heads(features, worker_hidden.flatten(0, 1), goal_sums.flatten(0, 1))
        if earlier_sums is None:
            return Outputs(distribution, own_goals, values)
        effect = self._goal_effect(worker_hidden.flatten(0, 1), (goal_sums - earlier_sums).flatten(0, 1))
        return Outputs(distribution, own_goals, values, effect)

    def _goal_effect(self, worker_hidden: Tensor, change: Tensor) -> Tensor:
        with th.no_grad():
            embeddings = self.action_embeddings(worker_hidden).unflatten(1, (-1, self.embedding_dim))
        effect = (embeddings * F.linear(change / self.horizon, self.goal_embedding.weight.detach())[:, None]).sum(2)
        return effect if self.log_std is None else effect / self.log_std.detach().exp()


class FeudalCnnPolicy(FeudalPolicy):
    """``FeudalPolicy`` for images."""

    default_extractor = NatureCNN
