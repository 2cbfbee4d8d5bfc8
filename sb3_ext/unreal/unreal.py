"""UNREAL (Jaderberg et al. 2017), with PPO on vectorised environments in place of A3C."""

import math
from typing import Any, ClassVar

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv
from torch import Tensor
from torch.nn import functional as F

from sb3_ext.common.arguments import arguments_for, require_integers, require_numbers
from sb3_ext.common.losses import advantages, approximate_kl, of_index
from sb3_ext.common.schedules import ScheduleLike
from sb3_ext.common.spaces import map_parts, parts
from sb3_ext.onpolicy.stateful_ppo import StatefulPPO
from sb3_ext.unreal import losses
from sb3_ext.unreal.policies import UNREALCnnPolicy, UNREALPolicy
from sb3_ext.unreal.replay import Steps


class UNREAL(StatefulPPO):
    """Recurrent PPO, whose network also learns three tasks from a replay of its latest steps.

    Any argument not listed here is PPO's. A task whose weight is 0 is not computed.

    :param pixel_control_coef: The weight of learning which actions change each part of the image most.
    :param reward_prediction_coef: The weight of predicting the next reward's sign from three observations.
    :param value_replay_coef: The weight of fitting the critic to replayed returns.
    :param pixel_gamma: The discount of pixel control.
    :param buffer_size: The steps kept for replay, over all environments. It holds at least the last rollout.
    :param n_sequences: Sequences replayed with each minibatch, each of ``sequence_length`` steps.
    :param n_reward_samples: Rewards predicted with each minibatch.
    :param batch_size: A minibatch is as many whole environments' ``n_steps`` as fit in it, and at least one.
    :param sequence_length: The steps in each of those.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": UNREALPolicy,
        "CnnPolicy": UNREALCnnPolicy,
        "MultiInputPolicy": UNREALPolicy,
    }
    _action_spaces = (spaces.Discrete,)
    policy: UNREALPolicy

    def __init__(
        self,
        policy: str | type[UNREALPolicy],
        env: GymEnv | str | None,
        *,
        pixel_control_coef: float = 1.0,
        reward_prediction_coef: float = 1.0,
        value_replay_coef: float = 0.5,
        pixel_gamma: float = 0.9,
        buffer_size: int = 2000,
        n_sequences: int = 4,
        sequence_length: int = 20,
        n_reward_samples: int = 16,
        learning_rate: ScheduleLike = 5e-4,
        n_steps: int = 256,
        batch_size: int = 256,
        n_epochs: int = 10,
        gamma: float = 0.98,
        gae_lambda: float = 0.95,
        clip_range: ScheduleLike = 0.2,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        self.pixel_control_coef, self.pixel_gamma = pixel_control_coef, pixel_gamma
        self.reward_prediction_coef, self.n_reward_samples = reward_prediction_coef, n_reward_samples
        self.value_replay_coef = value_replay_coef
        self.buffer_size, self.n_sequences, self.sequence_length = buffer_size, n_sequences, sequence_length
        self._replay: Steps | None = None
        super().__init__(**arguments_for(StatefulPPO, locals()))

    def _check_settings(self) -> None:
        require_numbers(self, 0, math.inf, "pixel_control_coef", "reward_prediction_coef", "value_replay_coef")
        require_numbers(self, 0, 1, "pixel_gamma")
        require_integers(self, 1, "buffer_size", "n_sequences", "sequence_length", "n_reward_samples")
        require_integers(self, 2, "n_steps")
        super()._check_settings()

    def _on_env_reset(self) -> None:
        super()._on_env_reset()
        self._replay = None

    def train(self) -> None:
        rollout, steps = self._rollout, Steps.of(self._rollout)
        replay = self._replay = steps.after(self._replay, max(self.buffer_size // self.n_envs, self.n_steps))
        values, next_values = rollout.record["value"], rollout.following["value"] * ~rollout.terminations
        advantage = advantages(rollout.rewards, values, next_values, rollout.dones, self.gamma, self.gae_lambda)
        targets = th.stack(
            [rollout.record["log_prob"], advantage + rollout.advantage_bonus, advantage + values + rollout.return_bonus]
        )

        def all_losses(envs: Tensor) -> dict[str, Tensor]:
            figures = self._actor_critic_losses(steps.at(slice(None), envs), *targets[:, :, envs].flatten(1))
            for task, loss in self._auxiliary_losses(replay).items():
                figures |= {"loss": figures["loss"] + getattr(self, f"{task}_coef") * loss, f"{task}_loss": loss}
            return figures

        self._optimize(self._whole_sequences, all_losses)

    def _actor_critic_losses(
        self, steps: Steps, old_log_prob: Tensor, advantage: Tensor, returns: Tensor
    ) -> dict[str, Tensor]:
        summaries = self.policy.summaries(steps).flatten(0, 1)
        distribution = self.policy.distribution(self.policy.actor(summaries), None)
        log_ratio = distribution.log_prob(steps.actions.flatten()) - old_log_prob
        policy_loss = self._surrogate(log_ratio, advantage).mean()
        value_loss = F.mse_loss(self.policy.critic(summaries)[:, 0], returns)
        entropy = distribution.entropy().mean()  # type: ignore[union-attr]
        return {
            "loss": policy_loss + self.vf_coef * value_loss - self.ent_coef * entropy,
            "policy_gradient_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": approximate_kl(log_ratio.detach()),
        }

    def _auxiliary_losses(self, replay: Steps) -> dict[str, Tensor]:
        found, controls_pixels = {}, self.pixel_control_coef > 0 and self.policy.pixel_head is not None
        if self.reward_prediction_coef > 0:
            frames, rewards = replay.sample_rewards(self.n_reward_samples)
            found["reward_prediction"] = F.cross_entropy(self.policy.reward_logits(frames), losses.reward_classes(rewards))
        if controls_pixels or self.value_replay_coef > 0:
            steps = replay.sample_sequences(self.n_sequences, self.sequence_length + 1)
            summaries = self.policy.summaries(steps)
            if controls_pixels:
                found["pixel_control"] = self._pixel_control_loss(steps, summaries)
            if self.value_replay_coef > 0:
                found["value_replay"] = self._value_replay_loss(steps, summaries)
        return found

    def _value_replay_loss(self, steps: Steps, summaries: Tensor) -> Tensor:
        values = self.policy.critic(summaries)[..., 0]
        returns = losses.sequence_returns(steps.rewards[:-1], values.detach(), steps.dones, steps.terminations, self.gamma)
        return F.mse_loss(values[:-1], returns)

    def _pixel_control_loss(self, steps: Steps, summaries: Tensor) -> Tensor:
        assert self.policy.pixel_head is not None and self.policy.image_key is not None
        q_values, dones = self.policy.pixel_head(summaries.flatten(0, 1)), steps.dones[:-1, :, None, None]
        taken = of_index(q_values, steps.actions.flatten()).unflatten(0, steps.age.shape)[:-1]
        best = q_values.detach().amax(1).unflatten(0, steps.age.shape)
        changes = losses.pixel_changes(parts(steps.observations)[self.policy.image_key], self.policy.cell_size)
        # What an episode's last step changed is unknown, so every ending counts as a cut.
        returns = losses.sequence_returns(changes, best, dones, th.zeros_like(dones), self.pixel_gamma)
        return ((taken - returns).square() * ~dones).mean()

    def get_checkpoint_state(self) -> list[Any] | None:
        """What an exact resume needs beyond the saved model."""
        return self._replay and [map_parts(Tensor.cpu, field) for field in self._replay]

    def set_checkpoint_state(self, state: list[Any] | None) -> None:
        if state is not None:
            self._replay = Steps(*(map_parts(lambda part: part.to(self.device), field) for field in state))

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_replay"]
