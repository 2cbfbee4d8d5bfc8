"""What the Zoo's ``-optimize`` searches for each of our algorithms. Network shapes stay as the YAML entry has them.

Each space holds the constructor's default and the value of the ``default`` entry.
"""

from typing import Any

import optuna

# A logarithmic range could not hold 0.
_BONUSES = [0.0, 1e-4, 1e-3, 5e-3, 0.01, 0.03, 0.1]


def _mbsac(trial: optuna.Trial) -> None:
    trial.suggest_categorical("learning_rate", [None, 1e-4, 3e-4, 1e-3, 3e-3])
    trial.suggest_categorical("gamma", [0.95, 0.98, 0.99, 0.995])
    # Categorical, because each value of tau compiles the update anew.
    trial.suggest_categorical("tau", [0.005, 0.01, 0.02, 0.03])
    trial.suggest_categorical("gradient_horizon", [None, 3, 8])
    trial.suggest_int("rollout_length", 2, 40, log=True)
    trial.suggest_categorical("model_learning_rate", [None, 3e-4, 1e-3, 3e-3, 1e-2])
    trial.suggest_categorical("model_train_freq", [None, 50, 100, 250, 500])


def _hmbsac(trial: optuna.Trial) -> None:
    _mbsac(trial)
    trial.suggest_float("beta", 0.03, 3, log=True)


def _mpc(trial: optuna.Trial) -> None:
    trial.suggest_categorical("horizon", [None, 10, 20, 40, 80])
    trial.suggest_categorical("model_gradient_steps", [None, 100, 200, 400])
    trial.suggest_categorical("learning_rate", [None, 1e-3, 3e-3, 1e-2])


def _on_policy(trial: optuna.Trial) -> None:
    trial.suggest_float("learning_rate", 1e-4, 3e-3, log=True)
    trial.suggest_categorical("gamma", [0.9, 0.95, 0.97, 0.98, 0.985, 0.99, 0.995])
    trial.suggest_categorical("gae_lambda", [0.8, 0.9, 0.95, 0.98])
    trial.suggest_categorical("n_epochs", [4, 5, 10, 20])


def _gail(trial: optuna.Trial) -> None:
    _on_policy(trial)
    trial.suggest_float("discriminator_learning_rate", 1e-4, 1e-2, log=True)
    trial.suggest_int("discriminator_steps", 2, 50, log=True)
    trial.suggest_categorical("gradient_penalty", [0.0, 0.1, 1.0, 10.0])
    trial.suggest_categorical("reward_form", ["logit", "positive", "negative"])


def _dac(trial: optuna.Trial) -> None:
    trial.suggest_float("learning_rate", 1e-4, 3e-3, log=True)
    trial.suggest_categorical("gamma", [0.9, 0.95, 0.97, 0.99])
    trial.suggest_float("discriminator_learning_rate", 1e-4, 1e-2, log=True)
    trial.suggest_categorical("gradient_penalty", [0.1, 1.0, 10.0])
    trial.suggest_float("cloning_coef", 0.1, 100, log=True)


def _bc(trial: optuna.Trial) -> None:
    trial.suggest_float("learning_rate", 1e-4, 3e-3, log=True)
    trial.suggest_categorical("batch_size", [32, 64, 128, 256])


def _option_critic(trial: optuna.Trial) -> None:
    trial.suggest_float("learning_rate", 1e-4, 1e-2, log=True)
    trial.suggest_categorical("gamma", [0.95, 0.98, 0.99, 0.995])
    trial.suggest_float("termination_margin", 1e-3, 1, log=True)
    trial.suggest_float("ent_coef", 1e-4, 0.1, log=True)
    trial.suggest_int("target_update_interval", 30, 3000, log=True)
    trial.suggest_float("exploration_final_eps", 0.01, 0.3, log=True)


def _option_ppo(trial: optuna.Trial) -> None:
    _on_policy(trial)
    trial.suggest_float("deliberation_cost", 1e-3, 1, log=True)
    trial.suggest_categorical("option_ent_coef", _BONUSES)


def _feudal(trial: optuna.Trial) -> None:
    _on_policy(trial)
    trial.suggest_categorical("intrinsic_coef", ["auto", 0.01, 0.03, 0.1, 0.3, 1.0])
    trial.suggest_categorical("manager_gamma", [0.98, 0.99, 0.995, 0.999])
    trial.suggest_categorical("ent_coef", _BONUSES)


def _metricrl(trial: optuna.Trial) -> None:
    _on_policy(trial)
    trial.suggest_float("temperature", 0.1, 10, log=True)
    trial.suggest_float("max_kl", 0.005, 0.3, log=True)
    trial.suggest_categorical("entropy_decay", ["auto", 0.002, 0.0075, 0.03])


def _dqn(trial: optuna.Trial) -> None:
    trial.suggest_float("learning_rate", 1e-4, 5e-3, log=True)
    trial.suggest_categorical("gamma", [0.95, 0.98, 0.99, 0.995])
    trial.suggest_int("target_update_interval", 30, 10_000, log=True)
    trial.suggest_categorical("n_steps", [1, 3, 5, 10])


def _rainbow(trial: optuna.Trial) -> None:
    _dqn(trial)
    trial.suggest_float("priority_alpha", 0.2, 0.8)
    trial.suggest_float("noise_std", 0.1, 1, log=True)


def _unreal(trial: optuna.Trial) -> None:
    _on_policy(trial)
    trial.suggest_categorical("ent_coef", _BONUSES)
    for name in ("pixel_control_coef", "reward_prediction_coef", "value_replay_coef"):
        trial.suggest_float(name, 0.01, 3, log=True)


def _residual_sac(trial: optuna.Trial) -> None:
    trial.suggest_float("learning_rate", 1e-4, 3e-3, log=True)
    trial.suggest_categorical("gamma", [0.9, 0.95, 0.98, 0.99])
    trial.suggest_float("tau", 0.005, 0.05, log=True)
    trial.suggest_float("residual_scale", 0.1, 1, log=True)


_SPACES = {
    "hmbsac": _hmbsac,
    "mbsac": _mbsac,
    "mpc": _mpc,
    "gail": _gail,
    "dac": _dac,
    "bc": _bc,
    "option_critic": _option_critic,
    "option_ppo": _option_ppo,
    "feudal": _feudal,
    "metricrl": _metricrl,
    "rainbow": _rainbow,
    "pnn": _dqn,
    "unreal": _unreal,
    "residual_sac": _residual_sac,
}


def sample(algo: str, trial: optuna.Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    """A sampler with the Zoo's signature, once ``algo`` is bound."""
    _SPACES[algo](trial)
    return dict(trial.params)
