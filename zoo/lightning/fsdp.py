"""The FSDP2 strategy. Unlike Lightning's, its checkpoints load under any other strategy."""

import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from torch.optim import Optimizer

from zoo.errors import ZooError
from zoo.lightning.checkpoint_io import is_remote
from zoo.lightning.ranks import largest_over_ranks, on_first_rank
from zoo.model.weights import load_weights, whole
from zoo.storage import checkpoints
from zoo.storage.checkpoints import Checkpoint


class FSDP2(ModelParallelStrategy):
    """Shards the weights and the optimiser's state over all devices. Each rank saves its rows."""

    def setup_environment(self) -> None:
        # Lightning takes these only in the constructor, before the world's size is known. If a
        # release renames them, `require_ranks_as_asked` refuses the mesh that results.
        self._data_parallel_size, self._tensor_parallel_size = self.world_size, 1
        super().setup_environment()

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return False

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return Strategy.lightning_module_state_dict(self)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return Strategy.optimizer_state(self, optimizer)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None
    ) -> None:
        """The rows go in a new folder, and then the file that names it replaces the old one."""
        if is_remote(filepath):
            raise ZooError(
                f"A sharded checkpoint needs a folder that all ranks see, not {filepath}."
            )
        path, mark = self.broadcast((Path(filepath), uuid.uuid4().hex[:8]))
        folder = path.with_name(f"{path.stem}.{mark}.shards")
        contents, rows = checkpoints.split_off_rows(checkpoint)
        contents["zoo"]["shards"] = {"folder": folder.name, "ranks": self.world_size}
        failure = None
        try:
            checkpoints.write(checkpoints.shard_file(folder, self.global_rank), rows)
        except ZooError as error:
            failure = error
        if largest_over_ranks(self, failure is not None)[0]:
            raise failure or ZooError(
                f"Another rank cannot save in {folder}. Earlier checkpoints are whole."
            )
        on_first_rank(
            self, lambda: self.checkpoint_io.save_checkpoint(contents, path, storage_options)
        )

    def load_checkpoint(
        self, checkpoint_path: str | Path, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return Checkpoint(self.broadcast(checkpoint_path)).contents

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        stored = checkpoint["state_dict"].items()
        load_weights(self.lightning_module, ((name, whole(each)) for name, each in stored))

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        Strategy.load_optimizer_state_dict(self, checkpoint)
