"""The order of the examples in a shuffled epoch. Checkpoints rely on it never changing."""

import hashlib

import torch

_MOST_EXAMPLES_HELD = 1 << 20
_FEISTEL_KEYS = 6
_MASK_64 = 2**64 - 1


class Order:
    """A permutation of `range(examples)`.

    A short one is held in memory, and so is any with `is_held`, as it was in jobs that began with
    checkpoint format 1. A long one is computed for each position, by a Feistel network.
    """

    def __init__(self, examples: int, seed: int, epoch: int, is_held: bool) -> None:
        self._examples = examples
        self._held = None
        if is_held or examples <= _MOST_EXAMPLES_HELD:
            # Only the low 32 bits of a seed count. The odd factor keeps neighbouring seeds apart.
            generator = torch.Generator().manual_seed((seed * 0x9E3779B1 + epoch) % 2**32)
            self._held = torch.randperm(examples, generator=generator, device="cpu").numpy()
        self._half_bits = ((examples - 1).bit_length() + 1) // 2
        digest = hashlib.sha512(b"%d %d" % (seed, epoch)).digest()
        self._keys = [
            int.from_bytes(digest[8 * i : 8 * i + 8], "little") for i in range(_FEISTEL_KEYS)
        ]

    def __getitem__(self, position: int) -> int:
        if self._held is not None:
            return int(self._held[position])
        # The network permutes up to four times as many numbers. Following the cycle of `position`
        # leads back below `examples`, at the latest to `position` itself.
        example = self._permute(position)
        while example >= self._examples:
            example = self._permute(example)
        return example

    def _permute(self, number: int) -> int:
        mask = (1 << self._half_bits) - 1
        left, right = number >> self._half_bits, number & mask
        for key in self._keys:
            mixed = (right ^ key) * 0x9E3779B97F4A7C15 & _MASK_64
            mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 & _MASK_64
            left, right = right, left ^ (mixed >> 32) & mask
        return left << self._half_bits | right
