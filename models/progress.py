"""How long jobs report their progress."""

from collections.abc import Callable, Iterable
from typing import Any

# Takes the items, a label and their number. Yields the same items.
Progress = Callable[[Iterable[Any], str, int], Iterable[Any]]
