"""SwinUNETR's transformer with fused attention, and its convolutional blocks with fused norms."""

import math
from typing import Any

from monai.networks.blocks.dynunet_block import UnetResBlock
from monai.networks.blocks.unetr_block import UnetrUpBlock
from monai.networks.nets.swin_unetr import SwinTransformer, SwinTransformerBlock, get_window_size
from torch import Tensor, nn

from nnunet_ext.networks.fast.attention import attend_windows
from nnunet_ext.networks.fast.form import Draw, Form
from nnunet_ext.networks.fast.joining import can_join, joined
from nnunet_ext.networks.fast.layer_norm import layer_norm
from nnunet_ext.networks.fast.unet_blocks import can_fuse, fused
from nnunet_ext.networks.fast.windows import get_windows, reorder_rows
from nnunet_ext.networks.parts import call_with_checkpointing


class AttentionBlock(Form, SwinTransformerBlock):
    @staticmethod
    def suits(layer: Any) -> bool:
        has_dropout = any(isinstance(child, nn.Dropout) and child.p for child in layer.modules())
        return len(layer.window_size) == 3 and not has_dropout and type(layer.drop_path) is nn.Identity

    def probe_arguments(self, draw: Draw) -> list[Any]:
        return [draw(1, 2, 3, 4, self.dim), None]

    def forward(self: Any, x: Tensor, mask_matrix: Tensor | None) -> Tensor:
        for branch in (self._attend, self.forward_part2):
            x = x + call_with_checkpointing(branch, x, enabled=self.use_checkpoint)
        return x

    def _attend(self: Any, tokens: Tensor) -> Tensor:
        attention, grid = self.attn, tuple(tokens.shape[1:4])
        window, shift = get_window_size(grid, self.window_size, self.shift_size)
        windows = get_windows(len(tokens), grid, window, shift, tokens.device)
        size, heads = math.prod(window), attention.num_heads
        slots = reorder_rows(self.norm1(tokens).flatten(0, 3), windows.voxel_of_slot, windows.slot_of_voxel)
        projected = attention.qkv(slots).view(-1, size, 3, heads, self.dim // heads)
        distances = attention.relative_position_index[:size, :size].flatten()
        bias = attention.relative_position_bias_table.T.index_select(1, distances).view(heads, size, size)
        attended = attend_windows(projected, bias, windows, attention.scale).reshape(slots.shape)
        mixed: Tensor = attention.proj(reorder_rows(attended, windows.slot_of_voxel, windows.voxel_of_slot))
        return mixed.view(tokens.shape)


class Transformer(Form, SwinTransformer):
    """Stays in tokens between the levels, and builds no mask of its own."""

    @staticmethod
    def suits(layer: Any) -> bool:
        levels = *layer.layers1, *layer.layers2, *layer.layers3, *layer.layers4
        blocks = [block for level in levels for block in level.blocks]
        usual = all(type(block) is SwinTransformerBlock and AttentionBlock.suits(block) for block in blocks)
        return usual and not layer.use_v2

    def probe_arguments(self: Any, draw: Draw) -> list[Any]:
        return [draw(1, self.patch_embed.proj.in_channels, 4, 8, 18)]

    def forward(self: Any, x: Tensor, normalize: bool = True) -> list[Tensor]:
        levels = [self.pos_drop(self.patch_embed(x)).movedim(1, -1)]
        for level in (*self.layers1, *self.layers2, *self.layers3, *self.layers4):
            tokens = levels[-1]
            for block in level.blocks:
                tokens = block(tokens, None)
            levels.append(level.downsample(tokens))
        if normalize:
            levels = [layer_norm(tokens) for tokens in levels]
        return [tokens.movedim(-1, 1) for tokens in levels]


class ConvolutionBlock(Form, UnetResBlock):
    @staticmethod
    def suits(layer: Any) -> bool:
        return can_fuse(*layer.conv1, layer.norm1, layer.lrelu)

    def forward(self: Any, inp: Tensor) -> Tensor:
        residual = fused(inp, self.conv3.conv, self.norm3) if self.downsample else inp
        features = fused(inp, self.conv1.conv, self.norm1, self.lrelu)
        return fused(features, self.conv2.conv, self.norm2, self.lrelu, residual=residual)


class UpBlock(Form, UnetrUpBlock):
    @staticmethod
    def suits(layer: Any) -> bool:
        return len(layer.transp_conv) == 1 and can_join(layer.transp_conv.conv)

    def probe_arguments(self: Any, draw: Draw) -> list[Any]:
        up = self.transp_conv.conv
        grid = (side * step for side, step in zip((1, 2, 3), up.stride, strict=True))
        return [draw(1, up.in_channels, 1, 2, 3), draw(1, up.out_channels, *grid)]

    def forward(self, inp: Tensor, skip: Tensor) -> Tensor:
        merged: Tensor = self.conv_block(joined(inp, self.transp_conv.conv, [skip]))
        return merged


FORMS = (AttentionBlock, Transformer, ConvolutionBlock, UpBlock)
