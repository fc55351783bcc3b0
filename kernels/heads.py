"""How a head lies in memory for attention: a main part whose width is a power of two, and a tail.

72 is computed as 64 + 16. Where the tail has 8 channels and we write it ourselves, it is stored 16 wide and its padding
is ones. Such a tail "carries": the tensor cores then do attention's subtraction (k) or its row sum (v) for nothing.
"""

from typing import NamedTuple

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
    def tile_name(self) -> str:
        """The entry of the tile table that serves attention over such heads."""
        if self.main <= 64 and self.can_carry:
            return "attention_72"
        return "attention_64" if self.main <= 64 and not self.tail else "attention_other"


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
    def empty(cls, heads: int, tokens: int, head_size: int, like: Tensor) -> "Heads":
        """Our own layout: head by head, so that a block of keys is one run of memory, with room to carry."""
        split = Split.of(head_size)
        tail = MIN_DOT if split.can_carry else split.tail
        rows = -(-tokens // 16) * 16  # Triton compiles anew when a stride stops being a multiple of 16
        return cls(like.new_empty((heads, rows, split.main)), like.new_empty((heads, rows, tail)) if tail else None)

    def carries(self, split: Split) -> bool:
        return self.tail is not None and self.tail.shape[2] > split.tail

    def thirds(self) -> list["Heads"]:
        """q, k and v, from their heads stacked."""
        tails = [None] * 3 if self.tail is None else self.tail.chunk(3)
        return [Heads(*parts) for parts in zip(self.main.chunk(3), tails, strict=True)]


def block_width(channels: int, least: int = MIN_DOT) -> int:
    """The power of two that holds so many channels; zero for none."""
    return channels and max(least, 1 << (channels - 1).bit_length())
