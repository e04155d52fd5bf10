"""Digests of the code that trains a run, for the run's identity.

The zoo's own files count only where they differ from `released.json`. Every release trains a
stored recipe as the earlier ones did, which the tests check, so no upgrade makes a run stale.

    python -m zoo.training.code    # takes the present files as released, and lists the keys
"""

import hashlib
import json
import logging
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from zoo import started
from zoo.attention import importing, registry
from zoo.errors import ZooError
from zoo.registered import ADDED, Key, used_by
from zoo.storage.checkpoints import Checkpoint, is_checkpoint
from zoo.storage.history import AS_RELEASED, UNKNOWN
from zoo.training import identity, keys, machine, parcels
from zoo.training.in_memory import importable
from zoo.training.modules import Module, closure
from zoo.training.settings import recipe_parser

RELEASED = Path(__file__).with_name("released.json")
_CONVERSION = "zoo.conversion.converting"  # no release promises to convert as the earlier ones did
_ROOTS = "zoo.lightning.module", "zoo.training.trainers"
# These cannot change a score, or only through tokens and weights, which have digests of their own.
_NO_PART = re.compile(
    r"zoo(\.(data|lightning|training))?|zoo(\.(errors|files|progress|interop|storage|testing)(\..*)?)"
    r"|zoo\.(registered|attention\.(importing|plugin_files|signatures))"
    r"|zoo\.attention\.(registry|sharding)"
    r"|zoo\.data\.(?!(batch|datamodule|loader|probes|probe_tasks|windows)$).*"
    r"|zoo\.kernels\.(torch_decode|trials|verdicts|triton_backend\.(decoding|factors))"
    r"|zoo\.lightning\.(budget|checkpoint_io|choices|ranks|refusals|resuming)"
    r"|zoo\.model\.((checking|decoding|measuring|surveying)(\..*)?|memory|parallel)"
    r"|zoo\.training\.(?!(experiment|trainers)$).*"
)
_first_seen: dict[str, tuple[object, str]] = {}


def facts(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """For a run's record: the shared code, the trainer's own, and the variant's."""
    shared, named, variant = _parts(recipe)
    return {
        "code": _edits(_against_release(shared)),
        "trainer_code": _edits(_against_release(named)),
        **_design_facts(recipe["model"], variant),
    }


def of_design(architecture: Mapping[str, Any]) -> str:
    """The edits and plugins behind a stored model's variants and routers."""
    modules, shared = _designs(used_by(architecture)), _shared()
    own = {name: module for name, module in modules.items() if name not in shared}
    return _design_facts(architecture, own)["source"]


def note_if_edited(source: str | Path) -> None:
    """Say so if a checkpoint's design now has other code than it was trained with."""
    if not is_checkpoint(source) or not (record := Checkpoint(source).header["record"]):
        return
    if record["source"].startswith(UNKNOWN) or record["recipe"]["convert"]["tokens"] is not None:
        return  # a conversion's code is counted with its design's
    if record["source"] not in (AS_RELEASED, of_design(record["architecture"])):
        logging.getLogger("zoo").warning(
            f"The design's code was edited after {source} was trained, so its results may differ."
        )


def _design_facts(model: Mapping[str, Any], modules: Mapping[str, Module]) -> dict[str, Any]:
    own = _against_release(modules)
    for name, module in modules.items():
        for file in module.data_files:
            own[f"{name}:{file.name}"] = hashlib.sha256(file.read_bytes()).hexdigest()[:12]
    added = {key: ADDED[key] for key in used_by(model) if key in ADDED}
    # The files alone do not say which of their classes was registered, nor what a script's is.
    own |= {str(key): parcels.value(cls).digest for key, (cls, file) in added.items() if not file}
    files = {str(key): file for key, (_, file) in added.items() if file}
    return {
        "source": _edits(_unnamed(own, {file.stem for file in files.values()})),
        "modules": own,
        "plugin_files": {key: str(file) for key, file in files.items()},
    }


def written_since_import(recipe: Mapping[str, Any]) -> bool:
    """If so, this process may hold other code than the files do."""
    modules = (m for part in _parts(recipe) for n, m in part.items() if n != "__main__")
    files = (file for module in modules for file in (module.file, *module.data_files))
    return any(file.stat().st_mtime > started.AT for file in files)


def require_as_first_seen(recipe: Mapping[str, Any]) -> None:
    """Refuse a file that was edited after an earlier sweep of this process imported it."""
    for name, module in (each for part in _parts(recipe) for each in part.items()):
        ours = name.startswith("zoo.")
        spec = None if ours else getattr(sys.modules.get(name), "__spec__", None)
        if name not in _first_seen or _first_seen[name][0] is not spec:  # a reload makes a new one
            _first_seen[name] = spec, module.digest
        if _first_seen[name][1] != module.digest and name in sys.modules:
            advice = "Restart Python." if ours else "Restart Python, or reload it."
            raise ZooError(f"{module.file} has changed since it was imported. {advice}")


def require_as_loaded(recipe: Mapping[str, Any]) -> None:
    """Refuse a plugin that was edited after loading: the record and the ranks could disagree."""
    for module in _designs(used_by(recipe["model"])).values():
        if importing.edited(module.file):
            raise ZooError(f"{module.file} was edited while the run was starting. Start it again.")


def built_in() -> dict[str, str]:
    """What `released.json` should hold for the present files."""
    keys = (Key(kind, name) for kind in registry.BASES for name in registry.names(kind))
    ours = [key for key in keys if registry.package(key.name, key.kind) == registry.OURS]
    found = _shared() | _designs(ours)
    return {name: module.digest for name, module in sorted(found.items())}


def _parts(recipe: Mapping[str, Any]) -> list[dict[str, Module]]:
    """The modules that all runs share, those that the trainer's settings name, and the design's."""
    everything = _shared()
    on_gpu = machine.device_type(recipe["trainer"]["accelerator"]) == "cuda"
    idle = [k for k in ("triton", "xformers") if not on_gpu and k not in recipe["model"]["kernel"]]
    unused = tuple(f"zoo.kernels.{kernel}_backend" for kernel in idle)
    design = _designs(used_by(recipe["model"]))
    if recipe["convert"]["tokens"] is not None:
        design |= _closure([_CONVERSION])
    others = _closure(_named_modules(recipe)), design
    return [
        {name: module for name, module in everything.items() if not name.startswith(unused)},
        *({n: m for n, m in part.items() if n not in everything} for part in others),
    ]


def _shared() -> dict[str, Module]:
    """`zoo.attention` offers the built-in designs, but a run uses only those that it names."""
    designs = registry.built_in_modules()
    return closure(_ROOTS, lambda name: name in designs or _NO_PART.fullmatch(name))


def _closure(roots: Iterable[str], imported: Iterable[str] = ()) -> dict[str, Module]:
    return closure(roots, _NO_PART.fullmatch, imported)


def _designs(keys: Iterable[Key]) -> dict[str, Module]:
    """The modules behind some variants and routers."""
    roots, imported = list[str](), list[str]()
    for key in keys:
        bases = registry.find(key).__mro__
        if key not in ADDED:
            roots += [base.__module__ for base in bases]
        elif file := ADDED[key].file:
            roots += [file.stem, *(base.__module__ for base in bases)]
        else:
            roots += [base.__module__ for base in bases if importable(base)]
            imported += parcels.value(ADDED[key].cls).modules
    return _closure(roots, imported)


def _named_modules(recipe: Mapping[str, Any]) -> list[str]:
    """Of each class and function in the trainer's settings."""
    trainer = [
        value for key, value in identity.settings(recipe).items() if key.startswith("trainer.")
    ]
    names = [name.split(".") for name in re.findall(r'"(\w+(?:\.\w+)+)"', json.dumps(trainer))]
    prefixes = (".".join(parts[:end]) for parts in names for end in range(1, len(parts)))
    return list(prefixes)


def _against_release(modules: Mapping[str, Module]) -> dict[str, str]:
    released = json.loads(RELEASED.read_bytes())
    return {
        name: AS_RELEASED if released.get(name) == module.digest else module.digest
        for name, module in sorted(modules.items())
    }


def _unnamed(digests: Mapping[str, str], stems: Collection[str]) -> dict[str, str]:
    """Plugin files and their data count by content alone, so that a new name retrains nothing."""
    kept = {name: each for name, each in digests.items() if name.partition(":")[0] not in stems}
    contents = sorted(each for name, each in digests.items() if name not in kept)
    return kept | {"the plugin file": " ".join(contents)} if contents else kept


def _edits(digests: Mapping[str, str]) -> str:
    edited = [f"{name} ({digest})" for name, digest in digests.items() if digest != AS_RELEASED]
    return ", ".join(edited) or AS_RELEASED


if __name__ == "__main__":
    RELEASED.write_text(json.dumps(built_in(), indent=2) + "\n")
    keys.LISTED.write_text("".join(f"{key}\n" for key in sorted(recipe_parser().known)))
