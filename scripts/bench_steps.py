"""Environment steps per second of training, beside the nearest stock algorithm at the same settings.

    python scripts/bench_steps.py [gail metricrl ...]

Each figure is the median of interleaved rounds, in CPU time on one thread, without evaluation or logging.
"""

import argparse
import statistics
import time

import torch as th
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_ext._registry import ALGORITHMS
from sb3_ext.common.yaml_files import read_mapping

PPO_SETTINGS = ("n_steps", "batch_size", "n_epochs")
DQN_SETTINGS = ("train_freq", "gradient_steps", "batch_size", "buffer_size", "learning_starts")
LSTM = {"policy": "MlpLstmPolicy", "policy_kwargs": {"lstm_hidden_size": 64, "net_arch": [64]}}
# Our shipped entry for the environment, and each stock class with the settings that it copies and those of its own.
CASES = {
    "gail": ("Pendulum-v1", [(PPO, PPO_SETTINGS, {})]),
    "option_critic": ("CartPole-v1", [(DQN, DQN_SETTINGS, {})]),
    "option_ppo": ("CartPole-v1", [(PPO, PPO_SETTINGS, {})]),
    "feudal": ("CartPole-v1", [(RecurrentPPO, PPO_SETTINGS, LSTM), (PPO, PPO_SETTINGS, {})]),
    "metricrl": ("Pendulum-v1", [(PPO, PPO_SETTINGS, {})]),
}


def steps_per_second(model, n_steps):
    before, start = model.num_timesteps, time.process_time()
    model.learn(n_steps, log_interval=None, reset_num_timesteps=False)
    return (model.num_timesteps - before) / (time.process_time() - start)


def compare(algo, n_steps, n_rounds):
    env_id, rivals = CASES[algo]
    settings = read_mapping(ALGORITHMS[algo].hyperparams)[env_id]
    n_envs = settings.pop("n_envs")
    settings = {name: value for name, value in settings.items() if name not in ("n_timesteps", "normalize", "learning_rate")}
    models = [ALGORITHMS[algo].cls(env=make_vec_env(env_id, n_envs), seed=0, **settings)]
    for cls, copied, own in rivals:
        arguments = {"policy": "MlpPolicy"} | {name: getattr(models[0], name) for name in copied} | own
        if "train_freq" in arguments:
            arguments["train_freq"] = arguments["train_freq"].frequency
        models.append(cls(env=make_vec_env(env_id, n_envs), seed=0, **arguments))
    # The first round holds what happens once: imports, warm-up and pretraining.
    rounds = [[steps_per_second(model, n_steps) for model in models] for _ in range(1 + n_rounds)][1:]
    ours, *theirs = map(statistics.median, zip(*rounds, strict=True))
    for (cls, _, _), speed in zip(rivals, theirs, strict=True):
        print(
            f"| {ALGORITHMS[algo].class_name} | {env_id} | {ours:,.0f} | {cls.__name__} | {speed:,.0f} | {ours / speed:.2f} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("algos", nargs="*", default=list(CASES), help=f"default: {' '.join(CASES)}")
    parser.add_argument("--steps", type=int, default=6000, help="per round")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    th.set_num_threads(1)
    print("| Ours | Environment | Steps/s | Stock | Steps/s | Ratio |\n|---|---|---|---|---|---|")
    for algo in args.algos:
        compare(algo, args.steps, args.rounds)
