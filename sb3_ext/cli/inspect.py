"""Show what a trained agent has learned, as figures."""

import argparse
import pkgutil
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a model saved by one of this package's algorithms")
    parser.add_argument("--env", required=True, help="environment ID; a Zoo run's wrappers and statistics are applied")
    parser.add_argument("--out", type=Path, required=True, help="folder for the figures")
    parser.add_argument("--episodes", type=int, default=5, help="fresh episodes to judge by (default: 5)")
    parser.add_argument("--feature-names", nargs="+", metavar="NAME", help="one for each number in an observation")
    parser.add_argument("--demonstrations", help="for GAIL: the expert's episodes (default: those that it learned from)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gym-packages", nargs="+", default=[], help="modules that register the environment")


def run(args: argparse.Namespace) -> None:
    import gymnasium

    from sb3_ext._registry import ALGORITHMS
    from sb3_ext.common.saved_models import read_saved_attributes
    from sb3_ext.viewing import ViewOptions
    from sb3_ext.zoo.saved_runs import playback_env

    if args.episodes < 1:
        raise ValueError(f"--episodes must be at least 1, got {args.episodes}")
    for module in args.gym_packages:
        pkgutil.resolve_name(module)
    saved_by = read_saved_attributes(args.model).get("_sb3_ext_class")
    row = next((row for row in ALGORITHMS.values() if row.class_name == saved_by), None)
    if row is None:
        raise ValueError(f"{args.model} was not saved by one of {', '.join(ALGORITHMS)}.")
    try:
        task = gymnasium.spec(args.env).entry_point
        metadata = getattr(
            gymnasium.envs.registration.load_env_creator(task) if isinstance(task, str) else task, "metadata", {}
        )
        rendering = {"render_mode": "rgb_array"} if "rgb_array" in metadata.get("render_modes", ()) else {}
        env = playback_env(args.model, args.env, args.seed, **rendering)
    except gymnasium.error.Error as error:
        raise ValueError(f"--env {args.env}: {error}") from error
    overrides = {"demonstrations": args.demonstrations} if args.demonstrations else {}
    model = row.cls.load(args.model, env, seed=args.seed, **overrides)
    options = ViewOptions(args.out, args.episodes, args.feature_names)
    figures = pkgutil.resolve_name(f"sb3_ext.{row.family}.views:figures")(model, options)
    args.out.mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        figure.savefig(args.out / f"{name}.png", dpi=100)
        print(args.out / f"{name}.png")
