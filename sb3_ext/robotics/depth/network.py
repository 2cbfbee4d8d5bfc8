"""A small monocular depth network, and its file."""

import zipfile
from pathlib import Path

import numpy as np
import torch as th
from torch import Tensor, nn
from torch.nn import functional as F

from sb3_ext.common.files import atomic_write

DEPTH_FORMAT = 1
SHIPPED = Path(__file__).with_name("underwater.npz")
WIDTHS = (16, 32)
# Many times the size of the weights.
MAX_FILE_BYTES = 10_000_000


class DepthNetwork(nn.Module):
    """A U-Net of two levels, from an RGB image to relative inverse depth. The image can have any size."""

    def __init__(self) -> None:
        super().__init__()
        fine, coarse = WIDTHS
        self.fine = nn.Sequential(nn.Conv2d(7, fine, 3, padding=1), nn.ReLU())
        self.coarse = nn.Sequential(
            *(nn.Conv2d(fine, coarse, 3, 2, 1), nn.ReLU()),
            *(nn.Conv2d(coarse, coarse, 3, 2, 1), nn.ReLU()),
            *(nn.Conv2d(coarse, coarse, 3, padding=1), nn.ReLU()),
        )
        self.context = nn.Linear(2 * coarse, coarse)
        self.up = nn.Conv2d(coarse, fine, 1)
        self.head = nn.Sequential(
            nn.ReLU(), nn.Conv2d(fine, fine, 1), nn.ReLU(), nn.Conv2d(fine, 1, 3, padding=1), nn.Sigmoid()
        )

    def forward(self, images: Tensor) -> Tensor:
        """From (batch, rows, columns, 3) in 0 to 255, to (batch, rows, columns) in [0, 1], where 1 is the nearest."""
        colours = images.permute(0, 3, 1, 2) / 127.5 - 1
        # Murk leaves little contrast, so the network also gets the image with its contrast restored.
        contrast = colours - colours.mean((2, 3), keepdim=True)
        contrast = contrast / (contrast.square().mean((1, 2, 3), keepdim=True).sqrt() + 0.02)
        height = th.linspace(1, -1, images.shape[1], device=images.device)[:, None].expand_as(colours[:, :1])
        fine = self.fine(th.cat([colours, contrast, height], 1))
        coarse = self.coarse(fine)
        # What is nearest in the whole frame sets the scale of every pixel.
        coarse = (coarse + self.context(th.cat([coarse.mean((2, 3)), coarse.amax((2, 3))], 1))[..., None, None]).relu()
        return self.head(fine + F.interpolate(self.up(coarse), fine.shape[2:], mode="bilinear"))[:, 0]

    @th.no_grad()
    def predict(self, image: np.ndarray) -> np.ndarray:
        """For one image. This is a ``depth_fn`` for ``PredictedDepth``."""
        return self(th.tensor(image, dtype=th.float32)[None])[0].numpy()

    def save(self, path: str | Path) -> None:
        """As an ``.npz`` of plain arrays."""
        with atomic_write(Path(path)) as file:
            np.savez(file, sb3_ext_format=DEPTH_FORMAT, **{name: value.numpy() for name, value in self.state_dict().items()})

    @classmethod
    def load(cls, path: str | Path = SHIPPED) -> "DepthNetwork":
        """By default, the network that comes with the package. Nothing is unpickled."""
        # Building the layers would otherwise draw from the generator of a seeded run.
        with th.random.fork_rng([]):
            network = cls()
        try:
            with zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > MAX_FILE_BYTES:
                    raise ValueError("it is far too large")
            with np.load(path) as arrays:
                if (version := int(arrays["sb3_ext_format"])) <= DEPTH_FORMAT:
                    network.load_state_dict({name: th.from_numpy(arrays[name]) for name in network.state_dict()})
        except (zipfile.BadZipFile, KeyError, ValueError, RuntimeError) as error:
            raise ValueError(f"{path} is not a network from sb3-ext train-depth: {error}") from error
        if version > DEPTH_FORMAT:
            raise ValueError(f"{path} has format {version}: upgrade sb3-ext to read it.")
        return network.eval()
