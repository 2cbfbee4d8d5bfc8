"""Time a step of DAC, with all its learning, beside a step of stock SAC on Hopper. Both have their defaults.

python scripts/bench_dac.py
"""

import gymnasium as gym
import numpy as np
from bench_model_based import ENV, STEPS, compare, steps
from stable_baselines3 import SAC

from sb3_ext import DAC

if __name__ == "__main__":
    # What the demonstrations show makes no difference to the time.
    env = gym.make(ENV)
    spaces = {"observations": env.observation_space, "actions": env.action_space}
    data = {name: np.array([space.sample() for _ in range(1000)]) for name, space in spaces.items()}
    models = DAC("MlpPolicy", ENV, data, pretrain_steps=0, torch_compile=True).learn(520), SAC("MlpPolicy", ENV).learn(120)
    compare("A step with all its learning", {"DAC": steps(models[0], 1), "stock SAC": steps(models[1], 1)}, STEPS, 3)
