"""zoo fit, zoo validate and zoo test."""

from zoo.training.keys import require_known_flags


def main(command: str, args: list[str]) -> None:
    require_known_flags(args)
    from zoo.training import launch, resolving

    request = resolving.parse(command, args)
    if command == "fit":
        launch.fit_resolved(request)
        return
    for tag, value in launch.score_resolved(command, request).items():
        if "_by_position" not in tag:
            print(f"{tag:<28} {value:.6f}")
