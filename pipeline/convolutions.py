"""Move a network to a device, in the form in which its convolutions are fastest there."""

from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.devices import has_bfloat16
from udasd import Convolution


def compute_weight_gradient(x: Tensor, output_gradient: Tensor, weight: Tensor) -> Tensor:
    """Return the gradient of a Convolution's weight, by one matrix product for each kernel tap.

    With padded pixels as the rows of a matrix, each tap reads the same matrix at another offset.
    """
    height, width = weight.shape[2:]
    padded_x = F.pad(x, (width // 2, width // 2, height // 2, height // 2))
    padded_gradient = F.pad(output_gradient, (0, width - 1, 0, height - 1))
    inputs = padded_x.movedim(1, 3).flatten(0, 2)  # (pixels, input channels)
    outputs = padded_gradient.movedim(1, 3).flatten(0, 2)  # (pixels, output channels)
    gradient = torch.empty_like(weight)
    for row, column in product(range(height), range(width)):
        shifted = inputs[row * padded_x.shape[3] + column :]
        gradient[:, :, row, column] = outputs[: len(shifted)].T @ shifted
    return gradient


class MatmulGradientConvolution(torch.autograd.Function):
    """A Convolution whose backward pass calls compute_weight_gradient."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        return F.conv2d(x, weight, bias, padding="same")

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = context.saved_tensors
        x_gradient = F.conv2d(output_gradient, weight.transpose(0, 1).flip(2, 3), padding="same")
        if not any(context.needs_input_grad[1:]):  # the layer is frozen
            return x_gradient, None, None
        weight_gradient = compute_weight_gradient(x, output_gradient, weight)
        return x_gradient, weight_gradient, output_gradient.sum((0, 2, 3))


def apply_convolution(layer: Convolution, x: Tensor) -> Any:
    """Return layer's output, through MatmulGradientConvolution."""
    return MatmulGradientConvolution.apply(x, layer.weight, layer.bias)


def move_network(network: nn.Module, device: torch.device) -> None:
    """Move network to device, with channels last in memory."""
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    # With AVX2, torch's own weight gradient in that layout is 2 to 4 times slower.
    uses_avx2 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX2"
    if uses_avx2 and not has_bfloat16(device):
        for layer in network.modules():
            if isinstance(layer, Convolution) and min(layer.kernel_size) > 1:
                layer.forward = partial(apply_convolution, layer)  # type: ignore[method-assign]
