"""The ID-conditioned autoencoders of Di Fiore and others, and the challenge's dense baseline.

Each reconstructs short patches of a spectrogram, (batch, bands, frames). In every method,
machine is (batch,) integer IDs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class AutoencoderConfig:
    """The conditioning, the loss and the patches. The defaults are the paper's."""

    conditioned: bool = True  # if False, the ID is ignored, as in the paper's comparison
    alpha: float = 0.75  # the fraction of training patches that get their matching ID
    constant: float = 5.0  # C, the target under a non-matching ID
    stride: int = 20  # frames from one scored patch to the next
    filters: int = 32  # in IDCCAE's first block; each later block has twice as many


class Autoencoder(nn.Module):
    """The base of the three models: conditioning of the latent code, loss and residual."""

    frames = 32  # per patch
    encoder: Callable[[Tensor], Tensor]  # (batch, bands, frames) to (batch, code_size)
    decoder: Callable[[Tensor], Tensor]  # and back

    def __init__(self, id_count: int, code_size: int, config: AutoencoderConfig) -> None:
        super().__init__()
        self.id_count = id_count
        self.config = config
        if config.conditioned:
            self.gate = nn.Linear(id_count, code_size)
            self.offset = nn.Linear(id_count, code_size)

    def reconstruct(self, patches: Tensor, machine: Tensor) -> Tensor:
        """Encode patches, condition the code on the ID, and decode it."""
        code = self.encoder(patches)
        if self.config.conditioned:
            one_hot = F.one_hot(machine, self.id_count).float()
            code = code * torch.sigmoid(self.gate(one_hot)) + self.offset(one_hot)
        return self.decoder(code).float()

    def forward(self, patches: Tensor, machine: Tensor) -> Tensor:
        """Return the loss. The target is the patch under its own ID, and C under any other."""
        target = patches
        if self.config.conditioned and self.id_count > 1:
            is_match = torch.rand(machine.shape, device=machine.device) < self.config.alpha
            other_id = (machine + torch.randint_like(machine, 1, self.id_count)) % self.id_count
            machine = torch.where(is_match, machine, other_id)
            target = torch.where(is_match[:, None, None], patches, self.config.constant)
        return F.mse_loss(self.reconstruct(patches, machine), target)

    def split_patches(self, clips: Tensor) -> Tensor:
        """Cut (clips, bands, frames) into overlapping (clips, patches, bands, self.frames)."""
        pad_frames = max(self.frames - clips.shape[2], 0)
        clips = F.pad(clips, (0, pad_frames), "replicate")
        return clips.unfold(2, self.frames, self.config.stride).transpose(1, 2)

    def residual(self, clips: Tensor, machine: Tensor) -> Tensor:
        """Return the errors of each clip's patches, concatenated along time."""
        patches = self.split_patches(clips)
        patch_ids = machine.repeat_interleave(patches.shape[1])
        reconstruction = self.reconstruct(patches.flatten(0, 1), patch_ids)
        return (patches - reconstruction.reshape(patches.shape)).transpose(1, 2).flatten(2)


class ConvolutionalAutoencoder(Autoencoder):
    """IDCCAE: five convolutional blocks down to a code of 40 values, and five back."""

    def __init__(self, id_count: int, band_count: int, config: AutoencoderConfig) -> None:
        code_size = 40
        super().__init__(id_count, code_size, config)
        widths = [1] + [config.filters * 2**depth for depth in range(5)]
        kernels = (5, 5, 5, 3, 3)
        strides = ((2, 1), (2, 1), (2, 2), (2, 2), (2, 2))
        down: list[nn.Module] = []
        up: list[nn.Module] = []
        for (outer, inner), kernel, stride in zip(pairwise(widths), kernels, strides, strict=True):
            padding = kernel // 2
            down.append(nn.Conv2d(outer, inner, kernel, stride, padding))
            down += [nn.BatchNorm2d(inner), nn.ReLU()]
            output_padding = (stride[0] - 1, stride[1] - 1)
            transposed = nn.ConvTranspose2d(inner, outer, kernel, stride, padding, output_padding)
            if up:
                up = [transposed, nn.BatchNorm2d(outer), nn.ReLU(), *up]
            else:  # the output block is linear, because a standardised spectrogram has both signs
                up = [transposed, nn.Flatten(1, 2)]

        inner_shape = torch.Size([widths[-1], band_count // 32, self.frames // 8])
        to_code = nn.Conv2d(widths[-1], code_size, (inner_shape[1], inner_shape[2]))
        from_code = nn.Linear(code_size, inner_shape.numel())
        self.encoder = nn.Sequential(nn.Unflatten(1, (1, band_count)), *down, to_code, nn.Flatten())
        self.decoder = nn.Sequential(from_code, nn.Unflatten(1, inner_shape), *up)


class LSTMStack(nn.ModuleList):
    """LSTM layers of the given sizes, in sequence, over (batch, frames, features)."""

    def __init__(self, *sizes: int) -> None:
        super().__init__(
            nn.LSTM(input_size, hidden_size, batch_first=True)
            for input_size, hidden_size in pairwise(sizes)
        )

    def forward(self, x: Tensor) -> Tensor:
        for lstm in self:
            x, _ = lstm(x)
        return x


def init_lstm(lstm: nn.Module) -> None:
    """Give a one-layer LSTM large input weights, orthogonal recurrent ones, and no bias."""
    input_weight, hidden_weight, input_bias, hidden_bias = lstm.parameters()
    nn.init.xavier_uniform_(input_weight, gain=4.0)
    nn.init.orthogonal_(hidden_weight)
    nn.init.zeros_(input_bias)
    nn.init.zeros_(hidden_bias)


class LSTMAutoencoder(Autoencoder):
    """IDC-LSTM-AE: the encoder's last output is the code, which is repeated and decoded."""

    def __init__(self, id_count: int, band_count: int, config: AutoencoderConfig) -> None:
        super().__init__(id_count, 16, config)
        self.encoder_lstm = LSTMStack(band_count, 64, 32, 16)
        self.decoder_lstm = LSTMStack(16, 16, 32, 64)
        self.to_bands = nn.Linear(64, band_count)
        # Whether an ID matches depends on the product of code and gate. With torch's small default
        # weights, six stacked LSTMs pass on almost none of either, and the loss stays on a plateau
        # at which the output ignores the ID. So both start large.
        for lstm in (*self.encoder_lstm, *self.decoder_lstm):
            init_lstm(lstm)
        if config.conditioned:
            nn.init.normal_(self.gate.weight, std=4.0)

    def encoder(self, patches: Tensor) -> Tensor:
        outputs: Tensor = self.encoder_lstm(patches.mT)
        return outputs[:, -1]

    def decoder(self, code: Tensor) -> Tensor:
        repeated_code = code[:, None].expand(-1, self.frames, -1)
        outputs: Tensor = self.to_bands(self.decoder_lstm(repeated_code))
        return outputs.mT


def build_dense_layers(*sizes: int) -> list[nn.Module]:
    """Return a linear layer, batch normalisation and a ReLU for each pair of adjacent sizes."""
    layers: list[nn.Module] = []
    for in_features, out_features in pairwise(sizes):
        layers += [nn.Linear(in_features, out_features), nn.BatchNorm1d(out_features), nn.ReLU()]
    return layers


class DenseAutoencoder(Autoencoder):
    """The challenge's baseline: five stacked frames through a code of 8 values."""

    frames = 5

    def __init__(self, id_count: int, band_count: int, config: AutoencoderConfig) -> None:
        super().__init__(id_count, 8, config)
        patch_size = band_count * self.frames
        self.encoder = nn.Sequential(
            nn.Flatten(), *build_dense_layers(patch_size, 128, 128, 128, 128, 8)
        )
        self.decoder = nn.Sequential(
            *build_dense_layers(8, 128, 128, 128, 128),
            nn.Linear(128, patch_size),
            nn.Unflatten(1, (band_count, self.frames)),
        )


AUTOENCODERS = {
    "idccae": ConvolutionalAutoencoder,
    "idclstm": LSTMAutoencoder,
    "ae": DenseAutoencoder,
}
