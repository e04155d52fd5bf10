"""The argument parser of the commands that take no recipe."""

import textwrap
from argparse import ArgumentParser, Namespace
from typing import NoReturn

from zoo.errors import ZooError, suggest
from zoo.registered import PLUGIN_HELP


class Parser(ArgumentParser):
    """Its errors are one line, like all the zoo's others."""

    def parse(self, args: list[str]) -> Namespace:
        given, unknown = self.parse_known_args(args)
        if unknown and unknown[0].startswith("-"):
            flag, known = unknown[0].partition("=")[0], [*self._option_string_actions, "--plugin"]
            raise ZooError(f"{flag} is not a flag of {self.prog}. {suggest(flag, known)}")
        if unknown:
            self.error(f"'{unknown[0]}' has no flag")
        return given

    def format_help(self) -> str:
        """`--plugin` never reaches a command, as `zoo.cli.main` takes it."""
        return f"{super().format_help()}\n{textwrap.fill(f'--plugin FILE: {PLUGIN_HELP}.', 78)}\n"

    def error(self, message: str) -> NoReturn:
        raise ZooError(f"{message}. See `{self.prog} --help`.")
