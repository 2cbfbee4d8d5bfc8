"""Fit MetricRL's rules, a decision tree or a linear policy to a teacher, for docs/metricrl.md.

    python scripts/distil.py Pendulum-v1 logs/ppo/Pendulum-v1_1 --steps 50000 --students rules:20 tree:20 linear

It prints a line of JSON for each student, with the return of each seed. A score of 0 is random actions, and 1 the teacher.
The tree and the linear policy go through MetricRL's own rollouts, lessons and trials, and imitate for the whole run.
"""

import argparse
import json
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from sklearn.tree import DecisionTreeRegressor
from stable_baselines3.common.env_util import make_vec_env

from sb3_ext import MetricRL
from sb3_ext.metricrl import metricrl
from sb3_ext.metricrl.teaching import Teacher

Student = Callable[[np.ndarray], np.ndarray]


def fit_tree(states: np.ndarray, actions: np.ndarray, bound: np.ndarray, size: int) -> Student:
    return DecisionTreeRegressor(max_leaf_nodes=size).fit(states, actions).predict


def fit_linear(states: np.ndarray, actions: np.ndarray, bound: np.ndarray, size: int) -> Student:
    """As for the rules, to overshoot an action that lies on a bound is no miss."""
    inputs, columns = np.c_[states, np.ones(len(states))].astype(float), []
    for targets in (actions / bound).T:
        counts = np.ones(len(inputs), bool)
        for _ in range(10):
            gains = np.linalg.lstsq(inputs[counts], targets[counts], rcond=1e-8)[0]
            counts = (np.abs(targets) < 1) | (inputs @ gains * targets < 1)
        columns.append(gains)
    return lambda obs: np.c_[obs, np.ones(len(obs))] @ np.transpose(columns) * bound


def baseline(fit: Callable[..., Student], size: int, env: Any, teacher: str, steps: int, seed: int) -> Student:
    """A MetricRL whose mean is another student's. Its first weight numbers the student, so that the best one comes back."""
    model = MetricRL("MlpPolicy", env, teacher=teacher, critic_epochs=1, seed=seed)
    policy, bound = model.policy, env.action_space.high
    students: list[Student] = [lambda obs: np.zeros((len(obs), len(bound)))] * 2

    def act(obs: np.ndarray) -> np.ndarray:
        return students[int(policy.weights[0].item())](obs).reshape(len(obs), -1)

    def refit(_: Any, lessons: np.ndarray) -> None:
        students.append(fit(lessons[:, : -len(bound)], lessons[:, -len(bound) :], bound, size))
        policy.weights.data[0] = len(students) - 1
        policy.log_std.data[:] = math.log(metricrl.TAUGHT_NOISE)

    vars(policy)["mean"], vars(model)["_fit"] = lambda states: th.as_tensor(act(states.numpy())).float(), refit
    kept, (metricrl.PATIENCE, metricrl.IMITATION_SHARE) = (metricrl.PATIENCE, metricrl.IMITATION_SHARE), (steps, 2)
    model.learn(steps)
    metricrl.PATIENCE, metricrl.IMITATION_SHARE = kept
    return act


def mean_return(act: Student, env: Any) -> float:
    """Of one episode in each environment, from the same starts every time."""
    env.seed(10_000)
    obs, returns, is_running = env.reset(), np.zeros(env.num_envs), np.ones(env.num_envs, bool)
    while is_running.any():
        obs, rewards, dones, _ = env.step(act(obs).clip(env.action_space.low, env.action_space.high))
        returns, is_running = returns + rewards * is_running, is_running & ~dones
    return round(returns.mean().item(), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("env", help="its actions must lie between -b and b")
    parser.add_argument("teacher", help="a Zoo run's folder, or a saved model")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--students", nargs="+", default=["rules:20", "rules:8", "tree:20", "tree:8", "linear"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[40, 41, 42, 43, 44])
    parser.add_argument("--episodes", type=int, default=20)
    args = parser.parse_args()

    evaluation = make_vec_env(args.env, args.episodes)
    space = evaluation.action_space
    space.seed(0)
    random = mean_return(lambda obs: np.array([space.sample() for _ in obs]), evaluation)
    taught = mean_return(Teacher(args.teacher, args.episodes, evaluation.observation_space, space).ask, evaluation)
    for student in args.students:
        kind, _, size = student.partition(":")
        returns, start = [], time.perf_counter()
        for seed in args.seeds:
            env = make_vec_env(args.env, 16, seed)
            if kind == "rules":
                model = MetricRL("MlpPolicy", env, teacher=args.teacher, n_experts=int(size), seed=seed).learn(args.steps)
                act = lambda obs, model=model: model.predict(obs, deterministic=True)[0]  # noqa: E731
            else:
                act = baseline(
                    {"tree": fit_tree, "linear": fit_linear}[kind], int(size or 0), env, args.teacher, args.steps, seed
                )
            returns.append(mean_return(act, evaluation))
        result = {"env": args.env, "student": student, "random": random, "teacher": taught, "returns": returns}
        score, seconds = (np.mean(returns) - random) / (taught - random), (time.perf_counter() - start) / len(returns)
        print(json.dumps(result | {"score": round(score, 3), "seconds": round(seconds)}), flush=True)


if __name__ == "__main__":
    main()
