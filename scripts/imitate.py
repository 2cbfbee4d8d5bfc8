"""Score an imitator's final policy, for docs/imitation.md: 0 is the return of random actions, and 1 the expert's.

    python scripts/imitate.py dac Hopper-v5 hopper_expert.npz --steps 200000 --seeds 0 1 2

It uses the algorithm's ``default`` entry, and prints a line of JSON for each seed.
"""

import argparse
import ast
import json
import time
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ext._registry import ALGORITHMS
from sb3_ext.common.spaces import take
from sb3_ext.common.yaml_files import read_mapping
from sb3_ext.demonstrations import Demonstrations, load_demonstrations

N_EPISODES = 20


class Random:
    def __init__(self, space: gym.Space) -> None:
        self.space = space
        space.seed(0)

    def predict(self, obs: np.ndarray, *args: Any, **kwargs: Any) -> tuple[np.ndarray, None]:
        return np.array([self.space.sample() for _ in obs]), None


def one_episode(data: Demonstrations, index: int) -> Demonstrations:
    steps = slice([0, *data.ends][index], data.ends[index])
    fields = (data.observations, data.actions, data.terminations, data.truncations, data.rewards)
    return Demonstrations(*(take(field, steps) for field in fields), take(data.finals(), [index]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("algo", choices=["bc", "dac", "gail"])
    parser.add_argument("env")
    parser.add_argument("demonstrations")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--episode", type=int, help="learn from this episode alone")
    parser.add_argument("--also-at", type=int, nargs="+", default=[], help="steps at which to score on the way")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="for an ablation")
    args = parser.parse_args()

    data, evaluation = load_demonstrations(args.demonstrations, gym.make(args.env)), make_vec_env(args.env, N_EPISODES)

    def mean_return(policy: Any) -> float:
        evaluation.seed(10_000)
        return float(np.mean(evaluate_policy(policy, evaluation, N_EPISODES, return_episode_rewards=True)[0]))

    expert, random = float(np.sum(data.rewards) / len(data.ends)), mean_return(Random(evaluation.action_space))
    entry = read_mapping(ALGORITHMS[args.algo].hyperparams)["default"]
    entry |= {name: ast.literal_eval(value) for name, value in (pair.split("=") for pair in args.set)}
    policy, n_envs, _ = entry.pop("policy"), entry.pop("n_envs", 1), entry.pop("n_timesteps")
    for seed in args.seeds:
        shown = data if args.episode is None else one_episode(data, args.episode)
        model = ALGORITHMS[args.algo].cls(policy, make_vec_env(args.env, n_envs, seed), shown, seed=seed, **entry)
        scores, start = {}, time.perf_counter()

        def score(*_: Any, model: Any = model, scores: dict[int, float] = scores, final: bool = False) -> bool:
            if final or model.num_timesteps in args.also_at:
                scores[model.num_timesteps] = round((mean_return(model) - random) / (expert - random), 3)
                print(f"step {model.num_timesteps}: {scores[model.num_timesteps]}", flush=True)
            return True

        model.learn(args.steps, score)
        score(final=True)
        figures = {"expert": round(expert), "random": round(random), "seconds": round(time.perf_counter() - start)}
        print(
            json.dumps({"algo": args.algo, "env": args.env, "seed": seed, "set": args.set, "scores": scores} | figures),
            flush=True,
        )


if __name__ == "__main__":
    main()
