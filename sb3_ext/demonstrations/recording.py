"""Plays a policy and keeps what the environment itself saw."""

import numpy as np
from stable_baselines3.common.type_aliases import PolicyPredictor
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_ext.common.pipeline import ObservationPipeline
from sb3_ext.common.playing import acting, play
from sb3_ext.common.spaces import Batch, map_parts, stack, take
from sb3_ext.demonstrations.data import Demonstrations
from sb3_ext.demonstrations.loading import env_id_of


def _copy(obs: Batch) -> Batch:
    return map_parts(np.array, obs)


class _Tap(VecEnvWrapper):
    """Sits beneath the normalisation, which would also rewrite each final observation."""

    def __init__(self, venv: VecEnv, max_episode_steps: int) -> None:
        super().__init__(venv)
        self.max_episode_steps, self.age = max_episode_steps, 0
        self.observations: list[Batch] = []
        self.finals: list[Batch] = []
        self.outcomes: list[tuple[float, bool, bool]] = []

    def _keep(self, obs: VecEnvObs) -> None:
        self.observations.append(_copy(take(obs, 0)))

    def reset(self) -> VecEnvObs:
        self._keep(obs := self.venv.reset())
        return obs

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos = self.venv.step_wait()
        self.age += 1
        if self.age == self.max_episode_steps and not dones[0]:
            infos[0] |= {"terminal_observation": take(obs, 0), "TimeLimit.truncated": True}
            obs, dones[0] = self.venv.reset(), True
        truncated = bool(dones[0] and infos[0].get("TimeLimit.truncated"))
        self.outcomes.append((rewards[0], dones[0] and not truncated, truncated))
        if dones[0]:
            self.age = 0
            self.finals.append(_copy(infos[0]["terminal_observation"]))
        self._keep(obs)
        return obs, rewards, dones, infos


def record_demonstrations(
    policy: PolicyPredictor, env: VecEnv, n_episodes: int, deterministic: bool = True, max_episode_steps: int = 100_000
) -> Demonstrations:
    """Whole episodes of ``policy``, with raw observations and rewards.

    :param env: One environment, with the wrappers and statistics that the policy was trained with.
    :param max_episode_steps: Where an episode is cut off, if the environment never ends it.
    :param policy: A model, or anything else with SB3's ``predict``.
    :param n_episodes: How many to record.
    :param deterministic: Passed on to ``predict``.
    """
    if env.num_envs != 1 or n_episodes < 1:
        raise ValueError(f"Recording needs one environment and at least one episode, got {env.num_envs} and {n_episodes}.")
    pipeline = ObservationPipeline(env)
    tap = _Tap(pipeline.source, max_episode_steps)
    for layer in pipeline.layers[-1:]:
        layer.venv = tap
    try:
        actions = [step.action[0] for step in play(env if pipeline.layers else tap, acting(policy, deterministic), n_episodes)]
    finally:
        for layer in pipeline.layers[-1:]:
            layer.venv = tap.venv
    rewards, terminations, truncations = map(np.array, zip(*tap.outcomes, strict=True))
    observations, finals = stack(tap.observations[:-1]), stack(tap.finals)
    return Demonstrations(observations, np.array(actions), terminations, truncations, rewards, finals, env_id_of(env))
