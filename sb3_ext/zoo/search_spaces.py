"""What the Zoo's ``-optimize`` searches for each of our algorithms. Network shapes stay as the YAML entry has them."""

from typing import Any

import optuna


def _mbsac(trial: optuna.Trial) -> None:
    trial.suggest_float("learning_rate", 1e-4, 3e-3, log=True)
    trial.suggest_categorical("gamma", [0.95, 0.98, 0.99, 0.995])
    # Categorical, because each value of tau compiles the update anew.
    trial.suggest_categorical("tau", [0.005, 0.01, 0.02])
    trial.suggest_float("real_ratio", 0.02, 0.5, log=True)
    trial.suggest_int("rollout_length", 1, 15, log=True)
    trial.suggest_float("model_learning_rate", 3e-4, 1e-2, log=True)
    trial.suggest_categorical("model_train_freq", [50, 100, 250, 500])


def _hmbsac(trial: optuna.Trial) -> None:
    _mbsac(trial)
    trial.suggest_float("beta", 0.03, 3, log=True)


_SPACES = {"hmbsac": _hmbsac, "mbsac": _mbsac}


def sample(algo: str, trial: optuna.Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    """A sampler with the Zoo's signature, once ``algo`` is bound."""
    _SPACES[algo](trial)
    return dict(trial.params)
