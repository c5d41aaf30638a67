"""A command's output directory, in which it replaces or removes only files that it wrote.

    with OutputDirectory.open(path) as directory:
        directory.reserve_outputs("my experiment", ["summary.csv", "figure-*.png"])
        ...  # the computation
        directory.write_files({"summary.csv": b"..."})
        directory.remove_stale_files()

The directory's *manifest* has one line of JSON for each file written, with its checksum. The line
is synced to disk before the file is renamed into place, so if the process is killed, the manifest
identifies both the old and the new version.

Version 0.1.0 wrote no manifest, so its files may contain a user's edits. These *inherited* files
are moved to a backup directory instead of being replaced or removed.
"""

import contextlib
import fnmatch
import hashlib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Self, TypedDict

from qgap_jax.utils import atomic_io, locking

MANIFEST_FILENAME = "qgap-manifest.jsonl"
_BACKUP_DIRECTORY = "from-0.1.0"


class _ManifestEntry(TypedDict, total=False):
    """One line of the manifest. It describes the format, the experiment, or one file."""

    format_version: int
    experiment: str
    file: str
    sha256: str | None  # None if the file was removed
    inherited: bool


class OutputDirectory:
    """An output directory and its manifest.

    File names are POSIX paths relative to the directory, and patterns are glob patterns.

    Attributes:
        path: the directory.
        experiment: the name of the experiment that owns the files; None without a manifest.
        exit_stack: callbacks that `open` runs before it releases the lock.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.experiment: str | None = None
        self.exit_stack = contextlib.ExitStack()
        # By file name and checksum: whether that version of the file is inherited.
        self._file_versions: dict[str, dict[str, bool]] = {}
        self._reserved_patterns: list[str] = []
        self._current_files: set[str] = set()  # written or kept by this command
        self._read_manifest()

    @classmethod
    @contextlib.contextmanager
    def open(cls, path: Path) -> Iterator[Self]:
        """Lock the directory `path` for this writer, and yield it."""
        with locking.lock_directory(path):
            directory = cls(path)
            with directory.exit_stack:
                yield directory

    def list_files(self) -> list[str]:
        """List the existing files that a command wrote, including those modified since."""
        return [name for name in self._file_versions if os.path.lexists(self.path / name)]

    def reserve_outputs(
        self,
        experiment: str,
        patterns: Iterable[str],
        *,
        extends: bool = False,
        keep: Iterable[str] = (),
        inherit: Iterable[str] = (),
    ) -> None:
        """Check that the command can write its files, and remove stale ones, without data loss.

        Call this before any long computation.

        Args:
            experiment: the experiment's name, which is stored in the manifest.
            patterns: patterns that match every file that the command may write.
            extends: whether the caller has verified that `experiment` continues the directory's
                experiment, although their names differ.
            keep: files of previous commands that this one leaves unchanged.
            inherit: patterns of the files that version 0.1.0 wrote here.

        Raises:
            ValueError: the directory has another experiment's files, or a file that would be
                replaced or removed was created or modified by someone else.
        """
        if self.experiment not in (None, experiment) and self.list_files() and not extends:
            raise ValueError(
                f"{self.path} contains the files of {self.experiment}. Choose another directory "
                "with --out"
            )
        self._reserved_patterns = list(patterns)
        self._current_files = set(keep)

        inherited_entries = self._make_inherited_entries(inherit)
        affected_files = self._glob_files(self._reserved_patterns) | set(self.list_files())
        affected_files -= self._current_files
        affected_files -= {entry["file"] for entry in inherited_entries}
        for name in sorted(affected_files):
            self._verify_file(name)

        if self.experiment != experiment:
            self._append_to_manifest(*inherited_entries, {"experiment": experiment})
        self._remove_temporary_files()
        locking.check_ownership(self.path)

    def write_files(self, files: Mapping[str, bytes]) -> None:
        """Write `files`, a mapping from name to content."""
        for name, content in files.items():
            with self.write_atomically(name) as temporary_path:
                temporary_path.write_bytes(content)

    @contextlib.contextmanager
    def write_atomically(self, name: str) -> Iterator[Path]:
        """Yield a temporary path, which replaces a file when the context exits.

        Args:
            name: the file. It must match a pattern passed to `reserve_outputs`.

        Raises:
            ValueError: someone else created or modified the file.
        """
        is_reserved = any(fnmatch.fnmatch(name, pattern) for pattern in self._reserved_patterns)
        assert is_reserved, f"{name} matches no pattern passed to reserve_outputs"
        with atomic_io.write_atomically(self.path / name) as temporary_path:
            yield temporary_path
            # Verify again, because a user may have edited the file during the run.
            is_inherited = self._verify_file(name)
            if is_inherited:
                self._move_to_backup(name)
            self._append_to_manifest({"file": name, "sha256": _compute_checksum(temporary_path)})
        self._current_files.add(name)

    def rename_file(self, old_name: str, new_name: str) -> None:
        """Rename the unmodified file `old_name` to `new_name`, and update the manifest."""
        checksum = _compute_checksum(self.path / old_name)
        is_inherited = self._verify_file(old_name)
        self._append_to_manifest({"file": new_name, "sha256": checksum, "inherited": is_inherited})
        locking.check_ownership(self.path)
        (self.path / old_name).rename(self.path / new_name)
        self._append_to_manifest({"file": old_name, "sha256": None})

    def remove_stale_files(self, patterns: Iterable[str] | None = None) -> None:
        """Remove the files of previous commands that this one has neither written nor kept.

        Args:
            patterns: if not None, remove only the files that match one of these.

        Raises:
            ValueError: someone else modified a stale file.
        """
        stale_files = set(self.list_files()) - self._current_files
        if patterns is not None:
            stale_files &= self._glob_files(patterns)
        for name in sorted(stale_files):
            is_inherited = self._verify_file(name)
            if is_inherited:
                self._move_to_backup(name)
            else:
                self._remove_file(name)
            self._append_to_manifest({"file": name, "sha256": None})
            with contextlib.suppress(OSError):  # raised unless the subdirectory is empty
                (self.path / name).parent.rmdir()

    def _glob_files(self, patterns: Iterable[str]) -> set[str]:
        paths = (path for pattern in patterns for path in self.path.glob(pattern))
        return {path.relative_to(self.path).as_posix() for path in paths}

    def _make_inherited_entries(self, patterns: Iterable[str]) -> list[_ManifestEntry]:
        entries: list[_ManifestEntry] = []
        for name in self._glob_files(patterns):
            if checksum := _compute_checksum(self.path / name):
                entries.append({"file": name, "sha256": checksum, "inherited": True})
        return entries

    def _verify_file(self, name: str) -> bool:
        """Check that a file is absent or matches the manifest, and return whether it is inherited.

        Raises:
            ValueError: someone else created or modified the file.
        """
        path = self.path / name
        if not os.path.lexists(path):
            return False
        versions = self._file_versions.get(name, {})
        checksum = _compute_checksum(path)
        if checksum in versions:
            return versions[checksum]
        locking.check_ownership(self.path)  # a process that took over the lock may have written it
        reason = (
            "has changed since qgap wrote it" if versions else "was not written by this command"
        )
        raise ValueError(
            f"{path} {reason}, and would be lost. Move it, or choose another directory with --out"
        )

    def _remove_file(self, name: str) -> None:
        locking.check_ownership(self.path)
        (self.path / name).unlink()

    def _remove_temporary_files(self) -> None:
        """Remove the partial files that a killed command left in `write_atomically`."""
        for pattern in map(Path, self._reserved_patterns):
            temporary_name = f".{pattern.name}.????????{atomic_io.TEMPORARY_SUFFIX}"
            for name in self._glob_files([pattern.with_name(temporary_name).as_posix()]):
                self._remove_file(name)

    def _move_to_backup(self, name: str) -> None:
        backup_directory = self.path / _BACKUP_DIRECTORY
        if not backup_directory.exists():
            print(f"The files of qgap_jax 0.1.0 are moved to {backup_directory}", file=sys.stderr)
        while os.path.lexists(backup_directory / name):  # never replace an existing backup
            backup_directory /= _BACKUP_DIRECTORY
        locking.check_ownership(self.path)
        (backup_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).rename(backup_directory / name)

    def _read_manifest(self) -> None:
        try:
            lines = (self.path / MANIFEST_FILENAME).read_bytes().splitlines()
        except FileNotFoundError:
            return
        for line in lines:
            try:
                entry = json.loads(line)
            except (json.JSONDecodeError, UnicodeError):
                continue  # truncated when a command was killed
            self._apply_entry(entry)

    def _append_to_manifest(self, *entries: _ManifestEntry) -> None:
        locking.check_ownership(self.path)
        manifest_path = self.path / MANIFEST_FILENAME
        with manifest_path.open("a", encoding="utf-8") as file:
            if file.tell() == 0:
                file.write(json.dumps({"format_version": atomic_io.FORMAT_VERSION}))
            # The newline comes first, to separate the entry from a truncated last line.
            file.writelines("\n" + json.dumps(entry) for entry in entries)
        atomic_io.fsync_file(manifest_path)
        for entry in entries:
            self._apply_entry(entry)

    def _apply_entry(self, entry: _ManifestEntry) -> None:
        """Update the in-memory state with one line of the manifest."""
        format_version = entry.get("format_version", 0)
        atomic_io.check_format_version(format_version, self.path / MANIFEST_FILENAME)
        self.experiment = entry.get("experiment", self.experiment)
        name = entry.get("file")
        if name is None:
            return
        if Path(name).is_absolute() or ".." in Path(name).parts:
            return  # a manifest must not cause the removal of files outside the directory
        if entry["sha256"] is None:
            self._file_versions.pop(name, None)
        else:
            versions = self._file_versions.setdefault(name, {})
            versions[entry["sha256"]] = entry.get("inherited", False)


def _compute_checksum(path: Path) -> str:
    """Return a file's SHA-256, or "" for a symlink or directory, which no command writes."""
    if path.is_symlink() or not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
