"""Packs token sequences into rows of prefix trees.

Sorted sequences are a tree's leaves in depth-first order, so each adds only what follows its
common prefix with the one before. Query q sees key k exactly when k <= q < ends[k].
"""

import collections
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from prm.data.tokenizer import Tokens

LONG_ROW = 4096  # Longer rows need more memory, and save under 5% of tokens.
SHORT_SEQUENCE = 48  # Up to this length, attention over a longer row costs more than it saves.
_LOOKAHEAD = 256  # How many waiting sequences are tried for the room left in a row.


class Rows(NamedTuple):
    """Integer arrays of shape [rows, row length]."""

    tokens: np.ndarray
    positions: np.ndarray  # Depth in the tree.
    ends: np.ndarray  # Where each token's subtree ends.
    parents: np.ndarray  # The token before, on its own path.

    def take(self, start: int, count: int) -> Rows:
        """`count` rows from `start`. The last is repeated to make up the number."""
        index = np.minimum(np.arange(start, start + count), len(self.tokens) - 1)
        return Rows(*(array[index] for array in self))


class Packed(NamedTuple):
    blocks: list[Rows]  # One for each row length, the longest first.
    marks: np.ndarray  # Each marked token's index among all the blocks' tokens, in the order given.
    real_tokens: int


def _count_common_prefix(one: Tokens, other: Tokens) -> int:
    differences = itertools.compress(itertools.count(), map(operator.ne, one, other, strict=False))
    return next(differences, min(len(one), len(other)))


class _Row:
    def __init__(self, length: int) -> None:
        self.tokens = [0] * length
        self.positions = [0] * length
        self.ends = list(range(1, length + 1))  # Padding sees itself.
        self.parents = list(range(-1, length - 1))
        self.size = 0
        self.last: Tokens = ()
        self.path: list[int] = []  # Where each token of `last` lies.

    def add(self, sequence: Tokens, shared: int) -> None:
        start, stop = self.size, self.size + len(sequence) - shared
        self.close(shared)
        if stop > start:
            self.tokens[start:stop] = sequence[shared:]
            self.positions[start:stop] = range(shared, len(sequence))
            self.parents[start] = self.path[-1] if shared else start
            self.path += range(start, stop)
        self.size, self.last = stop, sequence

    def close(self, depth: int) -> None:
        for index in self.path[depth:]:
            self.ends[index] = self.size
        del self.path[depth:]


def pack_sequences(
    sequences: Sequence[Tokens], marks: Sequence[Sequence[int]], length: int
) -> Packed:
    """`marks[i]` are the indices in `sequences[i]` whose places in the rows are wanted.

    Rows have `length` tokens, but for those that a longer sequence needs.
    """
    needs = [
        length if len(sequence) <= length else round_up_to_power_of_two(len(sequence))
        for sequence in sequences
    ]
    waiting = collections.deque(sorted(range(len(needs)), key=lambda i: (-needs[i], sequences[i])))
    placed: list[list[int]] = [[] for _ in sequences]
    blocks: dict[int, list[_Row]] = {}
    offset = real_tokens = 0
    while waiting:
        length = shared = needs[waiting[0]]
        row = _Row(length)
        skipped: list[int] = []
        while waiting and len(skipped) < _LOOKAHEAD:
            index = waiting.popleft()
            sequence, room = sequences[index], length - row.size
            # In sorted order, a later sequence shares no more with `last` than a skipped one.
            if len(sequence) - shared <= room:
                shared = _count_common_prefix(row.last, sequence)
            if len(sequence) - shared > room:
                skipped.append(index)
                continue
            row.add(sequence, shared)
            placed[index] = [offset + row.path[mark] for mark in marks[index]]
            shared = length
        waiting.extendleft(reversed(skipped))
        row.close(0)
        blocks.setdefault(length, []).append(row)
        offset, real_tokens = offset + length, real_tokens + row.size
    arrays = [
        Rows(*np.array([[getattr(row, field) for row in rows] for field in Rows._fields], np.int32))
        for rows in blocks.values()
    ]
    return Packed(arrays, np.fromiter(itertools.chain(*placed), np.int64), real_tokens)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def find_largest_divisor(size: int, most: int) -> int:
    return next(part for part in range(most, 0, -1) if size % part == 0)


def round_up_to_power_of_two(size: int, smallest: int = 32) -> int:
    """The next power of two, so that few shapes are compiled."""
    return max(smallest, 1 << (size - 1).bit_length())


def choose_row_length(longest: int, total: int) -> int:
    """Room for several sequences, which keeps padding low, but no more than the job fills."""
    return min(round_up_to_power_of_two(max(longest, min(4 * longest, total))), LONG_ROW)
