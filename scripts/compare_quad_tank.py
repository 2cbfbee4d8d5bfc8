"""Score the final policies of a QuadTank sweep and the PI controller on the same episodes.

    python scripts/compare_quad_tank.py logs/quad_tank

An episode's cost depends mostly on how its setpoints jump, so only the same episodes give a precise ratio.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import gymnasium as gym
import numpy as np

from sb3_ext import HMBSAC
from sb3_ext.envs.quad_tank import QuadTankPI

N_EPISODES = 100
Controller = Callable[[np.ndarray], np.ndarray]


def score(make_controller: Callable[[], Controller]) -> tuple[float, int]:
    """The mean cost of an episode, and the number of overflows."""
    env, cost, n_overflows = gym.make("SB3Ext/QuadTank-v0"), 0.0, 0
    for seed in range(N_EPISODES):
        obs, controller, overflow, timed_out = env.reset(seed=seed)[0], make_controller(), False, False
        while not (overflow or timed_out):
            obs, reward, overflow, timed_out, _ = env.step(controller(obs))
            cost -= float(reward)
        n_overflows += overflow
    return cost / N_EPISODES, n_overflows


def score_model(path: Path) -> tuple[float, int]:
    model = HMBSAC.load(path, device="cpu")
    return score(lambda: lambda obs: model.predict(obs, deterministic=True)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("logs", type=Path)
    paths = sorted(parser.parse_args().logs.rglob("SB3Ext-QuadTank-v0.zip"))
    if not paths:
        parser.error("that folder holds no final model for SB3Ext/QuadTank-v0")
    baseline, n_overflows = score(QuadTankPI)
    print(f"PI: cost {baseline:.1f}, {n_overflows} overflows")
    for path in paths:
        cost, n_overflows = score_model(path)
        print(f"{path}: cost {cost:.1f}, {cost / baseline:.2f} times the PI's, {n_overflows} overflows")


if __name__ == "__main__":
    main()
