"""zoo fit, zoo validate and zoo test."""

from zoo import interop
from zoo.training import launch


def main(command: str, args: list[str]) -> None:
    job = launch.job(command, args, interop.read)
    if command == "fit":
        job.fit()
        return
    scores = job.evaluate()
    if job.trainer.is_global_zero:
        for tag, value in scores.items():
            if "_by_position" not in tag:
                print(f"{tag:<28} {value:.6f}")
