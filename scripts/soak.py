"""Run the quadruple tank as a service under limits, with spikes, frozen sensors, outages and kills.

    python scripts/quad_tank_logs.py --seed 0 limited
    python scripts/soak.py logs/quad_tank_logs/seed_0/limited.zip

It prints one line of JSON: the saved steps that a restart lacked, the steps that broke a limit and how many of those
followed from an outage, the peak memory of each life of the service, the longest call of ``observe``, and the final cost
without the shield and with it. With ``--kills 0`` there are no faults either. With ``--max-outage 0`` the controller is not
told how long an outage lasts.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from compare_quad_tank import score_model
from quad_tank_logs import HIGHEST, MOST_CHANGE

from sb3_ext import HMBSAC

SAVE_FREQ = 50
# For each step: a reading of 9999, a sensor that freezes for a minute, and a plant that cannot be reached for a while.
SPIKE_CHANCE, FREEZE_CHANCE, OUTAGE_CHANCE, FREEZE_STEPS, OUTAGE_STEPS = 2e-3, 5e-4, 1e-3, 12, 5
# The steps in which a pump gets from full to below its usual voltage, under the limit on a change.
STEPS_TO_STOP = 2


class FaultySensors(gym.ObservationWrapper):
    def __init__(self, env: gym.Env, rng: np.random.Generator) -> None:
        super().__init__(env)
        self.rng, self.n_frozen, self.column, self.held = rng, 0, 0, 0.0

    def observation(self, obs: np.ndarray) -> np.ndarray:
        if self.n_frozen == 0 and self.rng.random() < FREEZE_CHANCE:
            self.n_frozen, self.column = FREEZE_STEPS, self.rng.integers(4)
            self.held = obs[self.column]
        if self.n_frozen > 0:
            self.n_frozen, obs[self.column] = self.n_frozen - 1, self.held
        if self.rng.random() < SPIKE_CHANCE:
            obs[self.rng.integers(4)] = 9999
        return obs


class Referee(gym.Wrapper):
    """Counts the steps that break a limit, by the true levels and by the volts that reach the pumps.

    A stay above the limit is also counted as blind if it begins in an outage, or before a pump can then stop.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.n_broken, self.n_broken_blind, self.last = 0, 0, None
        self.n_blind, self.was_over, self.began_blind = 0, False, False

    def begin_outage(self) -> None:
        self.n_blind = OUTAGE_STEPS + STEPS_TO_STOP

    def reset(self, **kwargs: Any) -> Any:
        self.last, self.was_over = None, False
        return super().reset(**kwargs)

    def step(self, action: np.ndarray) -> Any:
        result = super().step(action)
        has_jumped = self.last is not None and abs(action - self.last).max() > MOST_CHANGE + 1e-4
        is_over = bool(self.unwrapped.levels[:2].max() > HIGHEST)
        if not self.was_over:
            self.began_blind = self.n_blind > 0
        self.n_broken += bool(has_jumped or is_over)
        self.n_broken_blind += is_over and self.began_blind and not has_jumped
        self.last, self.was_over, self.n_blind = action, is_over, max(self.n_blind - 1, 0)
        return result


def serve(file: Path, n_steps: int, is_faulty: bool) -> None:
    """One life of the service. It reports after loading, and after each save."""
    warnings.simplefilter("ignore")
    model, longest = HMBSAC.load(file), 0.0
    rng, plant = np.random.default_rng(model.num_timesteps), Referee(gym.make("SB3Ext/QuadTank-v0"))
    env = FaultySensors(plant, rng) if is_faulty else plant
    obs = env.reset(seed=10_000 + model.num_timesteps)[0]

    def report() -> None:
        # Linux counts in KiB.
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        counts = {"held": model.replay_buffer.size(), "steps": model.num_timesteps, "broken": plant.n_broken}
        print(json.dumps(counts | {"blind": plant.n_broken_blind, "mib": memory, "longest": longest}), flush=True)

    report()
    while model.num_timesteps < n_steps:
        action = model.act(obs)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        if is_faulty and rng.random() < OUTAGE_CHANCE:
            model.skip_step()
            plant.begin_outage()
            for _ in range(OUTAGE_STEPS * (not terminated and not truncated)):
                next_obs, _, terminated, truncated, _ = env.step(action)
        else:
            start = time.perf_counter()
            model.observe(obs, action, reward, next_obs, terminated, truncated)
            longest = max(longest, time.perf_counter() - start)
            if model.num_timesteps % SAVE_FREQ == 0 or model.num_timesteps == n_steps:
                model.save(file, with_steps=True)
                report()
        obs = env.reset()[0] if terminated or truncated else next_obs


def soak(source: Path, n_steps: int, n_kills: int, max_outage: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    kills, last, n_lost, lives = sorted(rng.integers(n_steps - SAVE_FREQ, size=n_kills)), {"held": 0}, 0, []
    with tempfile.TemporaryDirectory() as folder:
        HMBSAC.load(source, max_outage=max_outage).save(file := str(Path(folder) / "model.zip"))
        for kill_at in [*kills, np.inf]:
            command = [sys.executable, __file__, file, "--steps", str(n_steps), "--kills", str(n_kills), "--serve"]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as service:
                for index, line in enumerate(service.stdout):
                    n_lost += max(last["held"] - json.loads(line)["held"], 0) * (index == 0)
                    if (last := json.loads(line))["steps"] >= kill_at:
                        time.sleep(rng.uniform(0, 5))
                        service.kill()
                        kill_at = np.inf
            lives.append(last)
        if last["steps"] < n_steps:
            sys.exit(f"The service stopped at step {last['steps']}.")
        model = HMBSAC.load(file)
    return {
        "kills": n_kills,
        "saved_steps_lost": n_lost,
        "limits_broken": sum(life["broken"] for life in lives),
        "of_those_in_outages": sum(life["blind"] for life in lives),
        "peak_mib": [life["mib"] for life in lives],
        "longest_observe_s": round(max(life["longest"] for life in lives), 2),
        "cost_and_overflows": {"policy": score_model(model.policy), "shielded": score_model(model)},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="one that has learned from the logs, and was saved with its steps")
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--max-outage", type=int, default=OUTAGE_STEPS)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(args.model, args.steps, args.kills > 0)
    print(json.dumps(soak(args.model, args.steps, args.kills, args.max_outage)))


if __name__ == "__main__":
    main()
