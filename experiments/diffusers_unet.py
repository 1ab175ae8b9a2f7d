"""Our UNet's weights in diffusers' UNet2DModel: an oracle for tests and a peer for benchmarks."""

from typing import Any

from torch import nn

from udasd import ResidualBlock, SelfAttention, UNet

BLOCK_LAYER_NAMES = {
    "norm1": "norm1",
    "conv1": "conv1",
    "modulation": "time_emb_proj",
    "norm2": "norm2",
    "conv2": "conv2",
    "skip": "conv_shortcut",
}


def copy_block(source: ResidualBlock, target: Any) -> None:
    """Copy a residual block's weights into diffusers' ResnetBlock2D."""
    for source_name, target_name in BLOCK_LAYER_NAMES.items():
        layer = getattr(source, source_name)
        if not isinstance(layer, nn.Identity):
            getattr(target, target_name).load_state_dict(layer.state_dict())


def copy_attention(source: SelfAttention, target: Any) -> None:
    """Copy an attention layer's weights into diffusers' Attention."""
    target.group_norm.load_state_dict(source.norm.state_dict())
    target.to_out[0].load_state_dict(source.out.state_dict())
    layers = (target.to_q, target.to_k, target.to_v)
    weights = source.qkv.weight.chunk(3)
    biases = source.qkv.bias.chunk(3)
    for layer, weight, bias in zip(layers, weights, biases, strict=True):
        layer.load_state_dict({"weight": weight, "bias": bias})
    target.heads = source.head_count  # diffusers fixes a head's width, and the paper their number


def build_diffusers_unet(unet: UNet) -> Any:
    """Return the same function as unet, which has no patches, under a condition of zeros."""
    from diffusers import UNet2DModel

    config = unet.config
    uses_attention = [depth >= config.attention_from for depth in range(len(config.widths))]
    down_types = ["AttnDownBlock2D" if use else "ResnetDownsampleBlock2D" for use in uses_attention]
    up_types = ["AttnUpBlock2D" if use else "ResnetUpsampleBlock2D" for use in uses_attention]
    model = UNet2DModel(
        in_channels=2,
        out_channels=1,
        block_out_channels=config.widths,
        layers_per_block=config.blocks,
        down_block_types=down_types,
        up_block_types=up_types[::-1],
        downsample_type="resnet",
        upsample_type="resnet",
        resnet_time_scale_shift="scale_shift",
        norm_num_groups=config.groups,
        attn_norm_num_groups=config.groups,
    )
    layer_pairs = [
        (unet.time[0], model.time_embedding.linear_1),
        (unet.time[2], model.time_embedding.linear_2),
        (unet.first, model.conv_in),
        (unet.last[0], model.conv_norm_out),
        (unet.last[2], model.conv_out),
    ]
    for source, target in layer_pairs:
        target.load_state_dict(source.state_dict())

    target_blocks: list[Any] = []
    target_attentions: list[Any] = []
    for level in (*model.down_blocks, model.mid_block, *model.up_blocks):
        resamplers = getattr(level, "downsamplers", None) or getattr(level, "upsamplers", None)
        target_blocks += [*level.resnets, *(resamplers or ())]
        target_attentions += getattr(level, "attentions", ())
    blocks: list[Any] = [*unet.down, *unet.middle, *unet.up]
    for block, target in zip(blocks, target_blocks, strict=True):
        copy_block(block, target)
    attentions = [block.attention for block in blocks if isinstance(block.attention, SelfAttention)]
    for attention, target in zip(attentions, target_attentions, strict=True):
        copy_attention(attention, target)
    return model
