"""Find, read and merge recipes. An overlay is a recipe that holds only some of the settings."""

import copy
import io
import re
from collections.abc import Iterable, Iterator, Mapping
from glob import glob
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from zoo.errors import ZooError, first_line, suggest
from zoo.registered import ADDED, GROUPS, entries_of

Recipe = dict[str, Any]

MAX_BYTES = 2**20
MAX_NODES = 10_000  # after aliases are expanded
MAX_DEPTH = 32
BUNDLED = "zoo:"  # before a name, it asks for the bundled recipe and nothing else
SECTIONS = "model", "data", "optimizer", "convert", "checkpoint", "trainer"
_OPTIONAL = "model.routing", "model.rope_scaling"  # null turns these off
SUBSECTIONS = "model.attention_args", "model.routing.router_args", *_OPTIONAL
MERGED_BY_KEY = *SECTIONS, *SUBSECTIONS
# Setting one of these unsets an earlier overlay's other way of saying the same.
_REPLACES = {
    "trainer.max_epochs": ("trainer.max_steps", -1),
    "trainer.max_steps": ("trainer.max_epochs", None),
    "trainer.check_val_every_n_epoch": ("trainer.val_check_interval", None),
    "trainer.val_check_interval": ("trainer.check_val_every_n_epoch", None),
}


def bundled(*kinds: str) -> dict[str, Path]:
    """The recipes that ship with the zoo, by name, from the folders of the given kinds."""
    folder, kinds = _folder(), kinds or (".", "sizes", "variants", "routers", "patterns", "options")
    return {file.stem: file for kind in kinds for file in sorted((folder / kind).glob("*.yaml"))}


def _folder() -> Path:
    package = Path(__file__).parents[1]
    return package / "recipes" if (package / "recipes").is_dir() else package.parent / "recipes"


def headline(path: Path) -> str:
    """The comment on a bundled file's first line."""
    return path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")


def locate(name: str, known: Mapping[str, Path], beside: Path = Path()) -> Path:
    """A file, or else a bundled recipe of that name."""
    path = beside / Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    if name in known:
        return known[name]
    raise ZooError(f"'{name}' is neither a file nor a bundled name. {suggest(path.stem, known)}")


def registered() -> set[str]:
    """The variants' names, without waiting for PyTorch as `zoo.attention.names` would."""
    added = {key.name for key in ADDED if key.kind == "attention"}
    return added | entry_points(group=GROUPS["attention"]).names


def load(name: str, beside: Path = Path()) -> Recipe:
    """A file, a bundled recipe, or a plugin with its defaults."""
    known = bundled()
    if name.startswith(BUNDLED) and name.removeprefix(BUNDLED) in known:
        return read(known[name.removeprefix(BUNDLED)])
    if name.endswith(".py"):
        raise ZooError(f"{name} is not a recipe. Give it as --plugin, or in a study's `plugins`.")
    # A bundled study means the bundled recipes, whatever is installed.
    ours = name in bundled("variants") or beside == _folder() / "studies"
    is_plugin = not ours and not name.endswith(".yaml") and name in registered()
    try:
        path = locate(name, known, beside)
    except ZooError as error:
        if is_plugin:
            return {"model": {"attention": name, "routing": "auto"}}
        nearest = suggest(Path(name).stem, {*known, *registered()})
        raise ZooError(
            f"'{name}' is neither a file nor a bundled name. {nearest} "
            "A variant from a file needs --plugin FILE."
        ) from error
    if is_plugin:
        spelt = f"{BUNDLED}{name}" if path == known.get(name) else f"./{name}"
        raise ZooError(
            f"'{name}' is both a recipe and a plugin's variant. For the recipe, write {spelt}. For "
            f"the variant, write --model.attention {name}, or {{model.attention: {name}}} in a "
            "study or in Python."
        )
    return read(path)


def read(path: Path) -> Recipe:
    """A YAML mapping, with its interpolations not yet resolved."""
    with path.open("rb") as file:
        raw = file.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise ZooError(f"{path} is larger than the 1 MiB that a recipe may be.")
    try:
        return _mapping(raw.decode("utf-8-sig"), str(path))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ZooError(f"{path}, line {line}: not UTF-8. Save it as UTF-8.") from error


def parse_value(text: str, source: str) -> Any:
    """A value typed on the command line, read as it would be in a file."""
    return _mapping(f"value: {text}", source)["value"]


def _mapping(text: str, source: str) -> Recipe:
    try:
        depth, clocks = 0, []
        for event in yaml.parse(text, yaml.SafeLoader):  # the loader would recurse without limit
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise ZooError(f"{source} is nested more than {MAX_DEPTH} deep.")
            plain = isinstance(event, yaml.ScalarEvent) and event.style is None
            if plain and re.fullmatch(r"\d+(:\d+)+", event.value):
                clocks.append((event.end_mark.index - len(event.value), event.end_mark.index))
        for start, end in reversed(clocks):  # or YAML would read 1:00:00:00 as a number in base 60
            text = f"{text[:start]}'{text[start:end]}'{text[end:]}"
        config = OmegaConf.load(io.StringIO(text), max_yaml_expanded_nodes=MAX_NODES)
    except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{source}, line {mark.line + 1}" if mark else source
        problem = getattr(error, "problem", None) or str(error)
        raise ZooError(f"{place}: {first_line(problem).partition('. ')[0]}.") from error
    recipe: Any = OmegaConf.to_container(config)
    if not isinstance(recipe, dict):
        raise ZooError(f"{source} must hold settings as `key: value`, not a list.")
    return recipe


def leaves(recipe: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting by its dotted name. Keys may be dotted already."""
    for key, value in recipe.items():
        name = f"{prefix}{key}"
        if name in MERGED_BY_KEY and isinstance(value, dict):
            if name == "model.routing" and not value:  # on, with its defaults
                yield name, {}
            yield from leaves(value, f"{name}.")
        elif name in _OPTIONAL or name not in MERGED_BY_KEY or value is not None:
            yield name, value


def merge(overlays: Iterable[Mapping[str, Any]]) -> Recipe:
    """Later overlays win, key by key. A new attention starts from its own options and routing."""
    recipe: Recipe = {}
    for settings in (list(leaves(each)) for each in overlays):
        model = recipe.setdefault("model", {})
        _make_way(model, dict(settings))
        unset = [_REPLACES[k] for k, v in settings if k in _REPLACES and v not in (None, -1)]
        for name, value in unset + settings:
            if name == "model.layers" and isinstance(value, list):  # whose keys may be dotted too
                value = [_nested(each) if isinstance(each, dict) else each for each in value]
            *parents, key = name.split(".")
            section = recipe
            for parent in parents:
                if not isinstance(section.get(parent), dict):
                    section[parent] = {}
                section = section[parent]
            if not (name == "model.routing" and value == {} and isinstance(section.get(key), dict)):
                section[key] = copy.deepcopy(value)
    return recipe


def _nested(entry: Recipe) -> Recipe:
    return merge([{"model": entry}])["model"]


def _make_way(model: Recipe, settings: Mapping[str, Any]) -> None:
    """Drop what belonged to the variant or the router that the new settings replace."""
    top, new = model.get("attention"), entries_of({"layers": settings.get("model.layers")})
    if new and all(entry.get("attention", top) != top for entry in new):
        model.pop("attention_args", None)
    entries = entries_of(model)
    if settings.get("model.routing", ...) is None and any(e.get("routing") for e in entries):
        model["layers"] = [e | {"routing": None} if e.get("routing") else e for e in entries]
    if (named := settings.get("model.attention")) is not None:
        if entries and all("attention" in entry for entry in entries):
            model["layers"] = None  # or no layer would be the one that is named
        if model.get("attention", named) != named:
            model.pop("attention_args", None)
            if model.get("routing", "auto") is None:
                model["routing"] = "auto"
    router, routing = settings.get("model.routing.router"), model.get("routing")
    if router is not None and isinstance(routing, dict) and routing.get("router", router) != router:
        routing.pop("router_args", None)
        routing.pop("warmup", None)


def interpolate(recipe: Recipe) -> Recipe:
    """Resolve `${...}` after merging, so that an override reaches all that refer to it."""
    try:
        resolved: Any = OmegaConf.to_container(OmegaConf.create(recipe), resolve=True)
    except OmegaConfBaseException as error:
        raise ZooError(f"{error.full_key}: {first_line(error)}.") from error
    return resolved


def literal(value: Any) -> Any:
    """The same value, protected from `interpolate`."""
    if isinstance(value, dict):
        return {key: literal(each) for key, each in value.items()}
    if isinstance(value, list):
        return [literal(each) for each in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def anchored(value: Any, folder: Path) -> Any:
    """Paths that were relative to where the run started, made to work from here."""
    if isinstance(value, dict):
        return {key: anchored(each, folder) for key, each in value.items()}
    if isinstance(value, list):
        return [anchored(each, folder) for each in value]
    if isinstance(value, str) and value not in ("stdlib", "bytes") and not _found(value, Path()):
        return str(folder / value) if _found(value, folder) else value
    return value


def _found(path: str, folder: Path) -> bool:
    return (folder / path).exists() or bool(glob(path, root_dir=folder, recursive=True))  # noqa: PTH207
