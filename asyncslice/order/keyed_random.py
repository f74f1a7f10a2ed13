"""Random numbers that depend on nothing but a key."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


def digest(*key: int | str) -> bytes:
    """32 bytes that differ for every key. Its words stay apart: (0, 1) is not (1, 0)."""
    return hashlib.blake2b(repr(key).encode(), digest_size=32).digest()


class KeyedRandom:
    """A stream of draws named by a key.

    It uses only PCG64's raw output, which NumPy keeps the same in every version. `Generator`'s
    methods may change, and a saved position would then point into another order.
    """

    def __init__(self, *key: int | str) -> None:
        self._bits = np.random.PCG64(int.from_bytes(digest(*key), "little"))

    def uniform(self, count: int) -> NDArray[np.float64]:
        """Numbers in [0, 1)."""
        return (self._bits.random_raw(count) >> np.uint64(11)) * 2.0**-53

    def permutation(self, count: int) -> Indices:
        """0 to `count` - 1 in random order."""
        return self._permutations(1, count).reshape(count)

    def deal(self, cards: int, hands: int, size: int = 1) -> Indices:
        """A (hands, size) array dealt from a deck of `cards`, reshuffled whenever it runs short.

        No hand holds a card twice, unless the deck is smaller than a hand.
        """
        if cards < size:
            return self._permutations(hands, cards)[:, np.arange(size) % cards]
        hands_per_deck = cards // size
        decks = self._permutations(-(-hands // hands_per_deck), cards)
        return decks[:, : hands_per_deck * size].reshape(-1, size)[:hands]

    def _permutations(self, rows: int, count: int) -> Indices:
        # With its index in its low bits, no two keys tie, and a plain sort does for an argsort.
        mask = np.uint64((1 << count.bit_length()) - 1)
        keys: NDArray[Any] = self._bits.random_raw((rows, count)) & ~mask
        keys |= np.arange(count, dtype=np.uint64)
        keys.sort(axis=1)
        keys &= mask
        return keys.view(np.int64)
