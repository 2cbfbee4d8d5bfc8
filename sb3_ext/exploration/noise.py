"""Exploration by noise on the actor's weights, on its actions, or on both."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise, VectorizedActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from sb3_ext.common.arguments import require_integers
from sb3_ext.common.patching import Patch
from sb3_ext.common.spaces import take
from sb3_ext.exploration import losses
from sb3_ext.exploration.noise_text import NORMAL, ORNSTEIN_UHLENBECK, PARAMETER, parse_noise

# The model's attribute that keeps the adapted deviation, so that it is saved with the model.
DEVIATION = "parameter_noise_std"
# Actions lie in [-1, 1]. With a target that no noise can reach, the deviation would grow until it overflowed.
MAX_DEVIATION = 100.0


def perturbable_weights(actor: nn.Module) -> dict[str, Tensor]:
    """Those of the linear layers between the features and the mean action."""
    extractors = [module for module in actor.modules() if isinstance(module, BaseFeaturesExtractor)]
    spared = {module for extractor in extractors for module in extractor.modules()}
    layers = {name: layer for name, layer in actor.named_modules() if isinstance(layer, nn.Linear) and name != "log_std"}
    return {
        f"{name}.{part}": weight
        for name, layer in layers.items()
        if layer not in spared
        for part, weight in layer.named_parameters()
    }


class NoiseCallback(BaseCallback):
    """Makes a DDPG, TD3 or SAC explore with the noise that a text names. ``predict`` and evaluations get none of it.

    :param noise: ``"none"``, or a list with commas. ``adaptive-param_0.2`` perturbs the actor's weights anew in each episode,
        by as much as moves its actions by 0.2. ``normal_0.1`` or ``ou_0.2`` becomes the model's ``action_noise``. Sizes are
        for actions that are scaled to [-1, 1].
    :param adapt_freq: Gradient steps between two adjustments of the weights' noise, each by 1%.
    """

    def __init__(self, noise: str, adapt_freq: int = 5) -> None:
        super().__init__()
        self.noise, self.adapt_freq = noise, adapt_freq
        self._sizes = parse_noise(noise)
        require_integers(self, 1, "adapt_freq")
        self._patch: Patch | None = None

    def _init_callback(self) -> None:
        model = self.model
        if not (isinstance(model, OffPolicyAlgorithm) and isinstance(model.action_space, spaces.Box)):
            raise ValueError(
                f"The noise {self.noise!r} needs an off-policy model with Box actions, not {type(model).__name__}."
            )
        zeros = np.zeros(model.action_space.shape)
        for kind, cls in ((NORMAL, NormalActionNoise), (ORNSTEIN_UHLENBECK, OrnsteinUhlenbeckActionNoise)):
            if kind in self._sizes:
                noise = cls(zeros, zeros + self._sizes[kind])
                model.action_noise = noise if model.n_envs == 1 else VectorizedActionNoise(noise, model.n_envs)
        if PARAMETER in self._sizes:
            self._start_perturbing(model)

    def _start_perturbing(self, model: OffPolicyAlgorithm) -> None:
        self._weights = perturbable_weights(getattr(model, "actor", nn.Module()))
        if not self._weights:
            raise ValueError(f"Parameter noise is for DDPG, TD3 and SAC, not {type(model).__name__}.")
        vars(model).setdefault(DEVIATION, self._sizes[PARAMETER])
        self._directions = [self._draw() for _ in range(model.n_envs)]
        self._adapted_at = model._n_updates
        self._on_training_end()
        run, sample_action = model.start_time, model._sample_action

        def sample_perturbed(*args: Any, **kwargs: Any) -> Any:
            # SB3 tells no callback when ``learn`` ends in an exception, so this can outlive its run.
            if model.start_time != run:
                return sample_action(*args, **kwargs)
            self._adapt(model)
            with model.actor.register_forward_hook(self._perturb):
                return sample_action(*args, **kwargs)

        self._patch, self._is_perturbing = Patch(model, _sample_action=sample_perturbed), False

    def _draw(self) -> list[Tensor]:
        return [th.randn_like(weight) for weight in self._weights.values()]

    def _act(self, direction: list[Tensor], *arguments: Any) -> Tensor:
        """The noise is added to the present weights, so an episode follows what is learned during it."""
        weights = th._foreach_add(list(self._weights.values()), direction, alpha=getattr(self.model, DEVIATION))
        return th.func.functional_call(self.model.actor, dict(zip(self._weights, weights, strict=True)), arguments)  # type: ignore[attr-defined]

    def _perturb(self, actor: nn.Module, arguments: tuple[Any, ...], actions: Tensor) -> Tensor:
        """Each environment has noise of its own."""
        if self._is_perturbing:
            return actions
        self._is_perturbing, (obs, *rest) = True, arguments
        try:
            return th.cat([self._act(noise, take(obs, slice(i, i + 1)), *rest) for i, noise in enumerate(self._directions)])
        finally:
            self._is_perturbing = False

    @th.no_grad()
    def _adapt(self, model: OffPolicyAlgorithm) -> None:
        assert model.replay_buffer is not None
        # SAC's own noise is no part of the distance.
        deterministic = [True] * hasattr(model.actor, "log_std")
        while model._n_updates - self._adapted_at >= self.adapt_freq:
            self._adapted_at += self.adapt_freq
            obs = model.replay_buffer.sample(model.batch_size, model.get_vec_normalize_env()).observations
            distance = losses.action_distance(model.actor(obs, *deterministic), self._act(self._draw(), obs, *deterministic))
            deviation = losses.adapted_deviation(getattr(model, DEVIATION), distance, self._sizes[PARAMETER])
            setattr(model, DEVIATION, min(deviation, MAX_DEVIATION))
            self.logger.record_mean("noise/action_distance", distance)
            self.logger.record("noise/parameter_std", getattr(model, DEVIATION))

    def _on_step(self) -> bool:
        if self._patch is not None:
            for index in np.flatnonzero(self.locals["dones"]):
                self._directions[index] = self._draw()
        return True

    def _on_training_end(self) -> None:
        if self._patch is not None:
            self._patch.release()

    def get_checkpoint_state(self) -> Any:
        if self._patch is None:
            return None
        return self._adapted_at, [[part.cpu() for part in direction] for direction in self._directions]

    def set_checkpoint_state(self, state: Any) -> None:
        if state is not None:
            self._adapted_at = state[0]
            self._directions = [[part.to(self.model.device) for part in direction] for direction in state[1]]
