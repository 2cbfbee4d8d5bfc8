"""Columns of layers, each fed by the ones before it (Rusu et al. 2016)."""

import copy
from itertools import pairwise
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.dqn.policies import DQNPolicy
from torch import Tensor, nn

from sb3_ext.offpolicy.q_learning import policy_defaults


class Adapter(nn.Module):
    """U σ(V (α ⊙ h)), of one layer's outputs h in all earlier columns, with a learned scale α for each column."""

    def __init__(self, n_columns: int, n_inputs: int, n_outputs: int, activation_fn: type[nn.Module]) -> None:
        super().__init__()
        self.scales = nn.Parameter(th.ones(n_columns, 1))
        self.layers = nn.Sequential(
            nn.Linear(n_columns * n_inputs, n_inputs), activation_fn(), nn.Linear(n_inputs, n_outputs, bias=False)
        )

    def forward(self, earlier: list[Tensor]) -> Tensor:
        return self.layers((th.stack(earlier, 1) * self.scales).flatten(1))


class Column(nn.Module):
    """One task's network. Every layer but the first also reads the layer below it in each earlier column."""

    def __init__(self, extractor: nn.Module, widths: list[int], activation_fn: type[nn.Module], n_earlier: int) -> None:
        super().__init__()
        self.extractor, self.activation = extractor, activation_fn()
        self.layers = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise(widths))
        self.adapters = nn.ModuleList(Adapter(n_earlier, *sizes, activation_fn) for sizes in pairwise(widths[1:]) if n_earlier)

    def forward(self, inputs: Any, earlier: list[list[Tensor]]) -> list[Tensor]:
        """Each layer's outputs. The last are the Q-values, which have no activation."""
        outputs = [self.layers[0](self.extractor(inputs))]
        for depth, layer in enumerate(self.layers[1:]):
            outputs[depth] = self.activation(outputs[depth])
            output = layer(outputs[depth])
            outputs.append(output + self.adapters[depth]([column[depth] for column in earlier]) if earlier else output)
        return outputs


class ProgressiveNetwork(nn.Module):
    """Only its last column learns."""

    def __init__(self, observation_space: spaces.Space, normalize_images: bool) -> None:
        super().__init__()
        self.observation_space, self.normalize_images = observation_space, normalize_images
        self.columns = nn.ModuleList()

    def set_training_mode(self, mode: bool) -> None:
        # Batch normalisation would go on learning in a frozen column.
        self.eval().columns[-1].train(mode)

    def forward(self, obs: PyTorchObs, task: int = -1) -> Tensor:
        inputs = preprocess_obs(obs, self.observation_space, self.normalize_images)
        outputs: list[list[Tensor]] = []
        for column in list(self.columns)[: task % len(self.columns) + 1]:
            outputs.append(column(inputs, outputs))
        return outputs[-1][-1]


class ProgressivePolicy(DQNPolicy):
    """It takes ``DQNPolicy``'s arguments, with ``net_arch`` as the hidden layers of each column.

    :param n_columns: One for each task so far.
    """

    q_net: Any
    q_net_target: Any
    default_extractor: Any = None

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        lr_schedule: Schedule,
        n_columns: int = 1,
        **kwargs: Any,
    ) -> None:
        kwargs = {"net_arch": [64, 32]} | policy_defaults(kwargs, self.default_extractor)
        if not kwargs["net_arch"]:
            raise ValueError("net_arch needs a hidden layer, since that is what later columns read.")
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)
        for _ in range(n_columns - 1):
            self.add_column(lr_schedule)

    def _build(self, lr_schedule: Schedule) -> None:
        self.q_net = ProgressiveNetwork(self.observation_space, self.normalize_images)
        self.add_column(lr_schedule)

    def add_column(self, lr_schedule: Schedule) -> None:
        """Freeze what there is. The target network and the optimiser start afresh, for the new column."""
        columns, extractor = self.q_net.columns.requires_grad_(False), self.make_features_extractor()
        widths = [extractor.features_dim, *self.net_arch, int(self.action_space.n)]  # type: ignore[attr-defined]
        columns.append(Column(extractor, widths, self.activation_fn, len(columns)).to(self.device))
        self.q_net_target = copy.deepcopy(self.q_net).requires_grad_(False).eval()
        self.optimizer = self.optimizer_class(columns[-1].parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]

    def _predict(self, obs: PyTorchObs, deterministic: bool = True) -> Tensor:
        return self.q_net(obs).argmax(1)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"n_columns": len(self.q_net.columns)}


class ProgressiveCnnPolicy(ProgressivePolicy):
    """``ProgressivePolicy`` for images."""

    default_extractor = NatureCNN


class ProgressiveMultiInputPolicy(ProgressivePolicy):
    """``ProgressivePolicy`` for Dict observations."""

    default_extractor = CombinedExtractor
