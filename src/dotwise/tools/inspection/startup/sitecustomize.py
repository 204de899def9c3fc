"""`dotwise inspect` puts this folder on PYTHONPATH, so that the program's child processes are watched too."""

import os
import runpy
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec

_others = [each for each in sys.path if os.path.abspath(each) != os.path.dirname(__file__)]
if (_hidden := PathFinder.find_spec("sitecustomize", _others)) and _hidden.origin:
    runpy.run_path(_hidden.origin, run_name="sitecustomize")

# A child may be another Python, which lacks dotwise.
if find_spec("dotwise"):
    from dotwise.tools.inspection.watch import watch

    watch()
