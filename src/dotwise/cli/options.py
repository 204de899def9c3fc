"""What several subcommands take."""

from enum import Enum


class Format(str, Enum):
    table = "table"
    json = "json"
