"""The faster backward pass of a convolution, against torch's own."""

import pytest
import torch
from torch.testing import assert_close

from pipeline.convolutions import apply_convolution
from udasd import Convolution


@pytest.mark.parametrize("kernel", [(3, 3), (5, 3), (3, 7)])
@pytest.mark.parametrize("shape", [(2, 3, 6, 9), (1, 3, 2, 1)])
@pytest.mark.parametrize("is_trainable", [True, False])
def test_apply_convolution_matches_autograd(kernel, shape, is_trainable):
    torch.manual_seed(0)
    layer = Convolution(3, 4, kernel).double().requires_grad_(is_trainable)
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    inputs = (x, layer.weight, layer.bias) if is_trainable else (x,)
    expected = layer(x)
    actual = apply_convolution(layer, x)
    assert_close(actual, expected)
    output_gradient = torch.randn_like(expected)
    assert_close(
        torch.autograd.grad(actual, inputs, output_gradient),
        torch.autograd.grad(expected, inputs, output_gradient),
    )
