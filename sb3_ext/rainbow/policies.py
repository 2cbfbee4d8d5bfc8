"""DQN's policies, with a head that may be dueling, categorical and noisy."""

from itertools import pairwise
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from torch import Tensor, nn
from torch.nn import functional as F

from sb3_ext.common.losses import dueling
from sb3_ext.offpolicy.q_learning import policy_defaults
from sb3_ext.rainbow import losses

HEAD_ARGUMENTS = ("dueling", "n_atoms", "v_min", "v_max", "noisy", "noise_std")


class NoisyLinear(nn.Linear):
    """Weights with learned, factorised noise. Each row of a batch draws its own, so environments explore apart."""

    def __init__(self, n_inputs: int, n_outputs: int, noise_std: float) -> None:
        super().__init__(n_inputs, n_outputs)
        self.weight_std = nn.Parameter(th.full_like(self.weight, noise_std / n_inputs**0.5))
        self.bias_std = nn.Parameter(th.full_like(self.bias, noise_std / n_inputs**0.5))

    def with_noise(self, inputs: Tensor) -> Tensor:
        sizes = [self.in_features, self.out_features]
        on_inputs, on_outputs = losses.factorised_noise(th.randn(len(inputs), sum(sizes), device=inputs.device)).split(
            sizes, 1
        )
        return th.addcmul(self(inputs), F.linear(inputs * on_inputs, self.weight_std, self.bias_std), on_outputs)


class RainbowNetwork(QNetwork):
    """The last hidden layer and the output are the noisy ones. With ``dueling``, the output's first row is the value."""

    atoms: Tensor
    has_range: Tensor

    def __init__(
        self,
        *args: Any,
        dueling: bool,
        n_atoms: int,
        v_min: float | None,
        v_max: float | None,
        noisy: bool,
        noise_std: float,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.dueling, self.noisy, self.noise_std = dueling, noisy, noise_std
        self.n_atoms, self.v_min, self.v_max = n_atoms, v_min, v_max
        # Only atoms that follow the task are saved.
        follows = n_atoms > 1 and None in (v_min, v_max)
        self.register_buffer("atoms", self._atoms(-1, 1), persistent=follows)
        self.register_buffer("has_range", th.tensor(not follows), persistent=follows)
        widths, layers = [self.features_dim, *self.net_arch, (int(self.action_space.n) + dueling) * n_atoms], []
        for index, sizes in enumerate(pairwise(widths)):
            is_noisy = noisy and index >= len(widths) - 3
            layers += [NoisyLinear(*sizes, noise_std) if is_noisy else nn.Linear(*sizes), self.activation_fn()]
        self.q_net = nn.Sequential(*layers[:-1])

    def _atoms(self, low: float, high: float) -> Tensor:
        """An end that was given stays. If the other lies on its wrong side, it keeps the width instead."""
        width = high - low
        low, high = low if self.v_min is None else self.v_min, high if self.v_max is None else self.v_max
        if high <= low:
            low, high = (high - width, high) if self.v_min is None else (low, low + width)
        return th.linspace(low, high, self.n_atoms)

    @th.no_grad()
    def move_atoms(self, low: float, high: float, keep_predictions: bool) -> None:
        """:param keep_predictions: Change the last layer, so that its distributions stay about as they are."""
        atoms, head = self._atoms(low, high).to(self.atoms.device), self.q_net[-1]
        if keep_predictions and not th.equal(atoms, self.atoms):
            matrix, offset = losses.resampling(self.atoms, atoms)
            for parameter in head.parameters():
                rows = parameter.view(len(parameter) // self.n_atoms, self.n_atoms, -1)
                # Offsets that all actions share pass through the dueling sum once.
                rows.copy_(matrix @ rows + offset[:, None] * (parameter is head.bias))
        self.atoms.copy_(atoms)
        self.has_range.fill_(True)

    def outputs(self, obs: PyTorchObs, with_noise: bool) -> Tensor:
        """(batch, actions, atoms) logits or, with one atom, values."""
        hidden = self.extract_features(obs, self.features_extractor)
        for layer in self.q_net:
            hidden = layer.with_noise(hidden) if with_noise and isinstance(layer, NoisyLinear) else layer(hidden)
        rows = hidden.view(hidden.shape[0], -1, self.n_atoms)
        return dueling(rows) if self.dueling else rows

    def values(self, outputs: Tensor) -> Tensor:
        """(batch, actions)"""
        return outputs[..., 0] if self.n_atoms == 1 else outputs.softmax(2) @ self.atoms

    def forward(self, obs: PyTorchObs) -> Tensor:
        """Q-values, without noise."""
        return self.values(self.outputs(obs, with_noise=False))

    def _predict(self, observation: PyTorchObs, deterministic: bool = True) -> Tensor:
        return self.values(self.outputs(observation, with_noise=not deterministic)).argmax(1)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {name: getattr(self, name) for name in HEAD_ARGUMENTS}


class RainbowPolicy(DQNPolicy):
    """It takes ``DQNPolicy``'s arguments, and those of ``Rainbow`` that shape the head."""

    q_net: RainbowNetwork
    q_net_target: RainbowNetwork
    default_extractor: Any = None

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Discrete, lr_schedule: Schedule, **kwargs: Any
    ) -> None:
        self.head_arguments = {name: kwargs.pop(name) for name in HEAD_ARGUMENTS}
        super().__init__(observation_space, action_space, lr_schedule, **policy_defaults(kwargs, self.default_extractor))
        self.q_net_target.requires_grad_(False)

    def make_q_net(self) -> RainbowNetwork:
        return RainbowNetwork(**self._update_features_extractor(self.net_args), **self.head_arguments).to(self.device)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self.head_arguments


class RainbowCnnPolicy(RainbowPolicy):
    """``RainbowPolicy`` for images."""

    default_extractor = NatureCNN


class RainbowMultiInputPolicy(RainbowPolicy):
    """``RainbowPolicy`` for Dict observations."""

    default_extractor = CombinedExtractor
