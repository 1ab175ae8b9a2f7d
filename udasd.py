"""UD-ASD (Gao, Qiu and Song, 2026): one conditional diffusion model for all machines.

This file stands alone. Equation numbers are the paper's. Spectrograms are (batch, bands, frames).
A timestep t counts from 1 to 1000, and t = 0 is the clean spectrogram x_0.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

NUM_TIMESTEPS = 1000  # T


@dataclass(frozen=True)
class UNetConfig:
    """The UNet's size. The defaults are the paper's, with 24.4M parameters."""

    widths: tuple[int, ...] = (64, 64, 128, 128, 256, 256)  # channels at each resolution
    blocks: int = 1  # at each resolution of the down path; the up path has one more
    attention_from: int = 3  # the first resolution with attention; the middle always has it
    heads: int = 4
    groups: int = 32  # of channels, for group normalisation
    patch: tuple[int, int] = (1, 1)  # bands and frames folded into the channels of one pixel
    kernel: tuple[int, int] = (3, 3)  # rows (bands) and columns (time) of every convolution

    @property
    def resample_factor(self) -> tuple[int, int]:
        """The ratio between resolutions. An axis that is not convolved is not resampled."""
        return min(self.kernel[0], 2), min(self.kernel[1], 2)


@dataclass(frozen=True)
class NoiseConfig:
    """The noise that training adds. The defaults are the paper's."""

    top_level: int = NUM_TIMESTEPS  # the highest timestep that is drawn
    steady: float = 0.0  # the standard deviation of extra noise per band, constant in time


@dataclass(frozen=True)
class SamplerConfig:
    """The reverse process that reconstructs a spectrogram."""

    level: int = 200  # the timestep to start from; the paper does not give it
    ddim_steps: int = 100  # from there to t = 0; a single step is Eq. 8
    ancestral: bool = False  # take every step by Eq. 7 instead
    add_noise: bool = True  # if False, the input is only scaled as Eq. 4 scales it


class NoiseSchedule(nn.Module):
    """The linear noise schedule, and the steps along it. All take t as (batch,)."""

    beta: Tensor
    alpha_bar: Tensor

    def __init__(self) -> None:
        super().__init__()
        beta = torch.linspace(1e-4, 0.02, NUM_TIMESTEPS, dtype=torch.float64)
        beta = F.pad(beta, (1, 0))  # t = 0 adds no noise
        alpha = 1 - beta  # Eq. 2: one step scales x by sqrt(alpha), and adds variance beta
        alpha_bar = alpha.cumprod(0)  # Eq. 3: t steps at once
        self.register_buffer("beta", beta.float(), persistent=False)
        self.register_buffer("alpha_bar", alpha_bar.float(), persistent=False)

    def diffuse(self, x_0: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        """Run the forward process from x_0 to timestep t, and return x_t."""
        alpha_bar = self.alpha_bar[t, None, None]
        return alpha_bar.sqrt() * x_0 + (1 - alpha_bar).sqrt() * noise  # Eq. 4

    def predict_x0(self, x_t: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        """Estimate the clean spectrogram from x_t and its predicted noise."""
        alpha_bar = self.alpha_bar[t, None, None]
        return (x_t - (1 - alpha_bar).sqrt() * noise) / alpha_bar.sqrt()  # Eq. 8

    def take_ddim_step(self, x_t: Tensor, noise: Tensor, t: Tensor, t_prev: Tensor) -> Tensor:
        """Return x at any earlier timestep t_prev: Eq. 8, then Eq. 4 with the same noise."""
        return self.diffuse(self.predict_x0(x_t, noise, t), noise, t_prev)

    def take_ancestral_step(self, x_t: Tensor, noise: Tensor, t: Tensor, z: Tensor) -> Tensor:
        """Sample x at timestep t - 1 by the reverse process, given standard normal z."""
        beta = self.beta[t, None, None]
        alpha_bar = self.alpha_bar[t, None, None]
        mean = (x_t - beta / (1 - alpha_bar).sqrt() * noise) / (1 - beta).sqrt()  # Eq. 7
        std = beta.sqrt() * (t > 1)[:, None, None]  # Eq. 6; Eq. 7 prints beta without its root
        return mean + std * z


class ConditionProjector(nn.Module):
    """CP (Section 2.1): maps a machine's index to an embedding."""

    def __init__(self, machine_count: int, embedding_size: int, band_count: int) -> None:
        super().__init__()
        self.table = nn.Embedding(machine_count, embedding_size)
        self.to_bands = nn.Linear(embedding_size, band_count)

    def forward(self, machine: Tensor) -> tuple[Tensor, Tensor]:
        """Return the embedding, (batch, embedding_size), and its projection, (batch, bands)."""
        embedding = self.table(machine)
        return embedding, self.to_bands(embedding)


def embed_timesteps(t: Tensor, size: int) -> Tensor:
    """Return the sinusoidal embedding of t, (batch, size): cosines, then sines."""
    half_size = size // 2
    frequencies = 10_000 ** -(torch.arange(half_size, device=t.device) / half_size)
    angles = t[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def init_zeros(layer: nn.Module) -> nn.Module:
    """Zero a block's last layer, so that the block starts as the identity."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve (batch, channels, rows, columns), keeping the number of rows and columns."""
    if x.shape[3] == 1:  # the same result, but one row is twice as fast as one column
        return F.conv2d(x.mT, weight.mT, bias, padding="same").mT
    return F.conv2d(x, weight, bias, padding="same")


class Convolution(nn.Conv2d):
    """A layer that calls convolve."""

    def forward(self, x: Tensor) -> Tensor:
        return convolve(x, self.weight, self.bias)


class InputConvolution(nn.Conv2d):
    """The UNet's first layer. Its input is x_t, concatenated with the condition channel."""

    def __init__(self, config: UNetConfig) -> None:
        super().__init__(2 * math.prod(config.patch), config.widths[0], config.kernel)
        self.patch = config.patch

    def forward(self, patches: Tensor, band_values: Tensor) -> Tensor:  # type: ignore[override]
        """Convolve x_t's patches, (batch, rows, columns, patch size), and (batch, bands)."""
        batch_size, row_count, column_count, _ = patches.shape
        condition = band_values.view(batch_size, row_count, 1, -1).expand(-1, -1, column_count, -1)
        x = torch.cat([patches, condition], dim=3)  # Eq. 1
        x = x.permute(0, 3, 1, 2)  # channels stay last in memory, where convolution is fastest

        # The condition is the same in all frames of a patch, so their weights can be summed.
        patch_weight, condition_weight = self.weight.chunk(2, dim=1)
        condition_weight = torch.unflatten(condition_weight, 1, self.patch).sum(2)
        return convolve(x, torch.cat([patch_weight, condition_weight], dim=1), self.bias)


class SelfAttention(nn.Module):
    """Multi-head self-attention over the pixels of (batch, channels, rows, columns)."""

    def __init__(self, channels: int, config: UNetConfig) -> None:
        super().__init__()
        self.head_count = config.heads
        self.norm = nn.GroupNorm(config.groups, channels)
        self.qkv = nn.Linear(channels, 3 * channels)
        self.out = init_zeros(nn.Linear(channels, channels))

    def forward(self, x: Tensor) -> Tensor:
        pixels = self.norm(x).flatten(2).mT  # (batch, pixels, channels)
        qkv = self.qkv(pixels).unflatten(2, (3, self.head_count, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # each (batch, heads, pixels, channels / heads)
        attended = F.scaled_dot_product_attention(q, k, v)
        output: Tensor = self.out(attended.transpose(1, 2).flatten(2))
        return x + output.mT.reshape(x.shape)


class ResidualBlock(nn.Module):
    """Two convolutions, modulated by the embedding, with optional resampling and attention."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        config: UNetConfig,
        resample: Literal["down", "up"] | None = None,
        use_attention: bool = False,
    ) -> None:
        super().__init__()
        self.resample = resample
        self.resample_factor = config.resample_factor
        self.norm1 = nn.GroupNorm(config.groups, in_channels)
        self.conv1 = Convolution(in_channels, out_channels, config.kernel)
        self.modulation = nn.Linear(4 * config.widths[0], 2 * out_channels)
        self.norm2 = nn.GroupNorm(config.groups, out_channels)
        self.conv2 = init_zeros(Convolution(out_channels, out_channels, config.kernel))
        self.skip: nn.Module = nn.Identity()
        if in_channels != out_channels:
            self.skip = nn.Conv2d(in_channels, out_channels, 1)
        self.attention = SelfAttention(out_channels, config) if use_attention else nn.Identity()

    def resize(self, x: Tensor) -> Tensor:
        if self.resample == "down":
            return F.avg_pool2d(x, self.resample_factor)
        if self.resample == "up":
            return F.interpolate(x, scale_factor=self.resample_factor)
        return x

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        """Transform x, (batch, channels, rows, columns), given embedding, (batch, size)."""
        h = F.silu(self.norm1(x), inplace=True)
        h = self.conv1(self.resize(h))
        scale, shift = self.modulation(embedding)[:, :, None, None].chunk(2, dim=1)
        h = torch.addcmul(shift, self.norm2(h), 1 + scale)
        h = self.conv2(F.silu(h, inplace=True))
        h += self.skip(self.resize(x))
        output: Tensor = self.attention(h)
        return output


class UNet(nn.Module):
    """The noise predictor: the attention UNet of Dhariwal and Nichol (2021)."""

    def __init__(self, config: UNetConfig) -> None:
        super().__init__()
        self.config = config
        channels = config.widths[0]
        self.time = nn.Sequential(
            nn.Linear(channels, 4 * channels), nn.SiLU(), nn.Linear(4 * channels, 4 * channels)
        )
        self.first = InputConvolution(config)

        self.down = nn.ModuleList()
        skip_channels = [channels]  # of each feature map that the down path passes to the up path
        for depth, width in enumerate(config.widths):
            use_attention = depth >= config.attention_from
            if depth > 0:
                self.down.append(ResidualBlock(channels, channels, config, "down"))
                skip_channels.append(channels)
            for _ in range(config.blocks):
                self.down.append(ResidualBlock(channels, width, config, None, use_attention))
                channels = width
                skip_channels.append(channels)

        self.middle = nn.ModuleList()
        self.middle.append(ResidualBlock(channels, channels, config, use_attention=True))
        self.middle.append(ResidualBlock(channels, channels, config))

        self.up = nn.ModuleList()
        for depth, width in reversed(list(enumerate(config.widths))):
            use_attention = depth >= config.attention_from
            for _ in range(config.blocks + 1):
                in_channels = channels + skip_channels.pop()
                self.up.append(ResidualBlock(in_channels, width, config, None, use_attention))
                channels = width
            if depth > 0:
                self.up.append(ResidualBlock(channels, channels, config, "up"))

        self.last = nn.Sequential(
            nn.GroupNorm(config.groups, channels),
            nn.SiLU(inplace=True),
            init_zeros(Convolution(channels, math.prod(config.patch), config.kernel)),
        )

    def fold_patches(self, x: Tensor) -> Tensor:
        """Turn (batch, bands, frames) into (batch, rows, columns, patch size)."""
        patch_height, patch_width = self.config.patch
        column_multiple = self.config.resample_factor[1] ** (len(self.config.widths) - 1)
        pad_frames = -x.shape[2] % (patch_width * column_multiple)
        if pad_frames and self.config.kernel[1] == 1:
            # A long patch must not be filled with one frame, which would look like steady noise.
            repeat_count = math.ceil(pad_frames / x.shape[2])
            x = torch.cat([x, x[..., :pad_frames].tile(repeat_count)[..., :pad_frames]], dim=2)
        elif pad_frames:
            x = F.pad(x, (0, pad_frames), "replicate")
        x = x.unflatten(2, (-1, patch_width)).unflatten(1, (-1, patch_height))
        return x.transpose(2, 3).flatten(3)

    def unfold_patches(self, x: Tensor) -> Tensor:
        """Turn (batch, patch size, rows, columns) into (batch, bands, padded frames)."""
        x = torch.unflatten(x, 1, self.config.patch)
        return x.permute(0, 3, 1, 4, 2).flatten(3, 4).flatten(1, 2)

    def forward(self, x_t: Tensor, t: Tensor, condition: Tensor, band_values: Tensor) -> Tensor:
        """Return the noise in x_t, (batch, bands, frames), given the projector's two outputs."""
        time_embedding = self.time(embed_timesteps(t, self.config.widths[0]))
        embedding = F.silu(time_embedding + condition)

        h = self.first(self.fold_patches(x_t), band_values)
        skips = [h]
        for block in self.down:
            h = block(h, embedding)
            skips.append(h)
        for block in self.middle:
            h = block(h, embedding)
        for block in self.up:
            if block.resample is None:
                h = torch.cat([h, skips.pop()], dim=1)
            h = block(h, embedding)

        noise = self.unfold_patches(self.last(h))
        return noise[..., : x_t.shape[2]].float()


class Diffusion(nn.Module):
    """Learns each machine's normal spectrograms, and reconstructs any input as one of them.

    In every method, machine and t are (batch,) integers.
    """

    def __init__(
        self, machine_count: int, band_count: int, unet: UNetConfig, noise: NoiseConfig
    ) -> None:
        super().__init__()
        self.noise_config = noise
        self.schedule = NoiseSchedule()
        self.projector = ConditionProjector(machine_count, 4 * unet.widths[0], band_count)
        self.unet = UNet(unet)

    def predict_noise(self, x_t: Tensor, t: Tensor, machine: Tensor) -> Tensor:
        """Return the noise in x_t, conditioned on the machine, (batch, bands, frames)."""
        embedding, band_values = self.projector(machine)
        noise: Tensor = self.unet(x_t, t, embedding, band_values)
        return noise

    def forward(self, x_0: Tensor, machine: Tensor) -> Tensor:
        """Return the DDPM loss of a batch of normal spectrograms, a scalar."""
        t = torch.randint(1, self.noise_config.top_level + 1, machine.shape, device=x_0.device)
        # Under white noise alone, the network learns that anything stationary is signal, and so
        # copies a fault's tone. Steady noise makes it learn which spectra the machine has.
        steady_noise = self.noise_config.steady * torch.randn_like(x_0[:, :, :1])
        noise = torch.randn(x_0.shape, device=x_0.device) + steady_noise
        x_t = self.schedule.diffuse(x_0, noise, t)
        return F.mse_loss(self.predict_noise(x_t, t, machine), noise)  # Eq. 5, with its square

    def reconstruct(
        self, x_0: Tensor, machine: Tensor, sampler: SamplerConfig, seed: int
    ) -> Tensor:
        """Diffuse x_0 to sampler.level, denoise it as this machine, and return the result."""
        generator = torch.Generator().manual_seed(seed)

        def sample_noise() -> Tensor:  # shared by all clips, so no batch or device changes it
            return torch.randn(x_0.shape[1:], generator=generator).to(x_0.device)

        step_count = sampler.level if sampler.ancestral else min(sampler.ddim_steps, sampler.level)
        timesteps = [
            torch.full_like(machine, sampler.level * index // step_count)
            for index in range(step_count, 0, -1)
        ]
        noise = sample_noise() if sampler.add_noise else x_0.new_zeros(())
        x_t = self.schedule.diffuse(x_0, noise, timesteps[0])
        for t, t_prev in pairwise(timesteps):
            noise = self.predict_noise(x_t, t, machine)
            if sampler.ancestral:
                x_t = self.schedule.take_ancestral_step(x_t, noise, t, sample_noise())
            else:
                x_t = self.schedule.take_ddim_step(x_t, noise, t, t_prev)
        t = timesteps[-1]  # in either sampler, the step to t = 0 is Eq. 8
        return self.schedule.predict_x0(x_t, self.predict_noise(x_t, t, machine), t)


if __name__ == "__main__":
    parameter_count = sum(parameter.numel() for parameter in UNet(UNetConfig()).parameters())
    print(f"the paper's UNet has {parameter_count:,} parameters")
