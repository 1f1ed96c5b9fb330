"""Loads the Python functions that a user's flags name, and describes their failures."""

import difflib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from qlora_dist.config.functions import PYTHON_CALLABLE_MARKER, FunctionSpec
from qlora_dist.errors import InputError

UserFunction = Callable[..., Any]

_PACKAGE = Path(__file__).parents[1]


class UserFunctionError(InputError):
    """A user's metric, reward or tool has failed. The run saves, and goes on once the function is corrected."""


class FunctionLoader:
    """Finds functions by their specs. A file runs once, so that its functions share its state."""

    def __init__(self, given: Mapping[str, UserFunction]) -> None:
        """`given` are those of a Python call."""
        self._given = given
        self._modules: dict[Path, ModuleType] = {}

    def load(self, spec: FunctionSpec, flag: str) -> UserFunction:
        assert spec.origin
        if spec.origin == PYTHON_CALLABLE_MARKER:
            if spec.name not in self._given:
                raise InputError(
                    f"{spec.name} was a function given to a Python call.",
                    f"Give it there again, or save it in a file and give --{flag} FILE.py:{spec.name}.",
                )
            return self._given[spec.name]
        if spec.file and not Path(spec.file).expanduser().is_file():
            raise InputError(
                f"--{flag} names {spec.file}, which is no file.", f"Check the path, from {Path.cwd()}."
            )
        if not spec.file and str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))  # As under `python -m`, which a launcher uses.
        try:
            module = self._run_file(spec.file) if spec.file else importlib.import_module(spec.origin)
            function = getattr(module, spec.name, None)
        except (Exception, SystemExit) as error:
            fix = "Correct it." if spec.file else f"Install it or, for a file, give FILE.py:{spec.name}."
            raise InputError(f"{spec.origin} can't be imported: {describe_exception(error)}", fix) from error
        if not callable(function):
            close = difflib.get_close_matches(
                spec.name, [name for name, it in vars(module).items() if callable(it)], 1
            )
            fix = f"Did you mean {close[0]}?" if close else "Give its name after the colon."
            raise InputError(f"{spec.origin} has no function {spec.name}.", fix)
        return function

    def _run_file(self, file: str) -> ModuleType:
        path = Path(file).expanduser().resolve()
        if path not in self._modules:
            # As when it is run, it may import its neighbours.
            if str(path.parent) not in sys.path:
                sys.path.append(str(path.parent))
            # Under its own name, a file such as evaluate.py would hide a library.
            spec = importlib.util.spec_from_file_location(f"_user_{len(self._modules)}_{path.stem}", path)
            assert spec
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            # Not by the loader, whose bytecode cache misses an edit of the same size within a second.
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
            self._modules[path] = module
        return self._modules[path]


def describe_exception(error: BaseException) -> str:
    """An exception of a user's code, with the last line that it came through."""
    where = "" if isinstance(error, SyntaxError) else last_user_line(error)
    return f"{type(error).__name__}: {str(error)[:500]}{where}."


def last_user_line(error: BaseException) -> str:
    """The innermost place outside this package, in brackets. Empty if there is none."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [it for it in frames if _PACKAGE not in Path(it.filename).parents and it.filename[0] != "<"]
    return f" ({Path(theirs[-1].filename).name}, line {theirs[-1].lineno})" if theirs else ""
