"""What the datamodule hands to the model."""

from typing import NotRequired, TypedDict

from torch import Tensor

IGNORE = -100


class Batch(TypedDict):
    """Int64 tensors of shape [rows, seq_len]."""

    tokens: Tensor
    targets: Tensor
    """The next token, or IGNORE past the end of a held-out set and in filler rows."""
    target_bytes: NotRequired[Tensor]
    """Validation and test only: the UTF-8 bytes of each target, 0 for IGNORE and end tokens."""
    documents: NotRequired[Tensor]
    """Validation and test only: a checksum of each target's document."""
    positions: NotRequired[Tensor]
    """With `mask_documents` only: 0 at each row's start and after each end token."""
