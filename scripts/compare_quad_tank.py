"""Score the final policies of a QuadTank sweep and the PI controller on the same episodes.

    python scripts/compare_quad_tank.py logs/quad_tank

An episode's cost depends mostly on how its setpoints jump, so only the same episodes give a precise ratio.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_ext import HMBSAC
from sb3_ext.envs.quad_tank import QuadTankPI

EPISODES = range(100)


def score(make_controller: Callable[[], Any], episodes: range = EPISODES, **env_kwargs: Any) -> tuple[float, int]:
    """The mean cost of an episode, and the number of overflows."""
    env, cost, n_overflows = gym.make("SB3Ext/QuadTank-v0", **env_kwargs), 0.0, 0
    for seed in episodes:
        obs, controller, overflow, timed_out = env.reset(seed=seed)[0], make_controller(), False, False
        controller.reset()
        while not (overflow or timed_out):
            obs, reward, overflow, timed_out, _ = env.step(controller(obs))
            cost -= float(reward)
        n_overflows += overflow
    return cost / len(episodes), n_overflows


def score_model(model: Any, **env_kwargs: Any) -> tuple[float, int]:
    """The same for a model's deterministic policy, with the episodes side by side."""
    envs = [gym.make("SB3Ext/QuadTank-v0", **env_kwargs) for _ in EPISODES]
    obs = np.array([env.reset(seed=seed)[0] for seed, env in zip(EPISODES, envs, strict=True)])
    running, state, cost, n_overflows = set(EPISODES), None, 0.0, 0
    while running:
        actions, state = model.predict(obs, state, np.full(len(obs), state is None), deterministic=True)
        for row in sorted(running):
            obs[row], reward, overflow, timed_out, _ = envs[row].step(actions[row])
            cost, n_overflows = cost - float(reward), n_overflows + overflow
            if overflow or timed_out:
                running.remove(row)
    return cost / len(EPISODES), n_overflows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("logs", type=Path)
    paths = sorted(parser.parse_args().logs.rglob("SB3Ext-QuadTank-v0.zip"))
    if not paths:
        parser.error("that folder holds no final model for SB3Ext/QuadTank-v0")
    baseline, n_overflows = score(QuadTankPI)
    print(f"PI: cost {baseline:.1f}, {n_overflows} overflows")
    for path in paths:
        cost, n_overflows = score_model(HMBSAC.load(path, device="cpu"))
        print(f"{path}: cost {cost:.1f}, {cost / baseline:.2f} times the PI's, {n_overflows} overflows")


if __name__ == "__main__":
    main()
