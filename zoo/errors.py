"""The one error that means "fix your input": commands print it without a traceback."""

import logging
from collections.abc import Iterable
from dataclasses import fields
from difflib import get_close_matches
from functools import cache


class ZooError(ValueError):
    """A setting, file or plugin that cannot be used. The message names it."""


@cache
def warn_once(message: str) -> None:
    """For code that one command passes through several times."""
    logging.getLogger("zoo").warning(message)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence with the nearest choice, or with all of them when none is near."""
    choices = sorted(choices)
    if nearest := get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"The choices are: {', '.join(choices)}." if choices else "There are none."


def require_known(section: str, settings: type, given: Iterable[str]) -> None:
    """Refuse any key that is not a field of the dataclass."""
    known = [field.name for field in fields(settings)]
    for key in given:
        if key not in known:
            raise ZooError(f"{section}.{key} is not a setting. {suggest(str(key), known)}")


def first_line(text: object) -> str:
    return str(text).strip().partition("\n")[0]


def one_line(text: object) -> str:
    return " ".join(str(text).split())


def brief(error: BaseException) -> str:
    """The type and first line of an error, to quote in a message of ours."""
    return f"{type(error).__name__}: {first_line(error)}"


def require_type(kind: type, **settings: object) -> None:
    """Refuse any of the named settings that is given and of another type. True is no number."""
    for name, value in settings.items():
        if value is not None and type(value) is not kind:
            wanted = {int: "a whole number", bool: "true or false", dict: "`key: value` settings"}
            raise ZooError(f"{name} must be {wanted.get(kind, 'a name')}, not {value!r}.")


def require_positive(**settings: float | None) -> None:
    """Refuse any of the named settings that is given and not above zero."""
    for name, value in settings.items():
        if value is not None and not value > 0:
            raise ZooError(f"{name} must be above 0, not {value}.")
