"""An encoder and an LSTM, shared by the actor, the critic and the auxiliary heads."""

from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor, nn
from torch.nn import functional as F

from sb3_ext.common.arguments import require_integers
from sb3_ext.common.losses import dueling
from sb3_ext.common.spaces import map_parts, parts
from sb3_ext.onpolicy.recurrence import advance, unroll
from sb3_ext.onpolicy.stateful_policy import State, StatefulPolicy, Step
from sb3_ext.unreal.losses import N_FRAMES
from sb3_ext.unreal.replay import Steps

PIXEL_CHANNELS = 32


class PixelHead(nn.Module):
    """(batch, actions, rows, columns) Q-values, by a dueling deconvolution."""

    def __init__(self, n_inputs: int, n_actions: int, rows: int, columns: int) -> None:
        super().__init__()
        self.rows, self.columns = rows, columns
        coarse = (PIXEL_CHANNELS, (rows + 1) // 2, (columns + 1) // 2)
        self.layers = nn.Sequential(
            nn.Linear(n_inputs, coarse[0] * coarse[1] * coarse[2]),
            nn.ReLU(),
            nn.Unflatten(1, coarse),
            nn.ConvTranspose2d(PIXEL_CHANNELS, 1 + n_actions, kernel_size=4, stride=2, padding=1),
        )

    def forward(self, memory: Tensor) -> Tensor:
        return dueling(self.layers(memory)[..., : self.rows, : self.columns])


class UNREALPolicy(StatefulPolicy):
    """The state is the LSTM's two parts, the last action plus 1, and the steps since the episode began.

    :param cell_size: The side, in pixels, of a cell of pixel control. It uses the observation's first image, if it has one.
    :param lstm_hidden_size: The size of the memory.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        lr_schedule: Schedule,
        lstm_hidden_size: int = 64,
        cell_size: int = 4,
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault("net_arch", [64])
        super().__init__(observation_space, action_space, **kwargs)
        self.lstm_hidden_size, self.cell_size = lstm_hidden_size, cell_size
        require_integers(self, 1, "lstm_hidden_size", "cell_size")
        width, n_actions = lstm_hidden_size, self.n_action_parameters
        self.encoder = nn.Sequential(self._mlp(self.features_extractor.features_dim, width, 2**0.5, []), self.activation_fn())
        self.lstm = nn.LSTM(width + n_actions, width)
        # The critic starts at 0, or the policy would chase its noise until the first sparse reward.
        self.actor, self.critic = self._mlp(2 * width, n_actions, 0.01), self._mlp(2 * width, 1, 0)
        self.reward_head = self._mlp(N_FRAMES * width, 3, 0.01)
        images = {key: space.shape for key, space in parts(observation_space).items() if is_image_space(space)}
        self.image_key, self.pixel_head = next(iter(images), None), None
        if self.image_key is not None:
            rows, columns = (side // cell_size for side in images[self.image_key][1:])
            if min(rows, columns) == 0:
                raise ValueError(f"cell_size={cell_size} exceeds the image, of shape {images[self.image_key]}.")
            self.pixel_head = PixelHead(2 * width, n_actions, rows, columns)
        self._finish(lr_schedule, lstm_hidden_size=lstm_hidden_size, cell_size=cell_size)

    def initial_state(self, n_envs: int) -> State:
        memory = th.zeros(2, n_envs, self.lstm_hidden_size, device=self.device)
        return *memory, *th.zeros(2, n_envs, dtype=th.long, device=self.device)

    def _lstm_inputs(self, encoded: Tensor, last_action: Tensor) -> Tensor:
        return th.cat([encoded, F.one_hot(last_action, self.n_action_parameters + 1)[..., 1:]], -1)

    def step(self, obs: PyTorchObs, state: State, deterministic: bool = False) -> Step:
        hidden, cell, last_action, age = state
        encoded = self.encoder(self.features(obs))
        memory = advance(self.lstm, self._lstm_inputs(encoded, last_action), hidden, cell)
        # The heads also read the present directly, which the LSTM would otherwise have to learn to pass on.
        summary = th.cat([memory[0], encoded], 1)
        distribution = self.distribution(self.actor(summary), None)
        actions = distribution.get_actions(deterministic)
        record = {"log_prob": distribution.log_prob(actions), "value": self.critic(summary)[:, 0], "summary": summary}
        record |= {"hidden": hidden, "cell": cell, "last_action": last_action, "age": age}
        return Step(actions, (*memory, actions + 1, age + 1), record)

    def _encode_table(self, observations: PyTorchObs, shape: tuple[int, ...]) -> Tensor:
        return self.encoder(self.features(map_parts(lambda part: part.flatten(0, 1), observations))).unflatten(0, shape)

    def summaries(self, steps: Steps) -> Tensor:
        """(steps, envs, size): what the heads read along these sequences, from the state that each began with."""
        encoded = self._encode_table(steps.observations, steps.age.shape)
        memory = unroll(self.lstm, self._lstm_inputs(encoded, steps.last_action), steps.age, steps.hidden[:1], steps.cell[:1])
        return th.cat([memory, encoded], 2)

    def reward_logits(self, frames: PyTorchObs) -> Tensor:
        """(batch, 3), from (batch, frames, ...) observations."""
        return self.reward_head(self._encode_table(frames, (-1, N_FRAMES)).flatten(1))


class UNREALCnnPolicy(UNREALPolicy):
    """``UNREALPolicy`` for images."""

    default_extractor = NatureCNN
