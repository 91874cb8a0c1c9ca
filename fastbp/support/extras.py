"""Importing the packages that only some features need."""

import importlib
from types import ModuleType


def import_extra(module: str, package: str, feature: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{feature} needs {package}: pip install {package}", name=error.name) from error
