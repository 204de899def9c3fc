"""`dotwise run` and `dotwise inspect` put this folder on PYTHONPATH, to reach every process of a program.

Whatever this imported would hide a module of the same name beside the program. So it imports only what
Python has loaded already, and loads dotwise after PyTorch or Triton, which the program may set up first.
"""

import os
import sys

_STARTS = {
    "DOTWISE_RUN": ("torch", "dotwise.tools.run.start"),
    "DOTWISE_INSPECT_FOLDER": ("triton", "dotwise.tools.inspection.watch"),
    "DOTWISE_INSPECT_TARGET": ("torch", "dotwise.tools.inspection.early"),
}
"""The import to wait for, and the module whose `start` to call then, for each variable of the environment."""

_VARIABLES = {name: value for name, value in os.environ.items() if name.startswith("DOTWISE_")}
"""dotwise's environment variables, read at start-up since the program may clear them later."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _Trap:
    """An import finder that calls the `start` of `starter` as soon as the module `name` has been loaded."""

    def __init__(self, name: str, starter: str) -> None:
        self.name, self.starter = name, starter

    def find_spec(self, name: str, *rest: "Any") -> "Any":
        if name != self.name or (spec := _find(name, *rest)) is None or spec.loader is None:
            return None
        load = spec.loader.exec_module

        def load_and_start(module: object) -> None:
            load(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                self.start()

        spec.loader.exec_module = load_and_start
        return spec

    def start(self) -> None:
        # A child may be another Python, which lacks dotwise.
        if _find("dotwise", None):
            __import__(self.starter, fromlist=["start"]).start(_VARIABLES)


def _find(name: str, *rest: "Any") -> "Any":
    """Return a module's spec from the other finders, or None."""
    others = (each for each in sys.meta_path if not isinstance(each, _Trap) and hasattr(each, "find_spec"))
    return next(filter(None, (each.find_spec(name, *rest) for each in others)), None)


sys.path[:] = [each for each in sys.path if os.path.abspath(each) != os.path.dirname(__file__)]
try:
    if _find(__name__, None):
        # The installation's own, which this one hides. Python reports any error in it, and goes on.
        del sys.modules[__name__]
        __import__(__name__)
finally:
    for _trap in (_Trap(*names) for variable, names in _STARTS.items() if variable in _VARIABLES):
        if _trap.name in sys.modules:
            _trap.start()
        else:
            sys.meta_path.insert(0, _trap)
