"""Write a plugin package that passes its checks as it stands: `zoo new`."""

import keyword
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from string import Template

from zoo.errors import ZooError
from zoo.training.recipes import bundled, registered

_TEMPLATE = Path(__file__).with_name("template")


def write_package(name: str, folder: Path) -> None:
    if not re.fullmatch(r"[a-z](_?[a-z0-9])*", name) or keyword.iskeyword(name):
        raise ZooError(f"'{name}' must be a lower-case Python name, such as my_attention.")
    if name in registered():
        raise ZooError(f"There is already a variant called {name}. Choose another name.")
    if name in bundled():
        raise ZooError(f"There is already a recipe called {name}. Choose another name.")
    taken = find_spec(name)
    if name in sys.stdlib_module_names or (taken is not None and taken.origin is not None):
        raise ZooError(f"There is already a Python module called {name}. Choose another name.")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise ZooError(f"{folder} already exists, and is not an empty folder.")
    words = {
        "name": name,
        "Class": name.title().replace("_", ""),
        "package": name.replace("_", "-"),
    }
    try:
        for source in _TEMPLATE.rglob("*.template"):
            place = source.relative_to(_TEMPLATE).with_suffix("")
            target = folder / str(place).replace("NAME", name)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(Template(source.read_text()).substitute(words))
    except OSError as error:
        raise ZooError(f"Cannot write {folder}: {error.strerror}.") from error
