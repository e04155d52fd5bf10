"""A loaded model's loss on a corpus, with validation's windows and metric but with no Trainer."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from zoo.data.batch import Batch
from zoo.data.corpus import Corpus
from zoo.data.prepare import cache_folder, prepare_whole
from zoo.data.tokenizer import Tokenizer
from zoo.data.windows import HeldOutWindows, held_out_batches
from zoo.errors import ZooError, require_positive
from zoo.model import Transformer
from zoo.model.metrics import TokenLoss
from zoo.progress import progress_bar


@dataclass(frozen=True)
class Scores:
    """Losses are in nats per token. The lists end at the last position that any text reached."""

    loss: float
    perplexity: float
    bits_per_byte: float
    tokens: int
    loss_by_position: list[float]
    tokens_by_position: list[int]

    def loss_between(self, start: int, stop: int) -> float:
        losses, counts = self.loss_by_position[start:stop], self.tokens_by_position[start:stop]
        return sum(loss * n for loss, n in zip(losses, counts, strict=True)) / sum(counts)


def score(
    model: Transformer,
    path: str | list[str],
    seq_len: int,
    *,
    batch_size: int = 8,
    eval_tokens: int | None = None,
    mask_documents: bool = False,
    text_field: str = Corpus.text_field,
    cache_dir: str | None = None,
) -> Scores:
    """Score all of a corpus, or `eval_tokens` of it. The settings are those of `TextData`."""
    sizes = {"seq_len": seq_len, "batch_size": batch_size, "eval_tokens": eval_tokens}
    require_positive(**{f"data.{name}": size for name, size in sizes.items()})
    model.require_scoring(seq_len, mask_documents)
    tokenizer = tokenizer_of(model)
    paths = [path] if isinstance(path, str) else path
    prepared = prepare_whole(paths, tokenizer, text_field, cache_folder(cache_dir))
    splits = [split for split in prepared.splits.values() if split.tokens >= 2]
    total = sum(split.tokens for split in splits)
    batches = []
    for split in splits:
        windows = HeldOutWindows(split, tokenizer, seq_len, mask_documents)
        most = eval_tokens * split.tokens // total if eval_tokens else split.tokens + seq_len
        sample = held_out_batches(split.tokens, seq_len, most, batch_size)
        batches += [(windows, rows) for rows in sample]
    return score_batches(model, (windows[rows] for windows, rows in batches), len(batches), seq_len)


@torch.inference_mode()
def score_batches(model: Transformer, batches: Iterable[Batch], count: int, seq_len: int) -> Scores:
    metric = TokenLoss(seq_len).to(model.device)
    with progress_bar() as progress:
        for given in progress.track(batches, count, description="Scoring"):
            batch = {key: cast(Tensor, t).to(model.device) for key, t in given.items()}
            losses = model(batch["tokens"], batch.get("positions"), batch["targets"]).each
            metric.update(losses, batch["targets"], batch["target_bytes"])
    if not metric.text_bytes:
        raise ZooError("data.path has no text to score.")
    result = metric.compute()
    nats, counts = result["nats_by_position"], result["tokens_by_position"].long()
    return Scores(
        result["loss"].item(),
        result["perplexity"].item(),
        result["bits_per_byte"].item(),
        int(counts.sum()),
        (nats / counts)[counts > 0].tolist(),
        counts[counts > 0].tolist(),
    )


def tokenizer_of(model: Transformer) -> Tokenizer:
    if (tokenizer := model.tokenizer) is None:
        raise ZooError("This model has no tokenizer.json, so it cannot read text.")
    tokenizer.require_fit(model.vocab_size)
    return tokenizer
