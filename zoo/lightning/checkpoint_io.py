"""Read and write checkpoints through Lightning's `CheckpointIO`."""

from pathlib import Path
from typing import Any

from lightning.pytorch.plugins.io import TorchCheckpointIO

from zoo.storage import checkpoints
from zoo.storage.checkpoints import Checkpoint


class AtomicIO(TorchCheckpointIO):
    """Replaces a file only once the new one is on the disk, and reads every zoo checkpoint.

    Lightning's own moves a file from the temporary folder, which a kill can cut short. Paths with
    a protocol, such as s3://, are left to it.
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if is_remote(path) or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        checkpoints.write(Path(path), checkpoint)
        shards = checkpoint.get("zoo", {}).get("shards")
        checkpoints.remove_stale_shards(Path(path), keep=shards and shards["folder"])

    def load_checkpoint(
        self, path: str | Path, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> dict[str, Any]:
        if is_remote(path) or weights_only is False:
            return super().load_checkpoint(path, map_location, weights_only)
        return Checkpoint(path).joined()

    def remove_checkpoint(self, path: str | Path) -> None:
        super().remove_checkpoint(path)
        if not is_remote(path) and Path(path).parent.is_dir():
            checkpoints.remove_stale_shards(Path(path), keep=None)


def is_remote(path: str | Path) -> bool:
    return "://" in str(path)
