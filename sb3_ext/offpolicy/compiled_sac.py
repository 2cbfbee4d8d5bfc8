"""The base of the algorithms that train with the compiled SAC update."""

import math
import threading
from typing import Any, Literal

import torch as th
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import update_learning_rate
from torch import Tensor

from sb3_ext.common.arguments import initial_ent_coef, require_between, require_integers
from sb3_ext.offpolicy.adam import adam_state
from sb3_ext.offpolicy.base import ExtOffPolicy
from sb3_ext.offpolicy.blas import has_fast_bfloat16
from sb3_ext.offpolicy.compiler import MIN_UPDATES_TO_COMPILE, NOTICE, UpdateRunner
from sb3_ext.offpolicy.update import Learner, Structure


class CompiledSAC(ExtOffPolicy):
    """It holds SAC's optimisers, and chooses whether to compile. The policy has stacked ``actor`` and ``critic`` networks."""

    policy: Any
    ent_coef: str | float
    target_entropy: str | float
    policy_delay: int
    torch_compile: bool | Literal["auto"]
    _runner: UpdateRunner | None = None
    _bfloat16 = False
    _unlogged: tuple[Tensor, int, int] | None = None

    def _check_settings(self) -> None:
        super()._check_settings()
        require_integers(self, 1, "buffer_size", "batch_size", "policy_delay")
        for name in ("tau", "gamma"):
            require_between(name, getattr(self, name), 0, 1)
        initial_ent_coef(self.ent_coef)
        if self.target_entropy != "auto":
            require_between("target_entropy", self.target_entropy, -math.inf, math.inf)
        if self.torch_compile not in (True, False, "auto"):
            raise ValueError(f'torch_compile must be True, False or "auto", got {self.torch_compile!r}')

    def _setup_optimizers(self) -> None:
        self.actor, self.critic, rate = self.policy.actor, self.policy.critic, self.lr_schedule(1)
        self.actor_optimizer = th.optim.Adam(self.actor.parameters(), rate)
        self.critic_optimizer = th.optim.Adam(self.critic.parameters(), rate)
        self.ent_coef_optimizer = th.optim.Adam([self.policy.log_ent_coef], rate)
        self._reset_ent_coef()

    def _optimizers(self) -> tuple[th.optim.Optimizer, ...]:
        return self.actor_optimizer, self.critic_optimizer, self.ent_coef_optimizer

    def _set_learning_rate(self, rate: float) -> None:
        for optimizer in self._optimizers():
            update_learning_rate(optimizer, rate)
        self.logger.record("train/learning_rate", rate)

    def _actor_turns(self, gradient_steps: int) -> list[bool]:
        """For each of the next updates, whether it steps the actor too."""
        return [(self._n_updates + i + 1) % self.policy_delay == 0 for i in range(gradient_steps)]

    def _reset_ent_coef(self) -> None:
        self.policy.log_ent_coef.data.fill_(math.log(initial_ent_coef(self.ent_coef)))

    def _apply_overrides(self, previous: dict[str, Any]) -> None:
        super()._apply_overrides(previous)
        if previous.get("torch_compile", self.torch_compile) != self.torch_compile:
            self._runner = None

    def _override_ent_coef(self, previous: str | float) -> None:
        if self.ent_coef not in (previous, "auto") or (self.ent_coef == "auto" and previous == 0):
            self._reset_ent_coef()

    def _override_target_entropy(self) -> None:
        """Each update reads it anew."""

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        if self._runner is not None and not self._runner.compiled:
            # This run may be long enough to compile where the last was not.
            self._runner = None
        return super()._setup_learn(*args, **kwargs)

    def _updates_ahead(self) -> float:
        assert isinstance(self.train_freq, TrainFreq)
        steps_per_round = self.n_envs * self.train_freq.frequency
        if self.train_freq.unit == TrainFrequencyUnit.EPISODE:
            steps_per_round = max(self.num_timesteps - self._num_timesteps_at_start, 1)
        return (self._total_timesteps - self.num_timesteps) * self._updates_due(steps_per_round) / steps_per_round

    def _least_updates_to_compile(self) -> float:
        return MIN_UPDATES_TO_COMPILE

    def _choose_runner(self, n_updates: float) -> None:
        # PyTorch's compiler is a prototype on Apple's GPUs, and compiled code in other threads would wait for a lock.
        is_suited = self.device.type in ("cpu", "cuda") and threading.current_thread() is threading.main_thread()
        is_worth_it = is_suited and n_updates >= self._least_updates_to_compile()
        compiled = is_worth_it if self.torch_compile == "auto" else bool(self.torch_compile)
        self._restore_runner(compiled, bfloat16=True)
        self.logger.info(f"torch_compile={self.torch_compile!r}: {NOTICE if compiled else 'running eagerly'}")

    def _update_runner(self) -> UpdateRunner:
        if self._runner is None:
            self._choose_runner(self._updates_ahead())
        assert self._runner is not None
        return self._runner

    def _runner_state(self) -> dict[str, Any]:
        """For a checkpoint, since each way to run the update rounds differently."""
        self._record_losses()
        return {"compiled": None if self._runner is None else self._runner.compiled, "bfloat16": self._bfloat16}

    def _restore_runner(self, compiled: bool | None, bfloat16: bool = False) -> None:
        self._runner = None if compiled is None else UpdateRunner(compiled, self.torch_compile != "auto", self.device)
        self._bfloat16 = bool(compiled) and bfloat16 and has_fast_bfloat16(self.device)

    def _auto_target_entropy(self) -> float:
        return -self.policy.action_dim

    def _learner(self) -> tuple[Structure, Learner]:
        self._update_runner()
        target_entropy = float(self._auto_target_entropy() if self.target_entropy == "auto" else self.target_entropy)
        critic, learns = self.policy.critic.function._replace(bfloat16=self._bfloat16), str(self.ent_coef).startswith("auto")
        if not learns:
            self._reset_ent_coef()
        actor, critics, ent_coef = map(adam_state, self._optimizers())
        learner = Learner(actor, critics, ent_coef, self.policy.critic_target.detached())
        return Structure(critic, self.tau, target_entropy, learns), learner

    def _log_updates(self, loss_sums: Tensor, with_actor: list[bool]) -> None:
        """Count them. Their losses stay on a GPU until the logs are written, so that nothing waits for it."""
        self._n_updates += len(with_actor)
        self._unlogged = loss_sums, len(with_actor), sum(with_actor)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/compiled", int(self._update_runner().compiled))
        if self.device.type == "cpu":
            self._record_losses()

    def _record_losses(self) -> None:
        if self._unlogged is not None:
            (losses, n_critic_steps, n_actor_steps), self._unlogged = self._unlogged, None
            self.logger.record("train/ent_coef", math.exp(self.policy.log_ent_coef.item()))
            self.logger.record("train/critic_loss", losses[0].item() / n_critic_steps)
            if n_actor_steps > 0:
                self.logger.record("train/actor_loss", losses[1].item() / n_actor_steps)
                if str(self.ent_coef).startswith("auto"):
                    self.logger.record("train/ent_coef_loss", losses[2].item() / n_actor_steps)

    def dump_logs(self) -> None:
        """As in SB3, with the losses of the last updates."""
        self._record_losses()
        super().dump_logs()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "actor", "critic", "_runner", "_bfloat16", "_unlogged"]
