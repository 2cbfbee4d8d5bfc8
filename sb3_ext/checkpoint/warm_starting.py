"""Takes a trained model, ours or stock, into a new run."""

import re
from pathlib import Path
from typing import Any, TypeVar

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.save_util import load_from_pkl
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_ext.common.base import ExtAlgorithm, check_overrides, read_saved_attributes
from sb3_ext.common.safeguards import safeguarded

Model = TypeVar("Model", bound=BaseAlgorithm)


def warm_start(
    algorithm: type[Model],
    path: str | Path,
    env: GymEnv | str,
    replay_buffer: str | Path | bool = True,
    vec_normalize: str | Path | bool = True,
    **overrides: Any,
) -> Model:
    """Load a model so that ``learn`` builds on it.

    It keeps its entropy coefficient, skips the random warm-up, waits for data before it trains, and holds epsilon at
    its final value.

    :param replay_buffer: Its file; True to take the one saved with the model, if there is one; False for none.
    :param vec_normalize: The same for the ``VecNormalize`` statistics. ``env`` is wrapped if it has to be.
    :param overrides: New values for the constructor's arguments, such as ``clip_range=0.1`` to keep PPO close to what
        it knows. Each takes effect or is refused by name.
    """
    saved, fixed = read_saved_attributes(path), fixed_at_load(algorithm)
    check_overrides(algorithm, overrides, saved, fixed)
    overrides = {name: value for name, value in overrides.items() if name not in fixed}
    if "exploration_final_eps" in saved:
        overrides.setdefault("exploration_initial_eps", overrides.get("exploration_final_eps", saved["exploration_final_eps"]))
    is_stock_sac = "target_entropy" in saved and not issubclass(algorithm, ExtAlgorithm)
    ent_coef = overrides.pop("ent_coef", None) if is_stock_sac else None

    env = maybe_make_env(env, 0)
    if statistics := _chosen(vec_normalize, path, "vecnormalize"):
        env = _with_statistics(algorithm._wrap_env(env), statistics, overrides.get("gamma"))
    model = safeguarded(algorithm).load(path, env, **overrides)
    if ent_coef is not None:
        _override_ent_coef(model, ent_coef)
    if isinstance(model, OffPolicyAlgorithm):
        if buffer := _chosen(replay_buffer, path, "replay_buffer"):
            _load_buffer(model, buffer)
        if "gamma" in model.replay_buffer_kwargs:
            # A buffer of n-step returns has a discount of its own.
            model.replay_buffer.gamma = model.replay_buffer_kwargs["gamma"] = model.gamma  # type: ignore[union-attr]
    return model


def fixed_at_load(algorithm: type[BaseAlgorithm]) -> tuple[str, ...]:
    """The arguments that a saved model cannot change."""
    if issubclass(algorithm, ExtAlgorithm):
        return algorithm._fixed_at_load
    return ("policy_kwargs", "use_sde", *(("n_steps",) if issubclass(algorithm, OffPolicyAlgorithm) else ()))


def saved_beside(model_path: str | Path, kind: str) -> Path | None:
    """The "replay_buffer" or "vecnormalize" file that the Zoo or ``CheckpointCallback`` saved with a model."""
    folder, name = Path(model_path).parent, Path(model_path).name.removesuffix(".zip")
    if early := re.fullmatch(r"(.+)_(\d+_steps)", name):
        # The run's final files belong to a later model than this one.
        candidates = [folder / f"{early[1]}_{kind}_{early[2]}.pkl"]
    else:
        zoo_configs = sorted(folder.glob("*/args.yml")) if name == "best_model" else [folder / name / "args.yml"]
        candidates = [folder / f"{kind}.pkl", *(config.with_name(f"{kind}.pkl") for config in zoo_configs)]
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def _chosen(choice: str | Path | bool, model_path: str | Path, kind: str) -> Path | None:
    if isinstance(choice, bool):
        return saved_beside(model_path, kind) if choice else None
    return Path(choice)


def _with_statistics(env: VecEnv, path: Path, gamma: float | None) -> VecEnv:
    normalizer = unwrap_vec_normalize(env)
    if normalizer is None:
        env = normalizer = VecNormalize.load(str(path), env)
    else:
        saved = load_from_pkl(path)
        if saved.norm_obs != normalizer.norm_obs:
            raise ValueError(f"norm_obs cannot change: the model was trained with norm_obs={saved.norm_obs}.")
        vars(normalizer).update({name: value for name, value in vars(saved).items() if name in ("obs_rms", "ret_rms")})
    if gamma is not None:
        normalizer.gamma = gamma
    return env


def _override_ent_coef(model: Any, ent_coef: str | float) -> None:
    if not str(ent_coef).startswith("auto"):
        model.ent_coef, model.log_ent_coef, model.ent_coef_optimizer = float(ent_coef), None, None
        model.ent_coef_tensor = th.tensor(model.ent_coef, device=model.device)
    elif model.ent_coef_optimizer is None:
        raise ValueError(f"ent_coef cannot become {ent_coef!r}: the model was trained with it fixed at {model.ent_coef}.")


def _load_buffer(model: OffPolicyAlgorithm, path: Path) -> None:
    wanted = model.replay_buffer
    model.load_replay_buffer(path)
    for name in ("n_envs", "buffer_size", "optimize_memory_usage"):
        if getattr(model.replay_buffer, name) != getattr(wanted, name):
            raise ValueError(
                f"{name} differs from that of the saved replay buffer, {path}. Keep {name} as it was, or go on without "
                "the buffer: pass replay_buffer=False, or move the file away."
            )
