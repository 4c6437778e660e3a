"""Finds the heads, backbones, detectors and runners. Each lives in a file that has its name."""

import importlib
import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any


def file_names(package: str) -> list[str]:
    """The files of a package that may hold a member. This imports none of them."""
    modules = pkgutil.iter_modules(importlib.import_module(package).__path__)
    return [module.name for module in modules if module.name != "base"]


class Members[T](Mapping[str, T]):
    """The classes of one package, by name: `package/x.py` holds the class whose `name` is "x".

    Looking up a name imports only that file.
    """

    def __init__(self, package: str) -> None:
        self._package = package

    def __getitem__(self, name: str) -> T:
        # The name may come from a stored model, so it must not reach any other module.
        if name in file_names(self._package):
            module = importlib.import_module(f"{self._package}.{name}")
            classes: list[Any] = [item for item in vars(module).values() if isinstance(item, type)]
            for member in classes:
                if vars(member).get("name") == name:
                    return member
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return (name for name in file_names(self._package) if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)
