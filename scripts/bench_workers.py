"""Training steps per second of two workers against one. Run it on an idle machine, from the project's folder:

    python -m scripts.bench_workers

Each worker has the same settings as the single one. Two runs that never talk to each other show what the machine can give.
"""

import statistics
import sys
import tempfile
import time

import torch as th
from stable_baselines3 import DDPG, PPO, SAC, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.parallel import data_parallel
from sb3_ext.parallel.launching import following, leading
from sb3_ext.parallel.saving import SharedResumableCallback
from sb3_ext.robotics import DepthHistoryPolicy

N_ROUNDS = 7


def arm():
    env = VecNormalize(make_vec_env("SB3Ext/ArmReach-v0", 4), norm_reward=False)
    her = dict(replay_buffer_class=HerReplayBuffer, buffer_size=20_000, learning_starts=200)
    return DDPG("MultiInputPolicy", env, policy_kwargs=dict(net_arch=[64, 64]), **her)


def underwater():
    network = dict(net_arch=[], features_extractor_kwargs=dict(features_dim=128, image_dim=64, filters=(16, 32, 32)))
    env = VecNormalize(make_vec_env("SB3Ext/UnderwaterNav-v0", 16))
    return PPO(DepthHistoryPolicy, env, n_steps=64, batch_size=256, n_epochs=4, policy_kwargs=network)


# How to build a model, and one worker's steps in a round.
CASES = {
    "DDPG with HER on the arm": (arm, 800),
    "SAC on Pendulum-v1": (lambda: SAC("MlpPolicy", "Pendulum-v1", buffer_size=5000, learning_starts=10), 40),
    "PPO on Pendulum-v1": (lambda: PPO("MlpPolicy", make_vec_env("Pendulum-v1", 4), n_steps=256), 1024),
    "PPO on the underwater task": (underwater, 1024),
}


def seconds(workers, model, n_steps, callback=None):
    """Until the last worker is done. One without a model waits."""
    workers.sum([0])
    start = time.perf_counter()
    if model is not None:
        model.learn(n_steps, callback, reset_num_timesteps=False)
    workers.sum([0])
    return time.perf_counter() - start


class VotesAlone(SharedResumableCallback):
    """The workers of a real run also agree, before each rollout, on whether to save."""

    def _save(self, *_, **__):
        self._saved_at = self.model.num_timesteps


def measure(workers):
    th.set_num_threads(1)
    for name, (build, n_steps) in CASES.items():
        plain, shared, rounds = build(), data_parallel(build(), workers), []
        with tempfile.TemporaryDirectory() as folder:
            for _ in range(1 + N_ROUNDS):
                one = n_steps / seconds(workers, plain if workers.is_leader else None, n_steps)
                apart = 2 * n_steps / seconds(workers, plain, n_steps)
                together = 2 * n_steps / seconds(workers, shared, 2 * n_steps, VotesAlone(workers, 0, folder))
                rounds.append((one, together, together / one, apart / one))
        # The first round warms up.
        one, together, ratio, ceiling = map(statistics.median, zip(*rounds[1:], strict=True))
        print(f"| {name} | {one:,.0f} | {together:,.0f} | {ratio:.2f} | {ceiling:.2f} |", flush=True)


if __name__ == "__main__":
    with following() if len(sys.argv) > 1 else leading(2, "scripts.bench_workers") as team:
        measure(team)
