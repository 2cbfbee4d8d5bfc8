"""The loop of gradient steps that the model-free algorithms share."""

from collections.abc import Callable, Iterable
from typing import Any

import torch as th
from stable_baselines3.common.utils import update_learning_rate

# Of one minibatch: the "loss" to descend, and any other figure to log.
Figures = dict[str, th.Tensor]


def descend(
    model: Any, updates: Iterable[Iterable[Figures]], stops: Callable[[Figures], bool] | None = None, scale: float = 1.0
) -> None:
    """Take a step on each minibatch of each update, which are worked out as they are asked for, and log the figures' means.

    :param stops: Whether to end before this minibatch's step.
    :param scale: A factor on the learning rate.
    """
    optimizer, history, has_stopped = model.policy.optimizer, dict[str, list[th.Tensor]](), False
    model.policy.set_training_mode(True)
    model._update_learning_rate(optimizer)
    update_learning_rate(optimizer, scale * model.lr_schedule(model._current_progress_remaining))
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for minibatches in updates:
        for figures in minibatches:
            for name, value in figures.items():
                history.setdefault(name, []).append(value.detach())
            if has_stopped := stops is not None and stops(figures):
                break
            optimizer.zero_grad()
            figures["loss"].backward()
            th.nn.utils.clip_grad_norm_(weights, model.max_grad_norm)
            optimizer.step()
        model._n_updates += 1
        if has_stopped:
            break
    for name, values in history.items():
        model.logger.record(f"train/{name}", th.stack(values).mean().item())
    model.logger.record("train/n_updates", model._n_updates, exclude="tensorboard")
