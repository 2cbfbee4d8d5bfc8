"""GAIL: PPO on a reward that a discriminator learns from demonstrations."""

import math
from typing import Any, ClassVar

import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.type_aliases import GymEnv

from sb3_ext.common.arguments import arguments_for, require_between, require_integers, steps_per_env
from sb3_ext.common.clone_guard import actor_weights
from sb3_ext.common.pipeline import ObservationPipeline
from sb3_ext.common.reward_unit import fading
from sb3_ext.common.saved_models import ModelPath
from sb3_ext.common.schedules import ScheduleLike, make_schedule
from sb3_ext.common.spaces import take
from sb3_ext.demonstrations.data import Demonstrations
from sb3_ext.demonstrations.loading import DemonstrationsLike, describe
from sb3_ext.gail import losses
from sb3_ext.gail.cloning import Batches, adapt_to_expert, clone_behaviour, limit_noise, pretrain
from sb3_ext.gail.discriminator import Steps
from sb3_ext.gail.imitating import Adversarial
from sb3_ext.gail.policies import SCALED_POLICIES
from sb3_ext.gail.rollouts import RawRollout
from sb3_ext.onpolicy.base import ExtOnPolicy
from sb3_ext.onpolicy.episode_returns import EpisodeReturns

# After cloning, the critic learns alone from this many rollouts.
N_CRITIC_ROLLOUTS = 2
# A schedule may end at 0, where a Gaussian has no density.
LEAST_NOISE = 1e-3


class GAIL(Adversarial, ExtOnPolicy, PPO):
    """Generative adversarial imitation learning (Ho and Ermon 2016). The environment's reward is never trained on.

    Any argument not listed here is PPO's.

    :param demonstrations: A path, a Minari id or dataset, a dict of arrays, or a list of those. Only training needs them.
    :param reward_form: What is made of the discriminator's D: "logit" is log D − log(1 − D), "positive" is
        −log(1 − D) and "negative" is log D.
    :param absorbing_states: Learn a reward for having terminated, so that the form's sign doesn't decide it.
    :param state_only: The discriminator sees no actions, and the demonstrations need none.
    :param gradient_penalty: Its weight in the discriminator's loss.
    :param pretrain_steps: Gradient steps of behaviour cloning before the first rollout, if there are actions. A trained
        model that is given another number clones again.
    :param cloning_coef: The weight of the error on the expert's actions in PPO's loss, or its schedule.
    :param cloning_steps: Gradient steps of cloning alone after each PPO update, at its learning rate.
    :param noise_limit: The most that the deviation of a Box's actions may be after an update, as a share of half their range,
        or its schedule. As it falls, PPO meets and mends the failures of the deterministic policy. None sets no limit.
    :param discriminator_steps: The discriminator's gradient steps after each rollout.
    :param discriminator_batch_size: Samples from each side in one of them.
    :param discriminator_kwargs: ``net_arch`` and ``activation_fn``.
    :param discriminator_learning_rate: A number or a schedule.
    :param n_steps: By default 2,048 over all environments.
    :param policy_kwargs: Those of PPO's policy. By default it has two layers of 128, with ReLU.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = SCALED_POLICIES
    _fixed_at_load: ClassVar[tuple[str, ...]] = ("policy_kwargs", "use_sde", "discriminator_kwargs", "state_only")
    _holding: ClassVar[dict[str, Any]] = {"cloning_steps": 100}
    _with_weights = ("_n_rollouts_to_wait",)
    _n_rollouts_to_wait = 0

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str | None,
        demonstrations: DemonstrationsLike = None,
        *,
        reward_form: str = "logit",
        absorbing_states: bool = True,
        state_only: bool = False,
        gradient_penalty: float = 1.0,
        pretrain_steps: int = 2000,
        cloning_coef: ScheduleLike = "lin_1_0.1",
        cloning_steps: int = 0,
        noise_limit: ScheduleLike | None = "exp_0.4_0.04",
        discriminator_learning_rate: ScheduleLike = 1e-3,
        discriminator_steps: int = 20,
        discriminator_batch_size: int = 256,
        discriminator_kwargs: dict[str, Any] | None = None,
        learning_rate: ScheduleLike = "lin_0.001_0.00005",
        n_steps: int | None = None,
        batch_size: int = 512,
        n_epochs: int = 5,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: ScheduleLike = 0.2,
        clip_range_vf: ScheduleLike | None = None,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        target_kl: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        n_steps = steps_per_env(n_steps, env, 2048)
        shared = arguments_for(PPO, locals())
        shared["_init_setup_model"] = False
        super().__init__(**shared)
        self.policy_kwargs = {"net_arch": [128, 128], "activation_fn": th.nn.ReLU} | self.policy_kwargs
        self.demonstrations = demonstrations
        self.reward_form = reward_form
        self.absorbing_states = absorbing_states
        self.state_only = state_only
        self.gradient_penalty = gradient_penalty
        self.pretrain_steps = pretrain_steps
        self.cloning_coef = cloning_coef
        self.cloning_steps = cloning_steps
        self.noise_limit = noise_limit
        self.discriminator_learning_rate = discriminator_learning_rate
        self.discriminator_steps = discriminator_steps
        self.discriminator_batch_size = discriminator_batch_size
        self.discriminator_kwargs = discriminator_kwargs or {}
        if self.env is not None:
            self._raw_observation_space = ObservationPipeline(self.env).source.observation_space
        if _init_setup_model:
            self._setup_model()
            if demonstrations is not None:
                self._expert_data()

    def _setup_model(self) -> None:
        for name in ("clip_range", "clip_range_vf"):
            if isinstance(getattr(self, name), str):
                setattr(self, name, make_schedule(getattr(self, name), name))
        super()._setup_model()
        self._build_discriminator()

    def _check_settings(self) -> None:
        super()._check_settings()
        require_integers(self, 0, "cloning_steps")
        require_between("cloning_coef", self._now("cloning_coef"), 0, math.inf)
        if self.noise_limit is not None:
            require_between("noise_limit", self._now("noise_limit"), 0, math.inf)

    @classmethod
    def _migrate(cls, path: ModelPath, saved: dict[str, Any]) -> dict[str, Any]:
        """A critic from before ``cloning_coef`` has learned sums of logits, where it now learns their means."""
        return super()._migrate(path, saved) | ({} if "cloning_coef" in saved else {"_n_rollouts_to_wait": N_CRITIC_ROLLOUTS})

    def _check_expert(self, expert: Demonstrations) -> None:
        super()._check_expert(expert)
        if expert.actions is None and self.cloning_steps > 0:
            raise ValueError(f"{describe(self.demonstrations)}: it has no actions to clone. Set cloning_steps=0.")

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        assert self.env is not None, "Training needs an environment: pass one to load, or call set_env."
        expert = self._expert_data()
        if not self._is_pretrained and self.pretrain_steps > 0 and expert.actions is not None:
            pretrain(self.policy, expert, ObservationPipeline(self.env), self.pretrain_steps)
            self._n_rollouts_to_wait = N_CRITIC_ROLLOUTS
        else:
            adapt_to_expert(self.policy, expert, ObservationPipeline(self.env))
        self._follow_expert(expert)
        self._is_pretrained = True
        return super()._setup_learn(*args, **kwargs)

    def _on_env_reset(self) -> None:
        self._learned_returns = EpisodeReturns(self.n_envs, self._stats_window_size)

    def _rollout_observer(self) -> BaseCallback:
        self._rollout = RawRollout()
        return self._rollout

    def train(self) -> None:
        self._train_discriminator(self._expert_data(), self._rollout)
        self._replace_rewards(self._rollout)
        self._update_policy()
        if self.noise_limit is not None:
            limit_noise(self.policy, max(self._now("noise_limit"), LEAST_NOISE))
        if self.cloning_steps > 0:
            assert self.env is not None
            rate = self.lr_schedule(self._current_progress_remaining)
            clone_behaviour(self.policy, self._expert_data(), ObservationPipeline(self.env), self.cloning_steps, rate)

    def _update_policy(self) -> None:
        """PPO's update, with the gradient of the cloning loss added to each of its steps (after Jena et al. 2020)."""
        assert self.env is not None
        expert, weight, is_waiting = self._expert_data(), self._now("cloning_coef"), self._n_rollouts_to_wait > 0
        clones = weight > 0 and expert.actions is not None and not self.state_only
        batches = Batches(self.policy, expert, ObservationPipeline(self.env)) if clones else None

        def before_step(*_: Any) -> None:
            if is_waiting:
                for parameter in actor_weights(self.policy):
                    parameter.grad = None
            elif batches is not None:
                (weight * batches.loss()).backward()

        with self.policy.optimizer.register_step_pre_hook(before_step):
            super().train()
        self._n_rollouts_to_wait -= is_waiting

    def _train_discriminator(self, *sources: Demonstrations | RawRollout) -> None:
        sides = [Steps(s.observations, s.actions, int(s.terminations.sum()) * self.absorbing_states) for s in sources]
        network, size = self.discriminator, self.discriminator_batch_size
        if not network.is_scaled:
            network.fit_scale(*sides)
        self._log_discriminator(
            [
                self._discriminator_step(*(network.inputs(*side.sample(size)) for side in sides))
                for _ in range(self.discriminator_steps)
            ]
        )

    def _replace_rewards(self, rollout: RawRollout) -> None:
        """Overwrite all that the buffer has made of the environment's reward."""
        rewards = self.predict_reward(rollout.observations, rollout.actions).reshape(rollout.dones.shape)
        self._learned_returns.add(rewards, rollout.dones)
        self._learned_returns.log(self.logger, "rollout/ep_learned_rew_mean")
        if self.absorbing_states:
            logit = self.discriminator.score(take(rollout.observations, [0]), rollout.actions[:1], absorbing=True)
            reward = losses.REWARD_FORMS[self.reward_form](logit)
            rewards += rollout.terminations * losses.absorbing_return(reward, self.gamma).item()
            self.logger.record("discriminator/absorbing_reward", reward.item())
        # A value is then a mean logit, near 1 in size, and the critic's gradient leaves room for the actor's.
        self.rollout_buffer.rewards[:] = fading(self.gamma) * rewards + self.gamma * rollout.time_out_values
        self.rollout_buffer.compute_returns_and_advantage(rollout.last_values, rollout.dones[-1])

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", "discriminator", "discriminator_optimizer"], []
