"""Run a script or a module as Python would. Nothing here imports torch."""

import builtins
import os
import runpy
import sys
import zipfile
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, TracebackType

INTERRUPTED = 130


def run_program(name: str, arguments: list[str], is_module: bool) -> str | int | None:
    """Returns what to pass to `sys.exit`. An exception is printed as Python prints it."""
    sys.argv = [name, *arguments]
    try:
        if is_module:
            _put_first(os.getcwd())
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        elif os.path.isdir(name) or zipfile.is_zipfile(name):
            runpy.run_path(name, run_name="__main__")
        else:
            _run_script(os.path.abspath(name))
    except SystemExit as exit:
        return exit.code
    except BaseException as error:
        traceback = _without_our_frames(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        return INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    return 0


def after_import(name: str, action: Callable[[], None]) -> None:
    """So that the program can still set the environment variables that the module reads when it loads."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Trap(name, action))


class _Trap(MetaPathFinder):
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self.name, self.action, self.searching = name, action, False

    def find_spec(self, name: str, path: Sequence[str] | None, _: object = None) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec = find_spec(name)
        finally:
            self.searching = False
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_act(module: ModuleType) -> None:
                load(module)
                if self in sys.meta_path:
                    sys.meta_path.remove(self)
                    self.action()

            spec.loader.exec_module = load_and_act  # type: ignore[method-assign]
        return spec


def _run_script(path: str) -> None:
    """It stays `__main__` to the end, for its threads and exit handlers, which runpy would not let it."""
    _put_first(os.path.dirname(os.path.realpath(path)))
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__file__=path, __loader__=SourceFileLoader("__main__", path), __builtins__=builtins)
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))


def _put_first(folder: str) -> None:
    """In place of the entry that Python made for our own command."""
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = folder


def _without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    while traceback and traceback.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        traceback = traceback.tb_next
    return traceback
