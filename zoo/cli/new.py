"""zoo new: write a plugin package to start from."""

import shlex
from pathlib import Path

from zoo.cli.parser import Parser
from zoo.scaffold import write_package


def main(command: str, args: list[str]) -> None:
    parser = Parser("zoo new", description="Write a plugin package, with a recipe and a test.")
    parser.add_argument("name", help="the variant's name, such as my_attention")
    parser.add_argument("folder", nargs="?", type=Path, help="default: ./NAME-plugin")
    given = parser.parse(args)
    # Not ./NAME, which Python would take for the package itself when run from here.
    folder = given.folder or Path(f"{given.name}-plugin")
    write_package(given.name, folder)
    path = shlex.quote(str(folder) if folder.is_absolute() else f"./{folder}")
    print(
        f"Wrote {folder}. The attention is in {folder / given.name}.py. Next:\n"
        f"  pip install -e {path}\n"
        f"  zoo check {given.name}\n"
        f"  zoo fit --config quickstart --config {given.name}"
    )
