"""Act on a module once the program has imported it, since importing it for that would take seconds."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType


def after_import(name: str, act: Callable[[ModuleType], None]) -> None:
    """Call `act` with the module, now or when it is imported. None in `sys.modules` blocks an import."""
    if (module := sys.modules.get(name)) is not None:
        act(module)
    else:
        sys.meta_path.insert(0, _Finder(name, act))


@contextmanager
def patching_once_imported(name: str, patch: Callable[[ExitStack], None]) -> Iterator[None]:
    """Call a function if the module is imported before this block ends, and undo its patches at that end."""
    is_open = True
    with ExitStack() as patches:
        after_import(name, lambda _: patch(patches) if is_open else None)
        try:
            yield
        finally:
            is_open = False


@dataclass(eq=False)
class _Finder:
    """An import hook that calls `act` on the module `name` as soon as that has been run."""

    name: str
    act: Callable[[ModuleType], None]
    is_searching: bool = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name != self.name or self.is_searching:
            return None
        # Other finders may wait for the same module, or be the only ones that know where it is.
        self.is_searching = True
        try:
            spec = find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if self in sys.meta_path:
                    sys.meta_path.remove(self)
                    self.act(module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
