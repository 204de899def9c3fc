"""What several subcommands take and return."""

from enum import Enum

FAILED_CHECK, WRONG_CALL = 1, 2


class Format(str, Enum):
    table = "table"
    json = "json"
