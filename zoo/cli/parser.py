"""The flags of every command but those that take a recipe."""

from argparse import ArgumentParser, Namespace
from typing import NoReturn

from zoo.errors import ZooError, suggest


class Parser(ArgumentParser):
    """Its errors are one line, like all the zoo's others."""

    def parse(self, args: list[str]) -> Namespace:
        given, unknown = self.parse_known_args(args)
        if unknown and unknown[0].startswith("-"):
            flag, known = unknown[0].partition("=")[0], self._option_string_actions
            raise ZooError(f"{flag} is not a flag of {self.prog}. {suggest(flag, known)}")
        if unknown:
            self.error(f"'{unknown[0]}' has no flag")
        return given

    def error(self, message: str) -> NoReturn:
        raise ZooError(f"{message}. See `{self.prog} --help`.")
