"""The networks of options, and two ways of choosing among them."""

import copy
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution, kl_divergence
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.common.utils import polyak_update
from torch import Tensor, nn

from sb3_ext.common.arguments import require_integers
from sb3_ext.common.losses import of_index
from sb3_ext.onpolicy.stateful_policy import State, StatefulPolicy, Step
from sb3_ext.option_critic import losses


class OptionPolicy(StatefulPolicy):
    """For each option: a policy over actions, a probability of stopping and a value.

    The state is the running option plus 1, and the hazard that it has run up.

    :param n_options: The number of options.
    """

    # Outputs of the upper network for each option: at least its termination logit.
    n_upper_outputs = 1

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        n_options: int = 4,
        log_std_init: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_space, action_space, **kwargs)
        self.n_options = n_options
        require_integers(self, 1, "n_options")
        n_features = self.features_extractor.features_dim
        self.actor = self._mlp(n_features, n_options * self.n_action_parameters, gain=0.01)
        self.upper = self._mlp(n_features, n_options * self.n_upper_outputs, gain=0.01)
        self.q_net = self._mlp(n_features, n_options)
        is_box = isinstance(action_space, spaces.Box)
        self.log_std = nn.Parameter(th.full((n_options, self.n_action_parameters), float(log_std_init))) if is_box else None
        self._finish(lr_schedule, n_options=n_options, log_std_init=log_std_init)

    def initial_state(self, n_envs: int) -> State:
        return th.zeros(n_envs, dtype=th.long, device=self.device), th.zeros(n_envs, device=self.device)

    def option_distribution(self, features: Tensor, option: Tensor) -> Distribution:
        parameters = of_index(self.actor(features).unflatten(1, (self.n_options, -1)), option)
        return self.distribution(parameters, None if self.log_std is None else self.log_std[option])

    def evaluate_options(self, features: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability of each action under every option, and their entropies, both (batch, options)."""
        parameters = self.actor(features).view(-1, self.n_action_parameters)
        distribution = self.distribution(parameters, None if self.log_std is None else self.log_std.repeat(len(features), 1))
        log_probs = distribution.log_prob(actions.repeat_interleave(self.n_options, 0))
        return log_probs.view(-1, self.n_options), distribution.entropy().view(-1, self.n_options)  # type: ignore[union-attr]

    def stop_logits(self, features: Tensor) -> Tensor:
        """(batch, options)"""
        return self.upper(features)[:, : self.n_options]

    def _go_on_or_choose(
        self, stop_logits: Tensor, choice: Tensor, state: State, deterministic: bool
    ) -> tuple[State, dict[str, Tensor]]:
        previous, hazard = state[0] - 1, state[1]
        stop_logit = of_index(stop_logits, previous)
        if deterministic:
            stops, hazard = losses.median_stop(stop_logit, hazard)
        else:
            stops = th.rand_like(stop_logit) < stop_logit.sigmoid()
        is_running = previous != losses.NO_OPTION
        option = th.where(is_running & ~stops, previous, choice)
        return (option + 1, hazard * is_running), {"option": option, "previous": previous, "stopped": stops & is_running}

    @th.no_grad()
    def divergence(self, obs: PyTorchObs) -> float:
        """The mean KL divergence between two different options' policies at these observations."""
        features = self.features(obs)
        options = th.arange(self.n_options, device=self.device)[:, None].expand(-1, len(features))
        policies = [copy.copy(self.option_distribution(features, option)) for option in options]
        table = th.stack([kl_divergence(p, q).reshape(len(features), -1).sum(1) for p in policies for q in policies], 1)
        return losses.mean_pairwise(table.unflatten(1, (self.n_options, -1))).item()


class OptionCriticPolicy(OptionPolicy):
    """Chooses the option of highest value plus ``choice_bias``. It also holds the target network."""

    choice_bias: Tensor

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_buffer("choice_bias", th.zeros(self.n_options))
        self.target = copy.deepcopy(self._critic()).requires_grad_(False).eval()

    def _critic(self) -> nn.ModuleList:
        return nn.ModuleList([self.features_extractor, self.q_net])

    def update_target(self, tau: float) -> None:
        critic = self._critic()
        polyak_update(critic.parameters(), self.target.parameters(), tau)
        for statistic, kept in zip(critic.buffers(), self.target.buffers(), strict=True):
            kept.copy_(statistic)

    def preferences(self, features: Tensor) -> Tensor:
        """(batch, options): what choices and terminations go by."""
        return self.q_net(features) + self.choice_bias

    def set_training_mode(self, mode: bool) -> None:
        super().set_training_mode(mode)
        self.target.eval()

    def target_q_values(self, obs: PyTorchObs) -> Tensor:
        extractor, q_net = self.target
        return q_net(self.extract_features(obs, extractor))  # type: ignore[arg-type]

    def step(self, obs: PyTorchObs, state: State, deterministic: bool = False, epsilon: float = 0.0) -> Step:
        features = self.features(obs)
        choice = self.preferences(features).argmax(1)
        if epsilon > 0:
            choice = th.where(
                th.rand(len(choice), device=self.device) < epsilon, th.randint_like(choice, self.n_options), choice
            )
        state, record = self._go_on_or_choose(self.stop_logits(features), choice, state, deterministic)
        return Step(self.option_distribution(features, record["option"]).get_actions(deterministic), state, record)


class OptionPPOPolicy(OptionPolicy):
    """Chooses options with a learned policy."""

    n_upper_outputs = 2

    def step(self, obs: PyTorchObs, state: State, deterministic: bool = False) -> Step:
        features = self.features(obs)
        stop_logits, choice_logits = self.upper(features).chunk(2, 1)
        choice = choice_logits.argmax(1) if deterministic else choice_logits.softmax(1).multinomial(1)[:, 0]
        state, record = self._go_on_or_choose(stop_logits, choice, state, deterministic)
        distribution, q_values = self.option_distribution(features, record["option"]), self.q_net(features)
        actions = distribution.get_actions(deterministic)
        record |= {
            "log_prob": distribution.log_prob(actions),
            "value": of_index(q_values, record["option"]),
            "q_values": q_values,
            "stop_logits": stop_logits,
            "choice_logits": choice_logits,
        }
        return Step(actions, state, record)


class OptionCriticCnnPolicy(OptionCriticPolicy):
    """``OptionCriticPolicy`` for images."""

    default_extractor = NatureCNN


class OptionPPOCnnPolicy(OptionPPOPolicy):
    """``OptionPPOPolicy`` for images."""

    default_extractor = NatureCNN
