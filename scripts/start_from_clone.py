"""How far an algorithm that starts as a clone falls, and where it ends. It prints a row for each run.

python scripts/start_from_clone.py --env Pendulum-v1 --algos ppo a2c --steps 40000
"""

import argparse
import time
from ast import literal_eval

import gymnasium as gym
import numpy as np
from stable_baselines3 import A2C, PPO, SAC, TD3
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ext import BC, DAC, GAIL

ALGORITHMS = {cls.__name__.lower(): cls for cls in (PPO, A2C, SAC, TD3, GAIL, DAC)}
N_EPISODES = 10


def lander_episodes(seed):
    """Of the controller that comes with Gymnasium. It needs Box2D."""
    from gymnasium.envs.box2d.lunar_lander import heuristic

    env, steps = gym.make("LunarLanderContinuous-v3"), []
    for episode in range(30):
        obs, ended = env.reset(seed=1000 * seed + episode)[0], False
        while not ended:
            action = heuristic(env, obs)
            following, _, terminated, truncated, _ = env.step(action)
            steps.append((obs, action, terminated, truncated))
            obs, ended = following, terminated or truncated
    return dict(
        zip(("observations", "actions", "terminations", "truncations"), map(np.array, zip(*steps, strict=True)), strict=True)
    )


def score(model, env_id):
    """Always from the same starts."""
    return evaluate_policy(model, make_vec_env(env_id, N_EPISODES, seed=9000), N_EPISODES)[0]


class RandomActions:
    def __init__(self, space):
        self.space = space
        space.seed(0)

    def predict(self, obs, **_):
        return np.stack([self.space.sample() for _ in obs]), None


class Scores(BaseCallback):
    def __init__(self, env_id, interval):
        super().__init__()
        self.env_id, self.interval, self.scores = env_id, interval, []

    def _on_step(self):
        if self.num_timesteps % self.interval == 0:
            self.scores.append(score(self.model, self.env_id))
        return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="Pendulum-v1", choices=["Pendulum-v1", "LunarLanderContinuous-v3"])
    parser.add_argument("--algos", nargs="+", default=list(ALGORITHMS), choices=ALGORITHMS)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--cloning-steps", type=int, default=3000, help="few make a poor clone")
    parser.add_argument("--settings", type=literal_eval, default={}, help="for start, such as \"{'guarded': False}\"")
    args = parser.parse_args()
    print(f"Random actions: {score(RandomActions(gym.make(args.env).action_space), args.env):.0f}")
    for seed in args.seeds:
        data = "shipped:Pendulum-v1" if args.env == "Pendulum-v1" else lander_episodes(seed)
        clone = BC("MlpPolicy", args.env, data, seed=seed).learn(args.cloning_steps)
        print(f"Seed {seed}, clone: {score(clone, args.env):.0f}")
        for name in args.algos:
            started, model = time.process_time(), clone.start(ALGORITHMS[name], args.env, seed=seed, **args.settings)
            first, curve = score(model, args.env), Scores(args.env, args.steps // 10)
            model.learn(args.steps, curve)
            scores = [first, *curve.scores, score(model, args.env)]
            print(
                f"  {name}: {' '.join(f'{each:.0f}' for each in scores)} ({time.process_time() - started:.0f} s)",
                flush=True,
            )


if __name__ == "__main__":
    main()
