"""What several subcommands take and return."""

import sys
from enum import Enum
from typing import NoReturn

FAILED_CHECK, WRONG_CALL = 1, 2


class Format(str, Enum):
    table = "table"
    json = "json"


def wrong_call(message: str) -> NoReturn:
    """One line on standard error, and status 2."""
    print("dotwise:", *message.split(), file=sys.stderr)
    sys.exit(WRONG_CALL)
