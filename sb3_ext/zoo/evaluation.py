"""What a run's evaluations need beyond the Zoo's: a rate that suits the run, one at its end, and the best one's statistics."""

import argparse
import pickle
import sys
import warnings
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, EvalCallback

from sb3_ext.checkpoint.callback_state import walk
from sb3_ext.common.files import atomic_write

ZOO_EVAL_FREQ = 25_000
N_EVALUATIONS, MIN_EVAL_FREQ = 10, 100
# BC's total is only a ceiling: it ends after a few thousand steps.
MAX_BC_EVAL_FREQ = 500
# On a task without a time limit, an evaluation's episode may last as long as the whole run, or this long.
MIN_EPISODE_LIMIT = 10_000


def is_zoos_default(eval_freq: int) -> bool:
    """The Zoo passes its default on as if it had been typed, so only the command line tells the two apart."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--eval-freq", nargs="?")
    return eval_freq == ZOO_EVAL_FREQ and parser.parse_known_args(sys.argv[1:])[0].eval_freq is None


def default_eval_freq(algo: str, n_timesteps: int) -> int:
    return min(max(n_timesteps // N_EVALUATIONS, MIN_EVAL_FREQ), MAX_BC_EVAL_FREQ if algo == "bc" else ZOO_EVAL_FREQ)


class SaveBestStatistics(BaseCallback):
    """Writes the ``VecNormalize`` that a new best model was judged with beside that model."""

    parent: EvalCallback

    def _on_step(self) -> bool:
        normalizer, folder = self.model.get_vec_normalize_env(), self.parent.best_model_save_path
        if normalizer is not None and folder is not None:
            with atomic_write(Path(folder, "best_model_vecnormalize.pkl")) as file:
                pickle.dump(normalizer, file)
        return True


class CompleteEvaluations(BaseCallback):
    """Has the Zoo's own callback, of a run or of a trial, keep its best model's statistics and evaluate the final model.

    :param replace_last: The model changes after its last step, so an evaluation at that step is done again.
    :param episode_limit: Where episodes are cut that the task itself would not have ended.
    :param has_lives: As in Atari games, a wrapper ends episodes that the task goes on with, and only the task's count.
    """

    def __init__(self, replace_last: bool = False, episode_limit: int | None = None, has_lives: bool = False) -> None:
        super().__init__()
        self.replace_last, self.episode_limit, self.has_lives = replace_last, episode_limit, has_lives

    def _on_training_start(self) -> None:
        # The Zoo's comes after any of the user's.
        *_, evaluation = (callback for callback in walk(self.locals["callback"]) if isinstance(callback, EvalCallback))
        self._evaluation = evaluation
        # The Zoo's would write over the statistics of the run's final model.
        evaluation.callback_on_new_best = saver = SaveBestStatistics()
        saver.parent = evaluation
        saver.init_callback(self.model)
        if not self.has_lives:
            vars(evaluation)["_log_success_callback"] = self._count_episode

    def _count_episode(self, step: dict[str, Any], globals_: dict[str, Any]) -> None:
        """The monitor lies beneath any ``env_wrapper``. If that ends the episodes, SB3 would wait for ever to hear of one."""
        if step["done"]:
            step["info"].setdefault(
                "episode", {"r": step["current_rewards"][step["i"]], "l": step["current_lengths"][step["i"]]}
            )
        EvalCallback._log_success_callback(self._evaluation, step, globals_)

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        evaluation, steps = self._evaluation, self.model.num_timesteps
        is_recorded = evaluation.evaluations_timesteps[-1:] == [steps]
        is_done = is_recorded or (evaluation.n_calls > 0 and evaluation.n_calls % evaluation.eval_freq == 0)
        if is_recorded and self.replace_last:
            for name in ("timesteps", "results", "length", "successes"):
                del getattr(evaluation, f"evaluations_{name}")[-1:]
        if (self.replace_last or not is_done) and not getattr(evaluation, "is_pruned", False):
            eval_freq, evaluation.eval_freq, evaluation.num_timesteps = evaluation.eval_freq, 1, steps
            try:
                # Not a trial's own method, which may prune a trial that is over.
                EvalCallback._on_step(evaluation)
            finally:
                evaluation.eval_freq = eval_freq
        if any(self.episode_limit in lengths for lengths in evaluation.evaluations_length):
            warnings.warn(
                f"The task has no time limit, and evaluations were cut after {self.episode_limit} steps. To choose that "
                "number, pass --env-kwargs max_episode_steps:N.",
                stacklevel=2,
            )

    def get_checkpoint_state(self) -> None:
        """It has none."""

    def set_checkpoint_state(self, state: None) -> None:
        pass
