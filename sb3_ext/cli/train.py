"""Train any algorithm, ours or stock, with the Zoo's flags and folders, so that the run can be resumed."""

import argparse
import importlib
import sys
import traceback

from sb3_ext._registry import ALGORITHMS

# Written out, because asking the Zoo for its own help imports torch.
COMMON_FLAGS = f"""common flags (python -m rl_zoo3.train --help lists them all):
  --algo NAME           a stock algorithm, such as ppo or sac, or one of:
                        {", ".join(ALGORITHMS)}
  --env ID              the environment
  -n STEPS              how long to train (default: the entry's n_timesteps)
  -conf FILE            a hyperparameter file, or shipped:NAME
  --hyperparams K:V ..  values in Python, such as gamma:0.9 "learning_rate:'lin_0.001'"
  --save-freq STEPS     steps between checkpoints (default: a tenth of the run, or 5 minutes; 0 for none)
  --n-workers N         train a2c, ddpg, dqn, ppo, sac or td3 in N processes; -n counts the steps of all
  -i MODEL.zip          warm-start from a saved model
  -f FOLDER, -tb FOLDER where runs and TensorBoard's files go"""


def configure(parser: argparse.ArgumentParser) -> None:
    """The Zoo parses every other flag itself."""
    parser.usage, parser.epilog = "sb3-ext train --algo NAME --env ID [the Zoo's flags]", COMMON_FLAGS
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    # Or the start of one of the Zoo's flags would be taken for this one.
    parser.allow_abbrev = False
    parser.add_argument("--n-workers", type=int, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> None:
    from sb3_ext.zoo.parallel import manager_class, team
    from sb3_ext.zoo.worker import follow

    with team(args.n_workers) as workers:
        if workers is None or workers.is_leader:
            _train(args.zoo_flags, manager_class(workers))
        else:
            follow(workers)


def _train(flags: list[str], manager: type) -> None:
    import gymnasium

    from sb3_ext.common.patching import shadowed
    from sb3_ext.zoo import register

    register()
    train = importlib.import_module("rl_zoo3.train")
    try:
        with shadowed(train, ExperimentManager=manager), shadowed(sys, argv=["sb3-ext train", *flags]):
            train.train()
    except (SyntaxError, NameError) as error:
        *_, last = traceback.extract_tb(error.__traceback__)
        if "<string>" not in (last.filename, getattr(error, "filename", None)):
            raise
        raise ValueError(f"{error}. Each KEY:VALUE is read as Python, so text needs quotes: \"key:'text'\".") from error
    except (gymnasium.error.Error, TypeError) as error:
        if isinstance(error, TypeError) and "environment creator" not in str(error):
            raise
        raise ValueError(str(error)) from error
