"""The one datamodule. Its arguments are a recipe's `data:` section."""

import signal
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, Dataset

from zoo.data.batch import Batch
from zoo.data.corpus import Corpus, paths_by_split, sets_of, setting_of
from zoo.data.prepare import cache_folder, prepare
from zoo.data.probes import PREFIX, Probe, ProbeWindows
from zoo.data.splits import TRAIN
from zoo.data.store import Prepared
from zoo.data.tokenizer import Tokenizer
from zoo.data.windows import HeldOutWindows, TrainingOrder, Windows, held_out_batches
from zoo.errors import ZooError, require_positive


class TextData(LightningDataModule):
    """Text, packed into sequences of equal length. It is tokenised once, when first needed.

    Args:
        path: Files, folders, globs or hf:// paths of text, JSON, CSV, Parquet, Arrow or token
            shards; a folder of prepared data; `stdlib`, the source of Python's standard library;
            or `probe:recall` or `probe:passkey`, which are synthetic.
        tokenizer: `bytes`, a tokenizer.json, a hub name, or `bpe:SIZE` to train one.
        seq_len: Tokens per sequence.
        batch_size: Sequences per optimiser step, over all devices.
        micro_batch_size: Sequences that a device runs at once. It changes only memory use.
        mask_documents: Keep attention within each document.
        num_workers: Loader processes per device. They help only on slow storage.
        seed: Decides the order of the training sequences, and nothing else.
        text_field: The field that holds the text in JSON, CSV, Parquet and Arrow.
        val: Validation text, like `path`, or several sets by name. It replaces `val_share`.
        test: Test text, in the same way. It replaces `test_share`.
        val_share: The share of `path` to hold out for validation.
        test_share: The share of `path` to hold out for testing.
        eval_tokens: The most tokens to score from each validation or test set.
        eval_within: `document` scores only sequences that lie inside one document.
        cache_dir: Where prepared data is kept. By default ~/.cache/attention-zoo/data.
        split_rules: The version of the rules that find and split the text. 1 is release 0.2.0's.
    """

    def __init__(
        self,
        path: str | list[str] | None = None,
        tokenizer: str = Corpus.tokenizer,
        seq_len: int = 512,
        batch_size: int = 8,
        micro_batch_size: int | None = None,
        mask_documents: bool = False,
        num_workers: int = 0,
        seed: int = 0,
        text_field: str = Corpus.text_field,
        val: dict[str, str | list[str]] | str | list[str] | None = None,
        test: dict[str, str | list[str]] | str | list[str] | None = None,
        val_share: float = Corpus.val_share,
        test_share: float = Corpus.test_share,
        eval_tokens: int = 262_144,
        eval_within: Literal["document"] | None = None,
        cache_dir: str | None = None,
        split_rules: int = Corpus.split_rules,
    ) -> None:
        super().__init__()
        require_positive(
            **{
                "data.seq_len": seq_len,
                "data.batch_size": batch_size,
                "data.micro_batch_size": micro_batch_size,
                "data.eval_tokens": eval_tokens,
            }
        )
        if num_workers < 0:
            raise ZooError(f"data.num_workers must be at least 0, not {num_workers}.")
        paths = paths_by_split(path, val=val, test=test)
        self.corpus = Corpus(paths, tokenizer, text_field, val_share, test_share, split_rules)
        first, *others = paths[TRAIN]
        self.probe = Probe.parse(first, seq_len) if first.startswith(PREFIX) else None
        if self.probe and (others or len(paths) > 1 or tokenizer != "bytes" or mask_documents):
            raise ZooError(f"data.path: {first} takes no other text, tokenizer or document masks.")
        self.cache_dir = cache_folder(cache_dir)
        self.seq_len, self.batch_size, self.micro_batch_size = seq_len, batch_size, micro_batch_size
        self.mask_documents, self.eval_tokens = mask_documents, eval_tokens
        self.num_workers, self.seed, self.eval_within = num_workers, seed, eval_within

    @cached_property
    def prepared(self) -> Prepared | Probe:
        if self.probe is not None:
            return self.probe
        prepared = prepare(self.corpus, self.cache_dir)
        self._require_enough(prepared)
        return prepared

    @property
    def tokenizer(self) -> Tokenizer:
        return self.prepared.tokenizer

    @property
    def fingerprint(self) -> str:
        """Equal for two corpora just when every split has the same tokens."""
        return self.prepared.fingerprint

    @property
    def train_tokens(self) -> int:
        return self.prepared.splits[TRAIN].tokens

    @property
    def val_names(self) -> list[str]:
        return sets_of("val", self.prepared.splits)

    @property
    def test_names(self) -> list[str]:
        return sets_of("test", self.prepared.splits)

    def summary(self) -> dict[str, Any]:
        """What a run records about its data."""
        return {
            "fingerprint": self.fingerprint,
            "tokenizer": self.tokenizer.name,
            "vocab_size": self.tokenizer.vocab_size,
            "splits": {
                name: {"tokens": split.tokens, "documents": split.documents}
                for name, split in self.prepared.splits.items()
            },
            "prepared": self.prepared.folder and str(self.prepared.folder),
        }

    def train_dataloader(self) -> DataLoader[Batch]:
        """Without end, this rank's share of each optimiser step from the trainer's current one."""
        order = TrainingOrder(
            (self.train_tokens - 1) // self.seq_len,
            self.seed,
            self.batch_size,
            *self._rank_of_ranks(),
            first_step=lambda: self.trainer.global_step if self.trainer else 0,
        )
        return self._loader(self._windows(TRAIN, Windows), order)

    def val_dataloader(self) -> list[DataLoader[Batch]]:
        return [self._held_out_loader(f"val/{name}") for name in self.val_names]

    def test_dataloader(self) -> list[DataLoader[Batch]]:
        return [self._held_out_loader(f"test/{name}") for name in self.test_names]

    def _held_out_loader(self, name: str) -> DataLoader[Batch]:
        rank, ranks = self._rank_of_ranks()
        rows = min(self.micro_batch_size or self.batch_size, self.batch_size // ranks)
        windows, among = self._windows(name, HeldOutWindows), None
        if self.eval_within and isinstance(windows, HeldOutWindows):
            among = windows.inside_documents()
        sizes = self.prepared.splits[name].tokens, self.seq_len, self.eval_tokens
        return self._loader(windows, held_out_batches(*sizes, rows, rank, ranks, among))

    def _windows(self, name: str, of_text: type[Windows]) -> Dataset[Batch]:
        if isinstance(self.prepared, Probe):
            return ProbeWindows(self.prepared, name)
        return of_text(
            self.prepared.splits[name], self.tokenizer, self.seq_len, self.mask_documents
        )

    def _loader(self, windows: Dataset[Batch], order: Iterable[np.ndarray]) -> DataLoader[Batch]:
        return DataLoader(
            windows,
            batch_size=None,
            sampler=order,
            num_workers=self.num_workers,
            worker_init_fn=_leave_signals_to_the_trainer,
            pin_memory=bool(self.trainer and self.trainer.strategy.root_device.type == "cuda"),
            generator=torch.Generator(),  # or each iteration would draw from the global one
        )

    def _rank_of_ranks(self) -> tuple[int, int]:
        rank, ranks = (
            (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        )
        if self.batch_size % ranks:
            raise ZooError(
                f"data.batch_size is {self.batch_size}, which {ranks} devices cannot share equally."
            )
        return rank, ranks

    def _require_enough(self, prepared: Prepared) -> None:
        sources = ", ".join(self.corpus.paths[TRAIN])
        if not any(split.tokens for split in prepared.splits.values()):
            raise ZooError(f"data.path: {sources} is empty.")
        if (tokens := prepared.splits[TRAIN].tokens) <= self.seq_len:
            raise ZooError(
                f"data.path: {sources} is too short. Without its held-out text it has {tokens} "
                f"tokens, and data.seq_len {self.seq_len} needs {self.seq_len + 1}."
            )
        for name, split in prepared.splits.items():
            if split.tokens >= 2:
                continue
            if name in self.corpus.paths:
                raise ZooError(
                    f"{setting_of(name)}: {', '.join(self.corpus.paths[name])} is empty."
                )
            role = name.partition("/")[0]
            raise ZooError(
                f"data.path: {sources} leaves the {role} set empty. "
                f"Raise data.{role}_share, or give data.{role}."
            )


def _leave_signals_to_the_trainer(worker: int) -> None:
    """Ctrl-C and schedulers signal the workers too, whose death would end the run unsaved."""
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(signum, signal.SIG_IGN)
