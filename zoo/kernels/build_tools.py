"""What Triton and torch.compile lack here. Both build Python extension modules as they run."""

import os
import shutil
import sys
import sysconfig
from importlib import metadata
from pathlib import Path


def missing_for_triton() -> str | None:
    """Its launcher is written in C. On a GPU, torch.compile needs the same."""
    if not any(metadata.distributions(name="triton")):
        return "Triton"
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return (
        _missing_headers("C_INCLUDE_PATH") if any(map(shutil.which, compilers)) else "a C compiler"
    )


def missing_for_cpu_compile() -> str | None:
    default = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    if not shutil.which(os.getenv("CXX", default)):
        return "a C++ compiler"
    return _missing_headers("CPLUS_INCLUDE_PATH")


def _missing_headers(language_variable: str) -> str | None:
    # Debian's default scheme points to /usr/local, so both libraries look under the plain prefix.
    folders = [sysconfig.get_path("include"), sysconfig.get_path("include", "posix_prefix")]
    if sys.platform == "darwin":  # a framework build
        folders.append(str(Path(sysconfig.get_path("stdlib")).parents[1] / "Headers"))
    for variable in "CPATH", language_variable:  # which the compiler itself searches
        folders += filter(None, os.getenv(variable, "").split(os.pathsep))
    if any(Path(folder, "Python.h").exists() for folder in folders):
        return None
    return f"Python.h (python{sysconfig.get_python_version()}-dev on Debian and Ubuntu)"
