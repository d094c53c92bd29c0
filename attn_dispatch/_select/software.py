"""The versions of installed packages."""

import functools
import importlib
import importlib.metadata


@functools.cache
def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        pass
    try:  # Vendors ship one module under several distribution names.
        return str(importlib.import_module(package.replace("-", "_")).__version__)
    except (ImportError, AttributeError):
        return None
