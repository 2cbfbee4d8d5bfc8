"""What GAIL, DAC and BC share: their demonstrations and, for the first two, the discriminator's reward."""

import inspect
import math
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.utils import is_vectorized_observation, update_learning_rate
from torch import Tensor

from sb3_ext.common.arguments import refuse_unknown, require_between, require_booleans, require_integers
from sb3_ext.common.base import ExtAlgorithm
from sb3_ext.common.schedules import make_schedule
from sb3_ext.common.spaces import Batch, length, map_parts, take
from sb3_ext.demonstrations.data import Demonstrations
from sb3_ext.demonstrations.loading import DemonstrationsLike, describe, is_named, lasting_name, load_demonstrations
from sb3_ext.gail import losses
from sb3_ext.gail.discriminator import Discriminator
from sb3_ext.onpolicy.units import MOVED_DATA, report_move

STATISTICS = ("expert_loss", "agent_loss", "expert_accuracy", "agent_accuracy", "gradient_penalty")


def _is_same(source: DemonstrationsLike, other: DemonstrationsLike) -> bool:
    if isinstance(source, list) and isinstance(other, list):
        return len(source) == len(other) and all(map(_is_same, source, other))
    return source is other or (isinstance(source, str) and source == other)


class Imitating(ExtAlgorithm):
    """Reads ``demonstrations`` when they are first needed, and keeps them out of the saved model."""

    demonstrations: DemonstrationsLike
    # What was read, and what it was read from.
    _expert: tuple[Demonstrations, DemonstrationsLike] | None = None

    def _check_settings(self) -> None:
        super()._check_settings()
        self.demonstrations = lasting_name(self.demonstrations)

    def _check_expert(self, expert: Demonstrations) -> None:
        if expert.actions is None:
            raise ValueError(f"{describe(self.demonstrations)}: it has no actions, which {type(self).__name__} needs.")

    def _expert_data(self) -> Demonstrations:
        kept, source = self._expert or (None, None)
        if kept is None or not _is_same(source, self.demonstrations):
            if self.demonstrations is None:
                name = type(self).__name__
                raise ValueError(
                    f"{name} has no demonstrations to learn from. Pass demonstrations= to {name} or {name}.load, or give the "
                    "Zoo --hyperparams \"demonstrations:'demos.npz'\". sb3-ext record makes such a file."
                )
            assert self.env is not None, "Training needs an environment: pass one to load, or call set_env."
            self._check_expert(kept := load_demonstrations(self.demonstrations, self.env))
            self._remember(kept)
        return kept

    def get_checkpoint_state(self) -> dict[str, Any]:
        """A run resumes with the data that it started with, whatever has become of the file."""
        return dict(vars(self._expert_data()))

    def set_checkpoint_state(self, state: dict[str, Any]) -> None:
        self._remember(Demonstrations(**state))

    def _remember(self, expert: Demonstrations) -> None:
        # A list is copied, so that a set that is appended to it later gets noticed.
        source = self.demonstrations
        self._expert = expert, list(source) if isinstance(source, list) else source

    def _excluded_save_params(self) -> list[str]:
        # A name is saved. Data is not, so that sharing a model doesn't share it.
        data = [] if is_named(self.demonstrations) else ["demonstrations"]
        return [*super()._excluded_save_params(), "_expert", *data]


class Adversarial(Imitating):
    """Trains a discriminator, and turns it into a reward. The settings are described in ``GAIL``."""

    gamma: float
    reward_form: str
    absorbing_states: bool
    state_only: bool
    gradient_penalty: float
    pretrain_steps: int
    discriminator_kwargs: dict[str, Any]
    _raw_observation_space: spaces.Space
    # The settings that hold a model to the expert's actions, once ``BC.start`` has made it a clone.
    _holding: ClassVar[dict[str, Any]]
    _with_weights = ("_is_pretrained",)
    _is_pretrained = False

    def _check_settings(self) -> None:
        super()._check_settings()
        make_schedule(vars(self)["discriminator_learning_rate"], "discriminator_learning_rate")
        refuse_unknown([self.reward_form], losses.REWARD_FORMS, "reward_form")
        known = list(inspect.signature(Discriminator).parameters)[2:]
        refuse_unknown(self.discriminator_kwargs, known, "discriminator_kwargs")
        require_booleans(self, "absorbing_states", "state_only")
        require_integers(self, 0, "pretrain_steps", "discriminator_steps")
        require_integers(self, 1, "discriminator_batch_size")
        require_between("gradient_penalty", self.gradient_penalty, 0, math.inf)
        if self.absorbing_states and self.gamma == 1:
            raise ValueError("absorbing_states needs gamma below 1, since the absorbing state is rewarded for ever.")

    def _apply_overrides(self, previous: dict[str, Any]) -> None:
        super()._apply_overrides(previous)
        if previous.get("pretrain_steps", self.pretrain_steps) != self.pretrain_steps:
            self._is_pretrained = False

    def _check_expert(self, expert: Demonstrations) -> None:
        if expert.actions is None and not self.state_only:
            raise ValueError(f"{describe(self.demonstrations)}: it has no actions. To learn without, set state_only=True.")

    def _build_discriminator(self) -> None:
        action_space = None if self.state_only else self.action_space
        self.discriminator = Discriminator(self._raw_observation_space, action_space, **self.discriminator_kwargs)
        self.discriminator.to(self.device)
        self.discriminator_optimizer = th.optim.Adam(
            self.discriminator.parameters(), self._now("discriminator_learning_rate"), fused=True
        )

    def _follow_expert(self, expert: Demonstrations) -> bool:
        """If new demonstrations lie off the discriminator's scales, have those set anew, and say so."""
        if not self.discriminator.is_scaled:
            return False
        rows = slice(None, None, len(expert) // 1000 + 1)
        actions = None if expert.actions is None else expert.actions[rows]
        if (has_moved := self.discriminator.share_off_scale(take(expert.observations, rows), actions) > MOVED_DATA).any():
            report_move(has_moved)
            self.discriminator.is_scaled.fill_(False)
        return not self.discriminator.is_scaled

    def _discriminator_step(self, expert: list[Tensor], agent: list[Tensor], *, share_of_rate: float = 1.0) -> Tensor:
        """One gradient step on the two sides' ``Discriminator.inputs``. It returns the ``STATISTICS``."""
        network = self.discriminator
        update_learning_rate(self.discriminator_optimizer, share_of_rate * self._now("discriminator_learning_rate"))
        expert_logits, agent_logits = network([th.cat(pair) for pair in zip(expert, agent, strict=True)]).chunk(2)
        expert_loss, agent_loss = losses.discriminator_losses(expert_logits, agent_logits)
        penalty = th.zeros_like(expert_loss)
        if self.gradient_penalty > 0:
            penalty = losses.gradient_penalty(network, expert, agent, th.rand(len(agent_logits), device=self.device))
        self.discriminator_optimizer.zero_grad()
        (expert_loss + agent_loss + self.gradient_penalty * penalty).backward()
        self.discriminator_optimizer.step()
        accuracies = (expert_logits > 0).float().mean(), (agent_logits < 0).float().mean()
        return th.stack([expert_loss, agent_loss, *accuracies, penalty]).detach()

    def _log_discriminator(self, statistics: list[Tensor]) -> float:
        """Returns the mean accuracy on both sides, and 1 if there was no step."""
        if not statistics:
            return 1.0
        means = dict(zip(STATISTICS, th.stack(statistics).mean(0).tolist(), strict=True))
        for name, value in means.items():
            self.logger.record(f"discriminator/{name}", value)
        return (means["expert_accuracy"] + means["agent_accuracy"]) / 2

    def predict_reward(self, observation: Batch, action: np.ndarray | None = None) -> np.ndarray:
        """The learned reward of one step, or of a batch of them.

        :param observation: Raw, as in the demonstrations: before ``VecNormalize``, frame stacking and channel reordering.
        :param action: In the environment's units. Not needed with ``state_only``.
        """
        observation = map_parts(np.asarray, observation)
        is_batch = is_vectorized_observation(observation, self._raw_observation_space)
        if not is_batch:
            observation = take(observation, None)
        if not self.state_only:
            shape = (length(observation), *self.action_space.shape)  # type: ignore[misc]
            if action is None or np.size(action) != math.prod(shape):
                raise ValueError(f"These observations need actions of shape {shape}, got {np.shape(action) or action}.")  # type: ignore[arg-type]
            action = np.reshape(action, shape)
        logits = self.discriminator.score(observation, None if self.state_only else action)
        rewards = losses.REWARD_FORMS[self.reward_form](logits).cpu().numpy()
        return rewards if is_batch else rewards[0]
