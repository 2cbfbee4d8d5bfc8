"""Write a trained policy as an ONNX file."""

import argparse
from pathlib import Path
from typing import Any


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a Zoo run's folder, or a saved model")
    parser.add_argument("--out", type=Path, required=True, help="the .onnx file to write")
    parser.add_argument("--algo", help="for a stock model outside a Zoo run, such as ppo")
    seen = parser.add_mutually_exclusive_group()
    seen.add_argument("--vec-normalize", type=Path, metavar="FILE", help="its statistics (default: those beside it)")
    seen.add_argument("--raw-observations", action="store_true", help="a stock model's observations were not normalised")


def run(args: argparse.Namespace) -> None:
    from sb3_ext.checkpoint.warm_starting import saved_beside
    from sb3_ext.export import export_onnx
    from sb3_ext.zoo.saved_runs import belongs_to_run, find_model, load_alone, load_run

    if args.out.suffix != ".onnx":
        raise ValueError(f"--out must end in .onnx, got {args.out}")
    if belongs_to_run(args.model) and args.vec_normalize is None:
        model = load_run(args.model, seed=0, device="cpu", to_export=True)[0]
        # The run's settings tell whether it was normalised.
        export_onnx(model, args.out, None if model.get_vec_normalize_env() else False)
    else:
        path, flags = find_model(args.model) if belongs_to_run(args.model) else (args.model, {})
        statistics: Any = False if args.raw_observations else args.vec_normalize or saved_beside(path, "vecnormalize")
        export_onnx(load_alone(path, args.algo or flags.get("algo")), args.out, statistics)
    print(args.out)
