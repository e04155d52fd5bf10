"""Find which compiler or headers are missing for Triton and torch.compile, which build C code."""

import os
import shutil
import sys
import sysconfig
from importlib import metadata
from pathlib import Path


def missing_for_triton() -> str | None:
    """What Triton lacks to build its C launcher, or None. torch.compile on a GPU needs the same."""
    if not any(metadata.distributions(name="triton")):
        return "Triton"
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return "a C compiler"
    return _missing_headers("C_INCLUDE_PATH")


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
