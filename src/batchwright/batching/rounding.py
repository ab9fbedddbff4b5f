"""Bring streams up to a few sizes, so that a recorded graph serves many passes.

What is added are real sequences that nothing reads. A kernel therefore writes every row, and none can hold NaN. A
stream's rounded sizes follow from that stream alone, so a resumed run rounds alike.
"""

from dataclasses import replace

import numpy as np

from batchwright.batching.stream import Stream

SIZES_FOR_GRAPHS = 8
"""Between one power of two and the next. On average they add 4% to a stream."""
SIZES_FOR_THE_COMPILER = 64
"""It takes any size, so rounding need only keep a stream clear of the sizes that it treats apart."""
_TOKEN_UNIT = 64
_FEWEST_EXAMPLES = 8


def round_up(size: int, sizes_per_doubling: int, unit: int = 1) -> int:
    """The next multiple of `unit` among so many sizes between one power of two and the next."""
    below = 1 << max(0, size.bit_length() - 1)
    step = max(unit, below // sizes_per_doubling)
    return -(-size // step) * step


def rounded(stream: Stream, sizes_per_doubling: int) -> Stream:
    """The stream with a round number of tokens, and a number of sequences that only the count of examples decides."""
    examples = len(stream.prefixes)
    room = round_up(max(examples, _FEWEST_EXAMPLES), 1)
    # With an eighth more, no added sequence is much longer than the average example.
    added = room + room // 8 - np.count_nonzero(np.diff(stream.starts))
    spare = round_up(len(stream) + int(added), sizes_per_doubling, _TOKEN_UNIT) - len(stream)
    ends = np.arange(1, added + 1) * spare // added
    ranks = examples + np.repeat(np.arange(added), np.diff(ends, prepend=0))
    return replace(
        stream,
        source=np.concatenate([stream.source, np.full(spare, stream.source[0])]),
        depth=np.concatenate([stream.depth, np.zeros(spare, dtype=np.int64)]),
        first_rank=np.concatenate([stream.first_rank, ranks]),
        last_rank=np.concatenate([stream.last_rank, ranks]),
        starts=np.concatenate([stream.starts, len(stream) + ends]),
        prefixes=stream.prefixes + (np.empty(0, dtype=np.int64),) * int(added),
        is_rounded=True,
    )
