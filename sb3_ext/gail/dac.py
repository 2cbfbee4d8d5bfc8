"""DAC: SAC on a reward that a discriminator learns from demonstrations (Kostrikov et al. 2019)."""

import math
from typing import Any, ClassVar, Literal

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecFrameStack
from torch import Tensor

from sb3_ext.common.arguments import arguments_for, require_between, require_integers
from sb3_ext.common.normalization import normalizes_observations
from sb3_ext.common.outliers import without_spikes
from sb3_ext.common.pipeline import ObservationPipeline
from sb3_ext.common.schedules import ScheduleLike
from sb3_ext.demonstrations.data import Demonstrations
from sb3_ext.demonstrations.loading import DemonstrationsLike, describe
from sb3_ext.gail import losses
from sb3_ext.gail.cloning import fit_normalizers
from sb3_ext.gail.imitating import Adversarial
from sb3_ext.gail.policies import DACPolicy
from sb3_ext.offpolicy.cloning import clone_actor
from sb3_ext.offpolicy.compiled_sac import CompiledSAC
from sb3_ext.offpolicy.observations import Normalizer
from sb3_ext.offpolicy.transitions import RealData, Transitions
from sb3_ext.offpolicy.update import Cloning, GaussianAgent, Learner, Rollout, Setting, Structure, sac_update

# Batches that are sampled and rewarded at once. It bounds memory when ``gradient_steps`` is large.
BATCHES_AT_ONCE = 16
# The steps of each side that set the scales, and the largest logit that counts as a reward.
N_SCALE_SAMPLES, LOGIT_LIMIT = 2048, 10.0
# The updates that the average of the actor's weights spans.
AVERAGING_SPAN = 1000


def _step(state: tuple, inputs: tuple) -> Tensor:
    (run, structure, learner, agent, with_actor), (setting, batch, cloning) = state, inputs
    real = Rollout.of(*batch)
    noise = th.randn(1 + with_actor, *real.action.shape[1:], device=real.action.device)
    return run(sac_update, structure, learner, setting, agent, [real], noise, with_actor, cloning)


class DAC(Adversarial, CompiledSAC):
    """The discriminator-actor-critic: off-policy GAIL. The environment's reward is never trained on.

    The discriminator's arguments are ``GAIL``'s, and any other that is not listed here is SAC's.

    :param pretrain_steps: Gradient steps of behaviour cloning before the first update.
    :param cloning_coef: The weight of the error on the expert's actions in the actor's loss, or its schedule.
    :param expert_ratio: The share of the expert's own transitions in each of SAC's batches.
    :param full_rate_updates: After this many updates, all learning rates fall as one over the root of the updates so far, so
        that the agent and the discriminator settle. An update counts as far as the agent passes for the expert. 0 is never.
    :param discriminator_steps: The discriminator's gradient steps after each ``train_freq`` steps.
    :param policy_delay: Critic updates for each update of the actor and the entropy coefficient.
    :param torch_compile: Compile the update. "auto" does where that works and the run is long enough to repay it.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"MlpPolicy": DACPolicy, "MultiInputPolicy": DACPolicy}
    _fixed_at_load: ClassVar[tuple[str, ...]] = ("policy_kwargs", "discriminator_kwargs", "state_only")
    _holding: ClassVar[dict[str, Any]] = {"cloning_coef": 100.0}
    policy: DACPolicy
    # The updates so far, each weighted by the agent's ``likeness`` to the expert.
    _n_close_updates = 0.0

    def __init__(
        self,
        policy: str | type[DACPolicy],
        env: GymEnv | str | None,
        demonstrations: DemonstrationsLike = None,
        *,
        reward_form: str = "logit",
        absorbing_states: bool = True,
        state_only: bool = False,
        gradient_penalty: float = 10.0,
        pretrain_steps: int = 2000,
        cloning_coef: ScheduleLike = 10.0,
        expert_ratio: float = 0.25,
        full_rate_updates: int = 800,
        discriminator_learning_rate: ScheduleLike = 1e-3,
        discriminator_steps: int = 1,
        discriminator_batch_size: int = 256,
        discriminator_kwargs: dict[str, Any] | None = None,
        learning_rate: ScheduleLike = 1e-3,
        buffer_size: int = 1_000_000,
        learning_starts: int = 500,
        batch_size: int = 256,
        tau: float = 0.02,
        gamma: float = 0.97,
        train_freq: int | tuple[int, str] = 8,
        gradient_steps: int = -1,
        action_noise: ActionNoise | None = None,
        ent_coef: str | float = "auto_0.1",
        target_entropy: str | float = "auto",
        policy_delay: int = 2,
        torch_compile: bool | Literal["auto"] = "auto",
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        shared = arguments_for(OffPolicyAlgorithm, locals())
        super().__init__(**shared, support_multi_env=True, sde_support=False, supported_action_spaces=(spaces.Box,))
        self.demonstrations = demonstrations
        self.reward_form = reward_form
        self.absorbing_states = absorbing_states
        self.state_only = state_only
        self.gradient_penalty = gradient_penalty
        self.pretrain_steps = pretrain_steps
        self.cloning_coef = cloning_coef
        self.expert_ratio = expert_ratio
        self.full_rate_updates = full_rate_updates
        self.discriminator_learning_rate = discriminator_learning_rate
        self.discriminator_steps = discriminator_steps
        self.discriminator_batch_size = discriminator_batch_size
        self.discriminator_kwargs = discriminator_kwargs or {}
        self.ent_coef = ent_coef
        self.target_entropy = target_entropy
        self.policy_delay = policy_delay
        self.torch_compile = torch_compile
        if _init_setup_model:
            self._setup_model()
            if demonstrations is not None:
                self._expert_data()

    def _check_settings(self) -> None:
        super()._check_settings()
        require_integers(self, 0, "learning_starts", "full_rate_updates")
        require_integers(self, -1, "gradient_steps")
        require_between("cloning_coef", self._now("cloning_coef"), 0, math.inf)
        require_between("expert_ratio", self.expert_ratio, 0, 0.9)

    def _setup_model(self) -> None:
        super()._setup_model()
        if self.env is not None and any(isinstance(layer, VecFrameStack) for layer in ObservationPipeline(self.env).layers):
            raise ValueError("DAC does not support VecFrameStack. Stack inside the environment, and record it that way.")
        self._raw_observation_space = self.observation_space
        self._setup_optimizers()
        self._build_discriminator()
        self._expert_steps: tuple[Demonstrations, Transitions, Tensor] | None = None

    def _check_expert(self, expert: Demonstrations) -> None:
        super()._check_expert(expert)
        if not expert.has_outcome.any():
            raise ValueError(f"{describe(self.demonstrations)}: no step in it has an observation that follows it.")

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        expert = self._expert_data()
        if not self.discriminator.is_scaled and self.num_timesteps == 0:
            assert self.env is not None
            fit_normalizers(expert, ObservationPipeline(self.env))
        if self._follow_expert(expert):
            self.policy.obs_scaler.count.zero_()
        return super()._setup_learn(*args, **kwargs)

    def _expert_sample(self, n: int) -> Transitions:
        expert = self._expert_data()
        if self._expert_steps is None or self._expert_steps[0] is not expert:
            layout, shape = self.policy.layout, (len(expert), self.policy.action_dim)
            actions = np.zeros(shape) if expert.actions is None else self.policy.scale_action(expert.actions).reshape(shape)
            action, reward, ended = (
                th.as_tensor(array, dtype=th.float32, device=self.device)
                for array in (actions, np.zeros(len(expert)), expert.terminations)
            )
            obs, next_obs = (layout.flatten(seen, self.device) for seen in (expert.observations, expert.next_observations))
            rows = th.as_tensor(np.flatnonzero(expert.has_outcome), device=self.device)
            self._expert_steps = expert, Transitions(obs, action, reward, next_obs, ended), rows
        _, steps, rows = self._expert_steps
        return steps.take(rows[th.randint(len(rows), (n,), device=self.device)])

    def _inputs(self, steps: Transitions, absorbing: Tensor) -> list[Tensor]:
        space: Any = self.action_space
        low, high = (th.as_tensor(bound, dtype=th.float32, device=self.device).flatten() for bound in (space.low, space.high))
        vector = steps.obs if self.state_only else th.cat([steps.obs, low + (steps.action + 1) / 2 * (high - low)], 1)
        return [self.discriminator.scaled(vector, absorbing[:, None])]

    def _side(self, steps: Transitions) -> list[Tensor]:
        """As many rows stand for the absorbing state as there are terminations among them."""
        return self._inputs(steps, steps.terminated.roll(1) * self.absorbing_states)

    def _start(self, agent: Transitions | None, normalize: Normalizer) -> None:
        """Scale by both sides, since what the expert holds still would blow up the agent's inputs, and clone."""
        expert, policy = self._expert_sample(N_SCALE_SAMPLES), self.policy
        both = expert if agent is None else expert.join(agent)
        if policy.obs_scaler.count == 0 and not normalizes_observations(self._vec_normalize_env):
            policy.obs_scaler.fit(both.obs.new_tensor(without_spikes("the observations", both.obs.cpu().numpy())))
        if agent is not None and not self.discriminator.is_scaled:
            actions = policy.unscale_action(both.action.cpu().numpy().reshape(-1, *self.action_space.shape))  # type: ignore[misc]
            self.discriminator.scale_by(self.discriminator.vector(policy.layout.unflatten(both.obs), actions))
        if not self._is_pretrained and self.pretrain_steps > 0 and self._expert_data().actions is not None:

            def sample(n: int) -> tuple[Tensor, Tensor]:
                steps = self._expert_sample(n)
                return policy.features(normalize.obs(steps.obs)), steps.action

            clone_actor(policy.actor, policy.average_actor, sample, self.pretrain_steps)
        self._is_pretrained = True

    def start_as_clone(self, clone: Demonstrations) -> None:
        """For ``BC.start``: fit the actor to these actions, in place of the expert's own."""
        assert self.env is not None
        fit_normalizers(clone, ObservationPipeline(self.env))
        self._expert = clone, self.demonstrations
        try:
            self._start(None, Normalizer(self._vec_normalize_env, self.policy.layout, self.device))
        finally:
            self._expert = None

    def train(self, gradient_steps: int, batch_size: int) -> None:
        assert self.replay_buffer is not None
        real = RealData(self.replay_buffer, self.policy.layout, self.device)
        normalize = Normalizer(self._vec_normalize_env, self.policy.layout, self.device)
        if not (self._is_pretrained and self.discriminator.is_scaled):
            self._start(real.sample(N_SCALE_SAMPLES), normalize)
        size, share = self.discriminator_batch_size, losses.share_of_rate(self._n_close_updates, self.full_rate_updates)
        statistics = [
            self._discriminator_step(self._side(self._expert_sample(size)), self._side(real.sample(size)), share_of_rate=share)
            for _ in range(self.discriminator_steps)
        ]
        accuracy = self._log_discriminator(statistics)
        self._n_close_updates += gradient_steps * losses.likeness(accuracy)
        rate = share * self.lr_schedule(self._current_progress_remaining)
        self._set_learning_rate(rate)
        flags = self._actor_turns(gradient_steps)
        structure, learner = self._learner()
        figures = [
            self._update(structure, learner, real, normalize, batch_size, flags[first : first + BATCHES_AT_ONCE], rate)
            for first in range(0, gradient_steps, BATCHES_AT_ONCE)
        ]
        self._log_updates(th.stack(figures).sum(0), flags)
        average: list[Tensor] = list(self.policy.average_actor.parameters())
        span = min(AVERAGING_SPAN, self._n_updates / 10)
        th._foreach_lerp_(average, learner.actor.weights, min(gradient_steps / span, 1.0))

    @th.no_grad()
    def _rewards(self, steps: Transitions) -> Tensor:
        """Worked out afresh for every batch, since the discriminator keeps changing."""

        def reward(inputs: list[Tensor]) -> Tensor:
            return losses.REWARD_FORMS[self.reward_form](self.discriminator(inputs).clamp(-LOGIT_LIMIT, LOGIT_LIMIT))

        rewards = reward(self._inputs(steps, th.zeros_like(steps.terminated)))
        self.logger.record("discriminator/reward", rewards.mean().item())
        if not self.absorbing_states:
            return rewards
        absorbed = reward(self._inputs(Transitions(*(part[:1] for part in steps)), rewards.new_ones(1)))
        self.logger.record("discriminator/absorbing_reward", absorbed.item())
        return rewards + steps.terminated * losses.absorbing_return(absorbed, self.gamma)

    def _update(
        self,
        structure: Structure,
        learner: Learner,
        real: RealData,
        normalize: Normalizer,
        batch_size: int,
        with_actor: list[bool],
        rate: float,
    ) -> Tensor:
        """One update for each flag. It returns the sums of their losses."""
        n_batches, has_actions = len(with_actor), self._expert_data().actions is not None
        n_expert = min(round(self.expert_ratio * batch_size), batch_size - 1) * has_actions
        sides = self._expert_sample(n_batches * n_expert), real.sample(n_batches * (batch_size - n_expert))
        # Rows are dealt out to the batches in turn, so that each has the expert's first.
        steps = sides[0].join(sides[1])
        obs, next_obs = (self.policy.features(normalize.obs(seen)) for seen in (steps.obs, steps.next_obs))
        fields = obs, steps.action, self._rewards(steps), next_obs, steps.terminated
        batches = zip(*(field.unflatten(0, (batch_size, n_batches)).unbind(1) for field in fields), strict=True)
        setting = Setting(*obs.new_tensor([rate, rate, self.gamma, 1.0, 1.0]))
        cloning = Cloning(n_expert, obs.new_tensor(self._now("cloning_coef"))) if n_expert > 0 else None
        run, agent = self._update_runner(), GaussianAgent(self.policy.actor.function._replace(bfloat16=self._bfloat16))
        total = obs.new_zeros(3)
        for batch, flag in zip(batches, with_actor, strict=True):
            total += run.graphs.bind(flag, _step, (run, structure, learner, agent, flag), (setting, batch, cloning))()
        return total

    def get_checkpoint_state(self) -> dict[str, Any]:
        return {"expert": super().get_checkpoint_state(), **self._runner_state()}

    def set_checkpoint_state(self, state: dict[str, Any]) -> None:
        super().set_checkpoint_state(state["expert"])
        self._restore_runner(state["compiled"], state.get("bfloat16", False))

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_expert_steps"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        optimizers = [f"{name}_optimizer" for name in ("actor", "critic", "ent_coef", "discriminator")]
        return ["policy", "discriminator", *optimizers], []
