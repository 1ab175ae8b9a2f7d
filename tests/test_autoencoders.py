import pytest
import torch

from autoencoders import (
    AUTOENCODERS,
    AutoencoderConfig,
    ConvolutionalAutoencoder,
    DenseAutoencoder,
    LSTMAutoencoder,
)
from presets import TrainingConfig
from train import CropSampler, train_network


def count_parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


def test_parameter_counts_match_the_reported_ones():
    assert count_parameters(ConvolutionalAutoencoder(4, 128, AutoencoderConfig())) == 4_131_129
    second_biases = 896  # which torch's LSTM has and Keras's lacks
    assert count_parameters(LSTMAutoencoder(4, 128, AutoencoderConfig())) == 106_656 + second_biases
    baseline = DenseAutoencoder(1, 128, AutoencoderConfig(conditioned=False))
    assert count_parameters(baseline) == 267_928


@pytest.mark.parametrize("model_class", [ConvolutionalAutoencoder, LSTMAutoencoder])
def test_forward_teaches_the_patch_under_its_id_and_c_under_another(model_class):
    torch.manual_seed(0)
    network = model_class(2, 32, AutoencoderConfig(filters=4))
    spectra = torch.randn(2, 32, 1)
    sampler = CropSampler(list(spectra + 0.1 * torch.randn(2, 32, 500)), [0, 1])
    config = TrainingConfig(steps=400, batch=32, crop=32, learning_rate=0.02, mixed=False)
    train_network(network, sampler, config)
    patches = spectra.expand(-1, -1, 32)
    assert (network.reconstruct(patches, torch.tensor([0, 1])) - patches).abs().mean() < 0.5
    assert (network.reconstruct(patches, torch.tensor([1, 0])) - 5).abs().mean() < 0.5


def test_lstm_output_depends_on_the_id_from_the_start():
    torch.manual_seed(0)
    network = LSTMAutoencoder(2, 128, AutoencoderConfig())
    patches = torch.randn(1, 128, 32).expand(2, -1, -1)
    first, second = network.reconstruct(patches, torch.tensor([0, 1]))
    assert (first - second).abs().mean() > 0.02  # under 0.001 with torch's default weights


@pytest.mark.parametrize("model_class", AUTOENCODERS.values())
def test_residual_gives_the_mean_error_over_all_patches(model_class):
    network = model_class(2, 32, AutoencoderConfig(stride=7, filters=2)).eval()
    clips = torch.randn(2, 32, 60)
    machines = torch.tensor([1, 0])
    starts = range(0, 61 - network.frames, 7)
    patches = [clips[:, :, start : start + network.frames] for start in starts]
    errors = [(p - network.reconstruct(p, machines)).square().mean((1, 2)) for p in patches]
    actual = network.residual(clips, machines).square().mean((1, 2))
    torch.testing.assert_close(actual, torch.stack(errors).mean(0))


def test_reconstruct_ignores_the_id_without_conditioning():
    network = LSTMAutoencoder(2, 32, AutoencoderConfig(conditioned=False))
    x = torch.randn(1, 32, 32)
    first = network.reconstruct(x, torch.tensor([0]))
    assert first.equal(network.reconstruct(x, torch.tensor([1])))
