"""The `dotwise` command. Each subcommand is a module here, which is imported only when it runs.

Such a module has `parse`, which adds its options and reads them, and `main`, which returns the exit status.
"""

import io
import sys
from importlib import import_module

from dotwise import __version__
from dotwise.cli.options import Parser

COMMANDS = {
    "run": "Run a Python program with dotwise enabled, in every process that it starts.",
    "bench": "Measure the speed and error of float32 calls and programs on this machine.",
    "calibrate": "Check the kernels on this GPU, and measure the rates by which calls are routed.",
    "info": "Show this machine's devices and precision, a target's facts, or what one dot becomes.",
    "lint": "Find the calls of tl.dot that run in TF32 unasked, without running the source.",
    "inspect": "List the dots that a program compiles, or what one kernel becomes on several GPUs.",
}


def main(arguments: list[str] | None = None) -> None:
    """Run the subcommand that the first argument names, and exit with its status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    name = _read_command(arguments[:1])
    # A name may have characters that the output's encoding lacks. `run` leaves the output to its program.
    if name != "run" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    command, parser = import_module(f"dotwise.cli.{name}"), Parser(f"dotwise {name}", COMMANDS[name])
    sys.exit(command.main(command.parse(parser, arguments[1:])))


def _read_command(first: list[str]) -> str:
    """Return the subcommand that the first argument names, or print the help or the version and exit."""
    listing = "".join(f"\n  {name:<11}{summary}" for name, summary in COMMANDS.items())
    summary = "Float32 accuracy at tensor-core speed. Start with: dotwise run --report train.py"
    parser = Parser("dotwise", f"{summary}\n\ncommands:{listing}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of those, with its options")
    parser.add_argument("--version", action="version", version=f"dotwise {__version__}")
    return parser.parse_args(first or ["--help"]).command
