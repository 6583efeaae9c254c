"""Replaces functions of transformers' modelling files, during our own passes only."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

Function = Callable[..., Any]


class Overrides:
    def __init__(self, replacements: Mapping[str, Function]) -> None:
        """Takes a replacement for each function's name.

        A replacement is called with the arguments of `active`, the original function, and then
        the arguments of the call.
        """
        self._replacements = replacements
        self._leading: ContextVar[tuple[Any, ...] | None] = ContextVar("leading", default=None)

    def install(self, model: Any) -> set[str]:
        """Wraps the functions that the model's files have, and returns their names."""
        modules = {type(layer).__module__ for layer in model.modules()}
        files = [vars(sys.modules[module]) for module in modules]
        found = [(file, name) for file in files for name in self._replacements if name in file]
        for file, name in found:
            if not hasattr(file[name], "is_overridden"):
                file[name] = self._switch(file[name], self._replacements[name])
        return {name for _, name in found}

    @contextmanager
    def active(self, *leading: Any) -> Iterator[None]:
        """Turns the replacements on for this thread. Elsewhere the functions act as before."""
        token = self._leading.set(leading)
        try:
            yield
        finally:
            self._leading.reset(token)

    def _switch(self, original: Function, replacement: Function) -> Function:
        @wraps(original)
        def function(*arguments: Any, **options: Any) -> Any:
            if (leading := self._leading.get()) is None:
                return original(*arguments, **options)
            return replacement(*leading, original, *arguments, **options)

        vars(function)["is_overridden"] = True
        return function
