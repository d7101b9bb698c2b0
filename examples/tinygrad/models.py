"""The nets of the example and of the benchmarks. They are plain tinygrad, and know nothing of vaddr."""

from __future__ import annotations

from collections.abc import Callable

from tinygrad import Tensor, nn


class Block:
    def __init__(self, width: int, heads: int) -> None:
        self.heads = heads
        self.norms = [nn.LayerNorm(width), nn.LayerNorm(width)]
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.expansion, self.contraction = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def __call__(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        q, k, v = (part.reshape(batch, length, self.heads, -1).transpose(1, 2) for part in self.qkv(self.norms[0](x)).chunk(3, 2))
        attended = q.scaled_dot_product_attention(k, v, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).reshape(batch, length, width))
        return x + self.contraction(self.expansion(self.norms[1](x)).gelu())


class Transformer:
    """Predicts each next token."""

    def __init__(self, vocabulary: int, length: int, width: int, layers: int) -> None:
        self.tokens, self.positions = nn.Embedding(vocabulary, width), Tensor.normal(length, width, std=0.02)
        self.blocks = [Block(width, 4) for _ in range(layers)]
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def __call__(self, tokens: Tensor) -> Tensor:
        layers: list[Callable[[Tensor], Tensor]] = [*self.blocks, self.norm, self.head]
        return (self.tokens(tokens) + self.positions).sequential(layers)


class Residual:
    def __init__(self, channels: int) -> None:
        self.convolutions = [nn.Conv2d(channels, channels, 3, padding=1, bias=False) for _ in range(2)]
        self.norms = [nn.BatchNorm(channels) for _ in range(2)]

    def __call__(self, x: Tensor) -> Tensor:
        inner = self.norms[0](self.convolutions[0](x)).relu()
        return (x + self.norms[1](self.convolutions[1](inner))).relu()


class ResNet:
    """Sorts images of three channels into ten classes."""

    def __init__(self, channels: int, blocks: int) -> None:
        self.stem, self.head = nn.Conv2d(3, channels, 3, padding=1), nn.Linear(channels, 10)
        self.blocks = [Residual(channels) for _ in range(blocks)]

    def __call__(self, images: Tensor) -> Tensor:
        layers: list[Callable[[Tensor], Tensor]] = [self.stem, Tensor.relu, *self.blocks]
        return self.head(images.sequential(layers).mean((2, 3)))
