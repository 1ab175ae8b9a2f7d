import pytest
import torch
import torch.nn.functional as F
from diffusers import DDIMScheduler, DDPMScheduler
from torch.testing import assert_close

from experiments.diffusers_unet import build_diffusers_unet
from udasd import (
    Convolution,
    Diffusion,
    NoiseConfig,
    NoiseSchedule,
    SamplerConfig,
    UNet,
    UNetConfig,
)

SMALL_UNET = UNetConfig(widths=(16, 32), attention_from=1, heads=2, groups=4)
MACHINES = torch.tensor([0, 1])


def randomise_weights(module):
    """A new network's last layers are zero, and would hide everything before them."""
    torch.manual_seed(0)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    return module.requires_grad_(False)


def build_model(noise=None):
    return randomise_weights(Diffusion(2, 8, SMALL_UNET, noise or NoiseConfig()))


def test_unet_has_the_papers_parameter_count():
    model = Diffusion(21, 256, UNetConfig(), NoiseConfig())
    assert sum(p.numel() for p in model.unet.parameters()) == 24_404_865
    assert sum(p.numel() for p in model.parameters()) == pytest.approx(24.4e6, rel=0.01)


def test_unet_matches_diffusers():
    unet = randomise_weights(UNet(SMALL_UNET))
    x_t = torch.randn(2, 8, 12)
    band_values = torch.randn(2, 8)
    x = torch.stack([x_t, band_values[:, :, None].expand_as(x_t)], dim=1)
    t = torch.tensor([3, 700])
    expected = build_diffusers_unet(unet)(x, t).sample[:, 0]
    assert_close(unet(x_t, t, torch.zeros(2, 64), band_values), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kernel", [(3, 3), (5, 1)])
def test_convolution_of_one_column_matches_conv2d(kernel):
    layer = Convolution(3, 4, kernel)
    x = torch.randn(2, 3, 8, 1)
    assert_close(layer(x), torch.nn.functional.conv2d(x, layer.weight, layer.bias, padding="same"))


def test_diffuse_matches_diffusers():
    x_0 = torch.randn(3, 4, 5)
    noise = torch.randn(3, 4, 5)
    t = torch.tensor([1, 200, 1000])
    expected = DDPMScheduler().add_noise(x_0, noise, t - 1)  # diffusers counts from 0
    assert_close(NoiseSchedule().diffuse(x_0, noise, t), expected, atol=1e-4, rtol=0)


def test_predict_x0_inverts_the_forward_process():
    x_0 = torch.randn(2, 4, 5)
    noise = torch.randn(2, 4, 5)
    t = torch.tensor([1, 400])
    x_t = DDPMScheduler().add_noise(x_0, noise, t - 1)
    assert_close(NoiseSchedule().predict_x0(x_t, noise, t), x_0, atol=1e-4, rtol=0)


@pytest.mark.parametrize("steady", [0.0, 0.5])
def test_forward_is_the_ddpm_loss(steady):
    model = build_model(NoiseConfig(steady=steady))
    x_0 = torch.randn(200, 8, 64)
    calls = []

    def predict_noise(x_t, t, machine):
        calls.append((x_t, t))
        return 0.5 * x_t + t[:, None, None] / 1000

    model.predict_noise = predict_noise
    loss = model(x_0, torch.zeros(200).long())
    ((x_t, t),) = calls
    alpha_bar = DDPMScheduler().alphas_cumprod[t - 1, None, None]
    noise = (x_t - alpha_bar.sqrt() * x_0) / (1 - alpha_bar).sqrt()
    expected = (0.5 * x_t + t[:, None, None] / 1000 - noise).square().mean()
    assert float(loss) == pytest.approx(float(expected), rel=1e-3)
    assert float(noise.var()) == pytest.approx(1 + steady**2, rel=0.03)
    assert float(noise.mean(2).var()) == pytest.approx(1 / 64 + steady**2, rel=0.15)


@pytest.mark.parametrize(
    ("patch", "kernel"), [((1, 1), (3, 3)), ((2, 3), (3, 3)), ((1, 12), (5, 1))]
)
def test_predict_noise_concatenates_the_condition_channel(patch, kernel):
    config = UNetConfig(widths=(16,), heads=2, groups=4, patch=patch, kernel=kernel)
    model = randomise_weights(Diffusion(2, 8, config, NoiseConfig()))
    first = model.unet.first
    inputs = []
    outputs = []
    model.unet.register_forward_pre_hook(lambda _module, arguments: inputs.append(arguments))
    first.register_forward_hook(lambda _module, _inputs, output: outputs.append(output))
    x_t = torch.randn(2, 8, 12)
    model.predict_noise(x_t, MACHINES + 1, MACHINES)

    ((_, _, condition, _),) = inputs
    embeddings = model.projector.table.weight
    assert_close(condition, embeddings)
    band_values = embeddings @ model.projector.to_bands.weight.T + model.projector.to_bands.bias
    x = torch.stack([x_t, band_values[:, :, None].expand_as(x_t)], dim=1)
    patches = F.unfold(x, patch, stride=patch).unflatten(2, (8 // patch[0], -1))
    assert_close(outputs[0], F.conv2d(patches, first.weight, first.bias, padding="same"))


@pytest.mark.parametrize("ancestral", [False, True])
def test_reconstruct_matches_diffusers(ancestral):
    model = build_model()
    x_0 = torch.randn(1, 8, 12)
    if ancestral:
        oracle = DDPMScheduler(clip_sample=False, variance_type="fixed_large")
    else:
        oracle = DDIMScheduler(clip_sample=False)
        oracle.set_timesteps(100)
    generator = torch.Generator().manual_seed(5)
    x = oracle.add_noise(x_0, torch.randn(1, 8, 12, generator=generator), torch.tensor([39]))
    for t in range(39, -1, -1 if ancestral else -10):
        noise = model.predict_noise(x, torch.tensor([t + 1]), MACHINES[:1])
        x = oracle.step(noise, t, x, generator=generator).prev_sample
    actual = model.reconstruct(x_0, MACHINES[:1], SamplerConfig(40, 4, ancestral), seed=5)
    assert_close(actual, x, atol=5e-4, rtol=0)


def test_reconstruct_depends_on_the_machine_and_not_the_batch_index():
    x_0 = torch.randn(1, 8, 12).expand(3, -1, -1)
    machines = torch.tensor([0, 1, 0])
    first, other, again = build_model().reconstruct(x_0, machines, SamplerConfig(200, 2), 0)
    assert_close(first, again)
    assert (first - other).abs().max() > 1e-3


@pytest.mark.parametrize("kernel", [(3, 3), (5, 1)])
@pytest.mark.parametrize("frame_count", [1, 3, 31, 64])
def test_predict_noise_keeps_any_frame_count(frame_count, kernel):
    model = Diffusion(2, 16, UNetConfig((16, 16), 0, 2, 2, 1, (2, 8), kernel), NoiseConfig())
    x_t = torch.randn(2, 16, frame_count)
    assert model.predict_noise(x_t, MACHINES + 1, MACHINES).shape == x_t.shape
