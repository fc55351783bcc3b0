"""How a head lies in memory for attention: a main part whose width is a power of two, and a tail.

72 is computed as 64 + 16. Where the tail has 8 channels and we write it ourselves, it is stored 16 wide and its padding
is ones. Such a tail "carries": the tensor cores then do attention's subtraction (k) or its row sum (v) for nothing.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

MAX_HEAD_SIZE = 256
MIN_DOT = 16  # the narrowest operand that stays on the tensor cores


class Split(NamedTuple):
    main: int  # channels in each part
    tail: int

    @classmethod
    def of(cls, head_size: int) -> "Split":
        main = min(head_size, max(MIN_DOT, 1 << head_size.bit_length() - 1))
        return cls(main, head_size - main)

    @property
    def can_carry(self) -> bool:
        return self.tail == MIN_DOT // 2

    @property
    def stored_tail(self) -> int:
        return MIN_DOT if self.can_carry else self.tail


class Heads(NamedTuple):
    """Views of shape `[heads, tokens, channels]`, with channels contiguous."""

    main: Tensor
    tail: Tensor | None

    @classmethod
    def of(cls, x: Tensor) -> "Heads":
        """The parts of `[tokens, heads, head size]`."""
        main, tail = x.transpose(0, 1).split_with_sizes(Split.of(x.shape[2]), dim=2)
        return cls(main, tail if tail.shape[2] else None)

    @classmethod
    def packed(cls, memory: Tensor, heads: int, tokens: int, head_size: int) -> "Heads":
        """Our own layout, in `packed_size` elements: head by head, so that a block of keys is one run of memory."""
        split, rows = Split.of(head_size), _padded(tokens)
        main, tail = memory[: packed_size(heads, tokens, head_size)].split_with_sizes(
            [heads * rows * split.main, heads * rows * split.stored_tail]
        )
        return cls(main.view(heads, rows, -1), tail.view(heads, rows, -1) if split.tail else None)

    def fill(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        """Store `[tokens, heads, head size]` tensors as the QKV kernel would. For checks and benchmarks."""
        scaled = (q.float() * softmax_scale(q.shape[2])).to(q.dtype)
        for part, values in zip(self, Heads.of(torch.cat([scaled, k, v], dim=1)), strict=True):
            if part is not None and values is not None:
                part[:, : len(q)] = 1
                part[:, : len(q), : values.shape[2]] = values

    def carries(self, split: Split) -> bool:
        return self.tail is not None and self.tail.shape[2] > split.tail

    def thirds(self) -> list["Heads"]:
        """q, k and v, from their heads stacked."""
        tails = [None] * 3 if self.tail is None else self.tail.chunk(3)
        return [Heads(*parts) for parts in zip(self.main.chunk(3), tails, strict=True)]


def _padded(tokens: int) -> int:
    return -(-tokens // 16) * 16  # Triton compiles anew when a stride stops being a multiple of 16


def packed_size(heads: int, tokens: int, head_size: int) -> int:
    split = Split.of(head_size)
    return heads * _padded(tokens) * (split.main + split.stored_tail)


def softmax_scale(head_size: int) -> float:
    """What takes `q . k` to the exponent of 2."""
    return math.log2(math.e) / math.sqrt(head_size)


def block_width(channels: int, least: int = MIN_DOT) -> int:
    """The power of two that holds so many channels; zero for none."""
    return channels and max(least, 1 << (channels - 1).bit_length())
