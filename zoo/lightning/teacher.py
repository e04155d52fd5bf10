"""The frozen model whose next-token distributions a student learns."""

import torch
from torch import Tensor

from zoo import interop
from zoo.data.tokenizer import Tokenizer
from zoo.errors import ZooError
from zoo.kernels import Kernel
from zoo.model.loss import Lesson
from zoo.storage.saved import Saved

_MOST_PADDING = 1024  # rows of a vocabulary beyond its tokenizer's


class Teacher:
    """Every device has a whole copy. Not being a submodule, it is never trained or saved."""

    def __init__(
        self, source: str, share: float, kernel: Kernel, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.model = interop.load(source, kernel=kernel, device=device, dtype=dtype)
        self.model.requires_grad_(False)
        self.share = share

    def lesson(self, tokens: Tensor, positions: Tensor | None) -> Lesson:
        return self.model.lesson(tokens, positions, self.share)


def read_teacher(source: str) -> Saved:
    try:
        return interop.read(source)
    except ZooError as error:
        raise ZooError(f"model.teacher: {error}") from error


def require_same_tokens(teacher: Saved, tokenizer: Tokenizer) -> None:
    """A teacher that was stored without a tokenizer can be judged only by its vocabulary's size."""
    own, rows = teacher.tokenizer(), teacher.architecture.vocab_size or 0
    if own is not None and not own.same_as(tokenizer):
        raise ZooError(
            "model.teacher was trained with another tokenizer than the data's. Leave "
            "data.tokenizer out to use the teacher's, and start from no weights that have another."
        )
    if own is None and not 0 <= rows - tokenizer.vocab_size < _MOST_PADDING:
        raise ZooError(
            f"model.teacher has {rows} tokens and no tokenizer, and the data's has "
            f"{tokenizer.vocab_size}. Name the one that it was trained with as data.tokenizer."
        )
