"""zoo export: write a stored model as safetensors."""

from zoo import interop
from zoo.cli.options import DTYPES
from zoo.cli.parser import Parser


def main(command: str, args: list[str]) -> None:
    parser = Parser(
        "zoo export", description="Write a model as safetensors, with its config and tokenizer."
    )
    parser.add_argument("source", metavar="SOURCE", help="a checkpoint, a folder or a hub name")
    parser.add_argument("folder", metavar="FOLDER", help="a new or empty folder")
    parser.add_argument(
        "--dtype",
        choices=DTYPES,
        default="float32",
        help="the type of the saved weights (default: %(default)s)",
    )
    parser.add_argument(
        "--format",
        choices=interop.FORMATS,
        default="zoo",
        help="zoo holds any model, and transformers those of its families (default: %(default)s)",
    )
    given = parser.parse(args)
    interop.export(given.source, given.folder, DTYPES[given.dtype], format=given.format)
    print(f"Exported to {given.folder}")
