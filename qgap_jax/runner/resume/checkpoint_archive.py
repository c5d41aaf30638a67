"""One checkpoint file: an uncompressed zip archive of a JSON header and named NumPy arrays."""

import contextlib
import errno
import io
import json
import math
import struct
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qgap_jax.utils import atomic_io

type Header = dict[str, Any]  # JSON values
type NamedArray = tuple[str, list[np.ndarray]]  # a name, and the array's parts along its first axis
type ArrayFilter = Callable[[Header, str], bool]  # whether to read the array with that name

_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field
_SIGNATURE_BYTES = 256  # include the first member's name and the start of its JSON


class Checkpoint(NamedTuple):
    """The contents of a checkpoint file: its header, and its arrays by name."""

    header: Header
    arrays: dict[str, np.ndarray]


class DamagedCheckpointError(Exception):
    """The file can be read, but its contents are not a valid checkpoint."""


def write_archive(path: Path, header: Header, arrays: Iterable[NamedArray]) -> None:
    """Write a checkpoint, and wait until it is on the disk.

    Args:
        path: the file to create or overwrite.
        header: JSON values, to which the format version is added.
        arrays: each array's name, and its parts along the first axis.
    """
    header_json = json.dumps({"format_version": atomic_io.FORMAT_VERSION, **header})
    with zipfile.ZipFile(path, "w") as archive:
        _write_array(archive, "header", [np.frombuffer(header_json.encode(), np.uint8)])
        for name, parts in arrays:
            _write_array(archive, name, parts)
    atomic_io.fsync_file(path)


def read_archive(path: Path, should_read: ArrayFilter = lambda header, name: True) -> Checkpoint:
    """Read a checkpoint, and verify its structure and checksums.

    Args:
        path: the file.
        should_read: selects the arrays, by default all.

    Returns:
        The header, and the arrays by name.

    Raises:
        DamagedCheckpointError: if the contents are invalid.
        OSError: if the file cannot be read, which says nothing about its contents.
    """
    with _open_checkpoint(path) as file, zipfile.ZipFile(file) as archive:
        _check_zip_directory(archive, file)
        header = json.loads(_read_array(archive, archive.getinfo("header.npy")).tobytes())
        if not isinstance(header, dict) or not {"format_version", "experiment"} <= header.keys():
            raise ValueError("its header lacks format_version or experiment")
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        arrays = {
            name: _read_array(archive, member)
            for name, member in members.items()
            if should_read(header, name)
        }
    atomic_io.check_format_version(header["format_version"], path)
    return Checkpoint(header, arrays)


def has_checkpoint_signature(path: Path) -> bool:
    """Return whether a damaged file was a checkpoint, rather than another program's file."""
    with path.open("rb") as file:
        prefix = file.read(_SIGNATURE_BYTES)
    return not prefix or (b"header.npy" in prefix and b'{"format_version"' in prefix)


class _ErrorRecordingReader(io.BufferedReader):
    """Records I/O errors, some of which `zipfile` would report as an invalid archive."""

    io_error: OSError | None = None

    def read(self, size: int | None = -1, /) -> bytes:
        try:
            return super().read(size)
        except OSError as error:
            self.io_error = error
            raise

    def seek(self, offset: int, whence: int = 0, /) -> int:
        try:
            return super().seek(offset, whence)
        except OSError as error:
            if error.errno != errno.EINVAL:  # an invalid offset comes from the contents
                self.io_error = error
            raise


@contextlib.contextmanager
def _open_checkpoint(path: Path) -> Iterator[io.BufferedReader]:
    """Open a file for parsing. Errors other than of I/O or memory count as damage."""
    with _ErrorRecordingReader(path.open("rb", buffering=0)) as file:
        try:
            yield file
        except MemoryError:
            raise
        except Exception as error:
            if file.io_error:
                raise OSError(file.io_error.errno, file.io_error.strerror, str(path)) from error
            raise DamagedCheckpointError(str(error)) from error


def _check_zip_directory(archive: zipfile.ZipFile, file: io.BufferedReader) -> None:
    """Check the zip directory, which has no checksum: a wrong length or name can hide members."""
    offset = 0
    for member in archive.infolist():
        if member.header_offset != offset:
            raise ValueError(f"the zip directory has a wrong offset for {member.filename!r}")
        file.seek(offset)
        name_size, extra_size = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        if file.read(name_size) != member.orig_filename.encode():
            raise ValueError(f"the zip directory has a wrong name, {member.filename!r}")
        offset += _LOCAL_HEADER.size + name_size + extra_size + member.compress_size
    if offset != archive.start_dir:
        raise ValueError("the zip directory does not list every array")


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    """Read an array without a second copy. Reading its last byte verifies the checksum."""
    with archive.open(member) as file:
        np.lib.format.read_magic(file)
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        if file.tell() + math.prod(shape) * dtype.itemsize != member.file_size:
            raise ValueError(f"{member.filename} has a wrong shape, {shape}")
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)


def _write_array(archive: zipfile.ZipFile, name: str, parts: list[np.ndarray]) -> None:
    """Write an array part by part, since concatenating would copy the states of all lanes."""
    shape = (sum(map(len, parts)), *parts[0].shape[1:])
    header = {"descr": parts[0].dtype.str, "fortran_order": False, "shape": shape}
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        np.lib.format.write_array_header_1_0(member, header)
        for part in parts:
            member.write(part.ravel().view(np.uint8).data)
