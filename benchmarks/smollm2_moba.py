"""What SmolLM2-135M loses when MoBA's routing is switched on, and what a short run wins back.

    python benchmarks/smollm2_moba.py TEXT_FOLDER [flags of zoo fit]

This is the recipe smollm2-moba at an eighth of its length, with the same share of blocks kept. The
same run with full attention is the control: any model gains from adapting to the text.
"""

import sys
import time
from tempfile import TemporaryDirectory

from zoo.training import launch, resolving

SHORT = {
    "data.seq_len": 1024,
    "data.batch_size": 1,
    "data.micro_batch_size": 1,
    "data.eval_tokens": 16_384,
    "model.routing.block_size": 64,
    "model.compile": "false",
    "optimizer.warmup": 3,
    "trainer.max_steps": 28,
    "trainer.val_check_interval": "${trainer.max_steps}",
    "trainer.precision": "bf16-mixed",
    "trainer.devices": 1,
    "trainer.enable_checkpointing": "false",
}


def validation_loss(command: str, flags: list[str]) -> float:
    with TemporaryDirectory() as root:
        request = resolving.parse(command, [*flags, f"--trainer.default_root_dir={root}"])
        if command == "fit":
            return launch.fit_resolved(request).results["val/loss"]
        return launch.score_resolved(command, request)["val/loss"]


def main(text: str, *extra: str) -> None:
    start = time.perf_counter()
    short = [f"--{key}={value}" for key, value in SHORT.items()]
    routed = ["--config=smollm2-moba", f"--data.path={text}", *short, *extra]
    kinds = {"Full": [*routed, "--model.routing=null"], "Routed": routed}
    losses = {
        kind: [validation_loss(command, flags) for command in ("validate", "fit")]
        for kind, flags in kinds.items()
    }
    print("\n| Attention | Published weights | After the run |\n|---|---|---|")
    for kind, (before, after) in losses.items():
        print(f"| {kind} | {before:.3f} | {after:.3f} |")
    print(f"\nValidation loss in nats per token. {time.perf_counter() - start:.0f} s in all.")


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        raise SystemExit(__doc__)
    main(*sys.argv[1:])
