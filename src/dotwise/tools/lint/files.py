"""The files to check: those that are named, and the code in folders that is not excluded or ignored."""

import os
import sys
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from dotwise.tools.lint.source import NOTEBOOK_SUFFIX

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ALWAYS_EXCLUDED = (".*", "__pycache__", "_build", "dist", "node_modules", "site-packages", "venv")
KEYS = ("exclude", "extend-exclude", "strict")


class Settings(NamedTuple):
    """The settings of one pyproject.toml."""

    root: Path
    patterns: tuple[str, ...] = ()
    strict: bool = False

    def excludes(self, path: Path) -> bool:
        """Return whether a pattern matches the path's name, at any depth, or its path from the root."""
        relative = path.relative_to(self.root).as_posix()
        return any(
            fnmatch(path.name, each) or fnmatch(relative, each.removeprefix("./").lstrip("/"))
            for each in self.patterns
        )


def _spellings(pattern: str) -> list[str]:
    """Return a pattern's variants with and without each `**/`, which stands for no folder too."""
    before, stars, after = pattern.partition("**/")
    return (
        [before + each + rest for rest in _spellings(after) for each in (stars, "")] if stars else [pattern]
    )


class Finder:
    """A finder of the files to check. It raises ValueError for settings that it cannot read."""

    def __init__(self) -> None:
        self.unreadable: list[OSError] = []
        """The errors of the folders that could not be listed."""
        self.git_failure: str | None = None
        """Why git could not list the files that it ignores, which are then found along with the others."""
        self.known: dict[Path, Settings] = {}

    def find(self, paths: list[str], force_exclude: bool) -> list[str]:
        """Return the files that these paths name or hold, each once.

        `force_exclude` filters named ones too.
        """
        found: dict[str, str] = {}
        for path in paths:
            whole = Path(os.path.abspath(path))
            if not (force_exclude and any(map(self._excluded, (whole, *whole.parents[:-1])))):
                for file in self._walk(path) if whole.is_dir() else [path]:
                    found.setdefault(os.path.realpath(file), os.path.normpath(file))
        return sorted(found.values())

    def is_strict(self, path: str) -> bool:
        return self._settings(Path(os.path.abspath(path)).parent).strict

    def _walk(self, top: str) -> Iterator[str]:
        """Yield the Python files and notebooks under a folder that are neither excluded nor ignored."""
        real = Path(os.path.realpath(top))
        ignored = self._ignored(top) if any(os.path.lexists(x / ".git") for x in real.parents) else set()

        def wanted(folder: str, name: str) -> bool:
            usual, path = any(fnmatch(name, x) for x in ALWAYS_EXCLUDED), Path(os.path.abspath(folder), name)
            return not (usual or path in ignored or self._excluded(path))

        for folder, folders, names in os.walk(top, onerror=self.unreadable.append):
            if ".git" in (*folders, *names):
                ignored |= self._ignored(folder)
            folders[:] = (name for name in folders if wanted(folder, name))
            ours = (x for x in names if x.lower().endswith((".py", NOTEBOOK_SUFFIX)) and wanted(folder, x))
            files = (os.path.join(folder, name) for name in ours)
            # Reading a pipe would wait for ever. A broken link stays, to be reported.
            yield from (file for file in files if os.path.isfile(file) or not os.path.exists(file))

    def _ignored(self, folder: str) -> set[Path]:
        """Ask git which files and folders it ignores under a folder of a repository."""
        import subprocess

        options = "-z", "--others", "--ignored", "--exclude-standard", "--directory"
        # A repository's own settings could name a program for git to run as its monitor.
        command = ["git", "-c", "core.fsmonitor=false", "ls-files", *options]
        try:
            names = subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout.split(b"\0")
        except (OSError, subprocess.CalledProcessError) as error:
            cause = os.fsdecode(getattr(error, "stderr", b"")).partition("\n")[0] or error
            self.git_failure = f"cannot ask git which files it ignores in {folder} ({cause})"
            return set()
        return {Path(os.path.abspath(folder), os.fsdecode(name)) for name in names[:-1]}

    def _excluded(self, path: Path) -> bool:
        return self._settings(path.parent).excludes(path)

    def _settings(self, folder: Path) -> Settings:
        """Return the settings of the nearest pyproject.toml that has a table of ours."""
        if folder not in self.known:
            own = _read_settings(folder / "pyproject.toml")
            self.known[folder] = own or (
                Settings(folder) if folder == folder.parent else self._settings(folder.parent)
            )
        return self.known[folder]


def _read_settings(file: Path) -> Settings | None:
    """Return the settings in a `pyproject.toml`, or None if it has no table for dotwise."""
    try:
        text = file.read_text(encoding="utf-8-sig") if os.path.isfile(file) else ""
        tools = tomllib.loads(text).get("tool", {}) if "dotwise" in text else {}
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"cannot read {file}: {error}") from None
    if not isinstance(tools, dict):
        raise ValueError(f"in {file}, tool must be a table")
    if (table := tools.get("dotwise")) is None:
        return None
    lint = table.pop("lint", {}) if isinstance(table, dict) else None
    if not isinstance(lint, dict):
        raise ValueError(f"in {file}, tool.dotwise and tool.dotwise.lint must be tables")
    patterns: list[str] = []
    if not isinstance(strict := lint.pop("strict", table.pop("strict", False)), bool):
        raise ValueError(f"in {file}, strict must be true or false, not {strict!r}")
    for key, value in (*table.items(), *lint.items()):
        if key not in KEYS:
            raise ValueError(f"in {file}, dotwise has no setting {key!r}; use {', '.join(KEYS)}")
        if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
            raise ValueError(f"in {file}, {key} must be a list of patterns, not {value!r}")
        patterns += (spelling for each in value for spelling in _spellings(each.rstrip("/")))
    return Settings(file.parent, tuple(patterns), strict)
