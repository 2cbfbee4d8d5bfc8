"""Write a trained policy as an ONNX file."""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a Zoo run's folder, or a saved model")
    parser.add_argument("--out", type=Path, required=True, help="the .onnx file to write")
    parser.add_argument("--algo", help="for a stock model outside a Zoo run, such as ppo")
    parser.add_argument("--vec-normalize", type=Path, metavar="FILE", help="its statistics (default: those beside it)")


def run(args: argparse.Namespace) -> None:
    from sb3_ext.checkpoint.warm_starting import saved_beside
    from sb3_ext.export import export_onnx
    from sb3_ext.zoo.saved_runs import belongs_to_run, load_alone, load_run

    if args.out.suffix != ".onnx":
        raise ValueError(f"--out must end in .onnx, got {args.out}")
    if belongs_to_run(args.model) and args.vec_normalize is None:
        export_onnx(load_run(args.model, seed=0)[0], args.out)
    else:
        export_onnx(
            load_alone(args.model, args.algo), args.out, args.vec_normalize or saved_beside(args.model, "vecnormalize")
        )
    print(args.out)
