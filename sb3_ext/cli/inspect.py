"""Show what a trained agent has learned, as figures."""

import argparse
import pkgutil
from pathlib import Path
from typing import Any


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a Zoo run's folder, or a model saved by one of this package's algorithms")
    parser.add_argument("--env", help="environment ID (default: the run's); a Zoo run's wrappers and statistics are applied")
    parser.add_argument("--out", type=Path, required=True, help="folder for the figures")
    parser.add_argument("--episodes", type=int, default=5, help="fresh episodes to judge by (default: 5)")
    parser.add_argument("--feature-names", nargs="+", metavar="NAME", help="one for each number in an observation")
    parser.add_argument(
        "--demonstrations",
        nargs="+",
        help="for an imitator, the expert's episodes (default: its own); for a world model, held-out logs",
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gym-packages", nargs="+", default=[], help="modules that register the environment")


def run(args: argparse.Namespace) -> None:
    from sb3_ext._registry import ALGORITHMS
    from sb3_ext.common.saved_models import read_saved_attributes
    from sb3_ext.viewing import ViewOptions
    from sb3_ext.zoo.saved_runs import belongs_to_run, find_model

    if args.episodes < 1:
        raise ValueError(f"--episodes must be at least 1, got {args.episodes}")
    for module in args.gym_packages:
        pkgutil.resolve_name(module)
    if belongs_to_run(args.model):
        args.model, flags = find_model(args.model)
        args.env = args.env or flags["env"]
    saved_by = read_saved_attributes(args.model).get("_sb3_ext_class")
    row = next((row for row in ALGORITHMS.values() if row.class_name == saved_by), None)
    if row is None:
        raise ValueError(f"{args.model} was not saved by one of {', '.join(ALGORITHMS)}.")
    has_model = row.family in ("hmbsac", "mpc")
    if args.env is None and not has_model:
        raise ValueError(f"{row.class_name} needs an environment to play in: give --env.")
    overrides = {"demonstrations": args.demonstrations} if args.demonstrations and not has_model else {}
    model = row.cls.load(args.model, args.env and _environment(args), seed=args.seed, **overrides)
    options = ViewOptions(args.out, args.episodes, args.feature_names, args.demonstrations)
    figures = pkgutil.resolve_name(f"sb3_ext.{row.family}.views:figures")(model, options)
    args.out.mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        figure.savefig(args.out / f"{name}.png", dpi=100)
        print(args.out / f"{name}.png")


def _environment(args: argparse.Namespace) -> Any:
    import gymnasium

    from sb3_ext.zoo.saved_runs import playback_env

    try:
        task = gymnasium.spec(args.env).entry_point
        creator = gymnasium.envs.registration.load_env_creator(task) if isinstance(task, str) else task
        modes = getattr(creator, "metadata", {}).get("render_modes", ())
        return playback_env(args.model, args.env, args.seed, **{"render_mode": "rgb_array"} if "rgb_array" in modes else {})
    except gymnasium.error.Error as error:
        raise ValueError(f"--env {args.env}: {error}") from error
