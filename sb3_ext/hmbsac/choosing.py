"""Decides which actor ``predict`` uses. Updates can make a good policy worse, so the newest is not always the one."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.noise import ActionNoise

from sb3_ext.hmbsac import real_trials, rules
from sb3_ext.hmbsac.real_trials import RealTrials
from sb3_ext.hmbsac.start_states import visited_states
from sb3_ext.hmbsac.training import Training
from sb3_ext.offpolicy.transitions import RealData


class Choosing(Training):
    """The average actor takes over unless there is evidence against it, which depends on the kind of task.

    A small task has trials in the model. A larger one has trials in real episodes if these terminate, and otherwise a
    watch on the real rewards.
    """

    # The best mean reward over ``rules.PLENTY`` steps in a row, and how much data there was when it was last about matched.
    _record_reward, _n_at_record = 0.0, 0
    # None while no such trials are held.
    _real_trials: RealTrials | None = None

    def _update_agent(
        self, real: RealData, n_real: int, gradient_steps: int, batch_size: int, with_actor: bool = True
    ) -> None:
        super()._update_agent(real, n_real, gradient_steps, batch_size, with_actor)
        if self.gradient_horizon > 0 and self._average_takes_over(real, gradient_steps, n_real < batch_size):
            self.policy.choose_average()

    def _average_takes_over(self, real: RealData, n_new_updates: int, uses_model: bool) -> bool:
        if not uses_model or self._pessimism() > 0:
            return True
        is_due = self._n_updates % rules.TRIAL_FREQ < n_new_updates
        # Beside a cliff, the few starts that go over it would decide the trial.
        if rules.holds_trials(self._task_size(), self._n_updates) and not self.world_model.units().has_cliff():
            return is_due and not self._loses_imagined_trial(real)
        # Once the task is known to have changed, earlier rewards are no measure.
        if self._falls_end_nothing() and self._n_current is None and self._n_known() >= rules.PLENTY:
            return is_due and not self._is_in_slump(real)
        if self._real_trials is not None and self._real_trials.record is not None:
            self.logger.record("train/trial_record", self._real_trials.record)
        return self._real_trials is None

    def _loses_imagined_trial(self, real: RealData) -> bool:
        with self._timed("rollouts"):
            starts = visited_states(real, self.world_model, self.batch_size)
            # Twice the discount's horizon, so that a slow drift toward a failure shows.
            trial = 2 * rules.trial_length(self.gamma), self.gamma**0.5
            gain = float(self._simulator(self.batch_size).compare_actors(starts, *trial).mean())
        self.logger.record("imagined/trial_gain", gain)
        return gain < 0

    def _is_in_slump(self, real: RealData) -> bool:
        reward, deviation = real.latest(rules.PLENTY).reward.mean(), real.sample(rules.PLENTY).reward.std()
        n_known = self._n_known()
        self._record_reward, self._n_at_record = rules.next_record(
            self._record_reward, self._n_at_record, float(reward), float(deviation), n_known
        )
        self.logger.record("train/slump_length", n_known - self._n_at_record)
        return n_known > self._n_at_record

    def _holds_real_trials(self) -> bool:
        """With more environments than ``CYCLE``, a verdict from the first one would come too late."""
        return (
            self.gradient_horizon > 0
            and self.n_envs <= real_trials.CYCLE
            and rules.guards_against_falls(self._task_size(), self._n_current or self._n_known())
            and not self._falls_end_nothing()
            and self._n_updates > 0
            and self._n_real(self.batch_size) < self.batch_size
            and self._pessimism() == 0
        )

    def _on_env_reset(self) -> None:
        self._advance_trials(episode_ended=True)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        action, scaled = super()._sample_action(learning_starts, action_noise, n_envs)
        if self._real_trials is not None and self._real_trials.is_open:
            with th.no_grad():
                tried = self.policy.tried_actions(self.policy.obs_to_tensor(self._last_obs)[0])  # type: ignore[arg-type]
            scaled[0] = tried[0].cpu().numpy().reshape(scaled[0].shape)
            action = self.policy.unscale_action(scaled)
        return action, scaled

    def _store_transition(
        self, replay_buffer: Any, action: Any, new_obs: Any, reward: Any, dones: np.ndarray, infos: Any
    ) -> None:
        super()._store_transition(replay_buffer, action, new_obs, reward, dones, infos)
        if self._real_trials is not None:
            earned = reward if self._vec_normalize_env is None else self._vec_normalize_env.get_original_reward()
            self._real_trials.count_step(float(earned[0]), self.n_envs)
        self._advance_trials(episode_ended=bool(dones[0]))

    def _advance_trials(self, episode_ended: bool) -> None:
        if not self._holds_real_trials():
            self._real_trials = None
            return
        trials = self._real_trials = self._real_trials or RealTrials()
        if (episode_ended or trials.age >= real_trials.TRIAL_STEPS) and trials.end_episode():
            self.policy.choose_tried()
        if trials.is_due(episode_ended):
            trials.open()
            self.policy.put_on_trial(again=trials.record is None)
