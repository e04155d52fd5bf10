"""zoo prepare: takes the same recipes and flags as zoo fit, and reads their `data` section."""

from zoo.training.keys import require_known_flags


def main(command: str, args: list[str]) -> None:
    require_known_flags(args)
    from zoo.data.datamodule import TextData
    from zoo.training import resolving

    recipe = resolving.parse(command, args).recipe
    summary = TextData(**recipe["data"]).summary()
    for name, split in summary["splits"].items():
        print(f"{name:<14} {split['tokens']:,} tokens in {split['documents']:,} documents")
    print(f"tokenizer      {summary['tokenizer']}, {summary['vocab_size']:,} tokens")
    print(f"fingerprint    {summary['fingerprint']}")
    print(f"prepared in    {summary['prepared']}")
