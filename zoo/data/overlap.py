"""How much of one split's text is also in another."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from zoo.data.store import Split
from zoo.data.windows import splitmix

RUN = 64  # tokens in a row that count as a copy
PIECE, PIECES = 1024, 64  # the sample of the held-out text
ROWS_AT_ONCE = 1 << 16
_FACTORS = splitmix(np.arange(RUN, dtype=np.uint64)) | np.uint64(1)


def share_seen(held_out: Split, trained: Split) -> float:
    """The share of the held-out tokens that are copied in the training split, from a sample.

    The training split is hashed once, in rows of RUN tokens, and the sample at every offset. A copy
    of twice that length always covers a whole row.
    """
    ids, train = held_out.open(), trained.open()
    if len(ids) < RUN:
        return 0.0
    starts = np.arange(0, len(ids), max(PIECE, len(ids) // PIECES))
    sample = np.concatenate([ids[start : start + PIECE] for start in starts])
    hashes, found = sliding_window_view(sample, RUN) @ _FACTORS, []
    known = np.unique(hashes)
    rows = train[: len(train) // RUN * RUN].reshape(-1, RUN)
    for first in range(0, len(rows), ROWS_AT_ONCE):
        theirs = rows[first : first + ROWS_AT_ONCE] @ _FACTORS
        found.append(np.intersect1d(theirs, known))
    copies = np.isin(hashes, np.concatenate([known[:0], *found]))
    return float(np.mean(np.convolve(copies, np.ones(RUN)) > 0))
