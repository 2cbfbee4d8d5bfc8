"""Record demonstrations from a Zoo run of any algorithm."""

import argparse
from dataclasses import replace
from pathlib import Path

from sb3_ext.cli.convert import check_output


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, help="a run's folder, such as logs/sac/Pendulum-v1_1, or a model in it")
    parser.add_argument("--episodes", type=int, default=10, help="default: 10")
    where = parser.add_mutually_exclusive_group(required=True)
    where.add_argument("--out", type=Path, help="the .npz file to write")
    where.add_argument("--minari", metavar="ID", help="write a local Minari dataset instead, such as pendulum/expert-v0")
    parser.add_argument("--stochastic", action="store_true", help="sample the actions")
    parser.add_argument("--overwrite", action="store_true", help="replace the .npz file if it exists")
    parser.add_argument("--seed", type=int, default=0)


def run(args: argparse.Namespace) -> None:
    import numpy as np

    from sb3_ext.common.extras import import_extra
    from sb3_ext.common.pipeline import ObservationPipeline
    from sb3_ext.demonstrations import record_demonstrations
    from sb3_ext.demonstrations.loading import MINARI_ID, frame_skip_of, time_limit_of
    from sb3_ext.zoo.saved_runs import load_run

    if args.minari:
        if not MINARI_ID.fullmatch(args.minari):
            raise ValueError(f"--minari {args.minari}: an id looks like pendulum/expert-v0")
        if import_extra("minari", "minari").storage.get_dataset_path(args.minari).exists():
            raise FileExistsError(f"the Minari dataset {args.minari} exists. Choose another id, or delete it first.")
    else:
        check_output(args.out, args.overwrite)

    model, env = load_run(args.run, args.seed)
    episodes = record_demonstrations(model, env, args.episodes, deterministic=not args.stochastic)
    if args.minari:
        raw = ObservationPipeline(env).source
        task = raw.get_attr("unwrapped")[0]
        # Minari rebuilds the task without the run's wrappers, so it is named only if they leave its steps as they are.
        is_plain = (task.observation_space, task.action_space, 1) == (
            raw.observation_space,
            raw.action_space,
            frame_skip_of(raw),
        )
        spec = replace(task.spec, max_episode_steps=time_limit_of(raw)) if task.spec and is_plain else None
        episodes.save_minari(args.minari, raw.observation_space, raw.action_space, spec)
    else:
        episodes.save(args.out)
    assert episodes.rewards is not None
    returns = np.add.reduceat(episodes.rewards, np.flatnonzero(episodes.ages == 0))
    summary = f"{len(returns)} episodes, {len(episodes)} steps, return {returns.mean():.1f} ± {returns.std():.1f}"
    print(f"{args.minari or args.out}: {summary}")
