"""`zoo.TextData`, the Lightning datamodule. Its arguments are a recipe's `data:` section."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any, Literal

import numpy as np
from lightning.pytorch import LightningDataModule
from torch.utils.data import Dataset

from zoo.data.batch import Batch
from zoo.data.corpus import Corpus, paths_by_split, sets_of, setting_of
from zoo.data.loader import Loader
from zoo.data.prepare import cache_folder, prepare, setting_for
from zoo.data.probes import PREFIX, Probe, ProbeWindows
from zoo.data.splits import TRAIN, role_of
from zoo.data.store import Prepared
from zoo.data.tokenizer import Tokenizer
from zoo.data.windows import HeldOutWindows, TrainingOrder, Windows, held_out_batches
from zoo.errors import ZooError, require_positive


class TextData(LightningDataModule):
    """Text, packed into sequences of equal length. It is tokenised once, when first needed.

    Args:
        path: Files, folders, globs or hf:// paths of text, JSON, CSV, Parquet, Arrow or token
            shards; a folder of prepared data; `stdlib`, the source of Python's standard library;
            or a synthetic probe, such as `probe:recall`, `probe:hops` or `probe:passkey`.
        tokenizer: `bytes`, a tokenizer.json, a hub name, or `bpe:SIZE` to train one.
        seq_len: Tokens per sequence.
        batch_size: Sequences per batch, over all devices.
        micro_batch_size: Sequences that a device runs at once. It changes only memory use.
            Default: as many as fit.
        mask_documents: Keep attention within each document.
        num_workers: Loader processes per device. They help only on slow storage.
        seed: Decides the order of the training sequences. Default: `seed_everything`'s, or 0.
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
        seed: int | None = None,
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
        given = {key: value for key, value in locals().items() if key not in ("self", "__class__")}
        super().__init__()
        # As plain data, so that a Path among them cannot make a checkpoint unreadable.
        plain = json.loads(json.dumps(given, default=os.fspath))
        self.settings = {key: value for key, value in plain.items() if key != "seed"}
        self.save_hyperparameters(self.settings.copy())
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
        if eval_within not in ("document", None):
            raise ZooError(f"data.eval_within must be document or null, not {eval_within!r}.")
        paths = paths_by_split(plain["path"], val=plain["val"], test=plain["test"])
        self.corpus = Corpus(
            paths, plain["tokenizer"], text_field, val_share, test_share, split_rules
        )
        first, *others = paths[TRAIN]
        self.probe = Probe.parse(first, seq_len) if first.startswith(PREFIX) else None
        self.cache_dir = cache_folder(cache_dir)
        if self.probe and (
            others or len(paths) > 1 or mask_documents or self._has_other_tokenizer()
        ):
            raise ZooError(f"data.path: {first} takes no other text, tokenizer or document masks.")
        self.seq_len, self.batch_size, self.micro_batch_size = seq_len, batch_size, micro_batch_size
        self.mask_documents, self.eval_tokens = mask_documents, eval_tokens
        self.num_workers, self.eval_within = num_workers, eval_within
        self.seed = seed_or_lightnings(seed)

    def _has_other_tokenizer(self) -> bool:
        """Whether a tokenizer is set that is not the probe's. A stored model may set that one."""
        if self.probe is None or self.corpus.tokenizer == Corpus.tokenizer:
            return False
        return self.corpus.tokenizer != setting_for(self.probe.tokenizer, self.cache_dir)

    def default_to(self, tokenizer: Tokenizer) -> None:
        """Take a stored model's tokenizer, unless another was named or is in use already."""
        if self.corpus.tokenizer == Corpus.tokenizer and "prepared" not in vars(self):
            self.settings["tokenizer"] = setting = setting_for(tokenizer, self.cache_dir)
            self.corpus = replace(self.corpus, tokenizer=setting)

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
        """A digest of the tokens of every split."""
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
            "held_out": None if isinstance(self.prepared, Probe) else self.prepared.held_out,
            "tokenizer": self.tokenizer.name,
            "vocab_size": self.tokenizer.vocab_size,
            "splits": {
                name: {"tokens": split.tokens, "documents": split.documents}
                for name, split in self.prepared.splits.items()
            },
            "prepared": self.prepared.folder and str(self.prepared.folder),
        }

    def require_held_out(self, role: str) -> None:
        if not sets_of(role, self.prepared.splits):
            verb = "validate" if role == "val" else role
            raise ZooError(f"There is no text to {verb} on. Set data.{role} or data.{role}_share.")

    def rows_at_once(self, ranks: int) -> int:
        """The largest micro-batch on each device. Its memory may allow fewer rows."""
        if self.batch_size % ranks:
            raise ZooError(
                f"data.batch_size is {self.batch_size}, which {ranks} devices cannot share equally."
            )
        return min(self.micro_batch_size or self.batch_size, self.batch_size // ranks)

    def steps_per_epoch(self, accumulated: int = 1) -> int:
        """One pass, rounded down to whole steps. The next epoch begins with what is left."""
        return max(1, self._train_windows // (self.batch_size * accumulated))

    def train_dataloader(self) -> Loader:
        """This rank's batches of an epoch, from the trainer's step on, so resuming is exact."""
        trainer: Any = self.trainer
        accumulated = trainer.accumulate_grad_batches if trainer else 1
        rank, ranks = self._rank_and_ranks()
        order = TrainingOrder(
            self._train_windows, self.seed, self.batch_size, accumulated, rank, ranks
        )
        steps = self.steps_per_epoch(accumulated)
        epochs = count()

        def epoch() -> Iterator[np.ndarray]:
            if trainer is None:
                return order.batches(next(epochs) * steps, range(steps))
            done = trainer.fit_loop.batch_idx + 1
            step = done // accumulated if trainer.overfit_batches else trainer.global_step
            return order.batches(step, range(done, int(trainer.num_training_batches)))

        return self._loader(TRAIN, self._windows(TRAIN, Windows), epoch, steps * accumulated)

    def val_dataloader(self) -> list[Loader]:
        return [self._held_out_loader(f"val/{name}") for name in self.val_names]

    def test_dataloader(self) -> list[Loader]:
        return [self._held_out_loader(f"test/{name}") for name in self.test_names]

    def require_own(self, loaders: Any, *splits: str) -> None:
        """Refuse other loaders, which a Trainer can be given while it holds this datamodule."""
        given = loaders if isinstance(loaders, list) else [loaders]
        if [getattr(each, "origin", None) for each in given] != [(id(self), s) for s in splits]:
            raise ZooError("LanguageModel reads a zoo.TextData's own loaders, and no others.")

    def state_dict(self) -> dict[str, Any]:
        """The seed is not a hyperparameter: loggers refuse one that differs from the module's."""
        return {"seed": self.seed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer is None:  # as in `load_from_checkpoint`
            self.seed = state_dict["seed"]

    def on_exception(self, exception: BaseException) -> None:
        """Lightning can leave the workers running, and Python's exit would wait on them forever."""
        if self.trainer and isinstance(loader := self.trainer.train_dataloader, Loader):
            loader.stop_workers()

    @property
    def _train_windows(self) -> int:
        return (self.train_tokens - 1) // self.seq_len

    def _held_out_loader(self, name: str) -> Loader:
        rank, ranks = self._rank_and_ranks()
        rows = self.batch_size // ranks  # not micro-batches: `limit_val_batches` counts these
        windows, among = self._windows(name, HeldOutWindows), None
        if self.eval_within and isinstance(windows, HeldOutWindows):
            among = windows.inside_documents()
        tokens = self.prepared.splits[name].tokens
        batches = held_out_batches(tokens, self.seq_len, self.eval_tokens, rows, rank, ranks, among)
        return self._loader(name, windows, lambda: batches, len(batches))

    def _windows(self, name: str, text_windows: type[Windows]) -> Dataset[Batch]:
        if isinstance(self.prepared, Probe):
            return ProbeWindows(self.prepared, name)
        return text_windows(
            self.prepared.splits[name], self.tokenizer, self.seq_len, self.mask_documents
        )

    def _loader(
        self,
        split: str,
        windows: Dataset[Batch],
        order: Callable[[], Iterable[np.ndarray]],
        length: int,
    ) -> Loader:
        device = self.trainer.strategy.root_device if self.trainer else None
        return Loader((id(self), split), windows, order, length, self.num_workers, device)

    def _rank_and_ranks(self) -> tuple[int, int]:
        if not self.trainer:
            return 0, 1
        self.rows_at_once(self.trainer.world_size)  # refuses a batch that they cannot share
        return self.trainer.global_rank, self.trainer.world_size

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
            role = role_of(name)
            raise ZooError(
                f"data.path: {sources} leaves the {role} set empty. "
                f"Raise data.{role}_share, or give data.{role}."
            )


def seed_or_lightnings(seed: int | None) -> int:
    """The given seed, or else `seed_everything`'s, or else 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
