"""A damaged checkpoint gives correct data or the older checkpoint. An I/O error is raised."""

import errno
import io
import itertools
import os
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT

from qgap_jax.runner.resume.checkpoint_directory import CheckpointDirectory, read_newest_header

pytestmark = pytest.mark.filterwarnings("ignore:.*is damaged")

NEWEST_NAME = "checkpoint-00000002.npz"
OLDER_HEADER = {"experiment": "older"}


def write_checkpoints(directory):
    files = CheckpointDirectory(directory)
    files.write(OLDER_HEADER, [])
    # The names differ in one bit, so a flip can make them equal.
    arrays = [("0/lanes", [np.arange(3)]), ("1/lanes", [np.arange(3, 6)])]
    files.write({"experiment": "newest"}, arrays)
    return (directory / NEWEST_NAME).read_bytes()


def read_stored_checkpoint(format_version):
    if format_version == 1:
        return (ROOT / "tests/data/v1/checkpoints/checkpoint-00000001.npz").read_bytes()
    with tarfile.open(ROOT / "tests/data/v2/stored.tar.xz") as archive:
        return archive.extractfile("./robot-checkpoint/checkpoint-00000001.npz").read()


def read_newest(directory):
    header, arrays = CheckpointDirectory(directory).read(bool)
    return header, {
        name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()
    }


def flip_bit(content, bit_index):
    damaged = bytearray(content)
    damaged[bit_index // 8] ^= 1 << bit_index % 8
    return damaged


def get_directory_offset(content):
    return zipfile.ZipFile(io.BytesIO(content)).start_dir


def check_damage(directory, content, bit_indices, lengths):
    path = directory / NEWEST_NAME
    path.unlink()
    older = read_newest(directory)
    path.write_bytes(content)
    newest = read_newest(directory)
    assert newest != older
    flipped = ((f"bit {i}", flip_bit(content, i)) for i in bit_indices)
    truncated = ((f"length {length}", content[:length]) for length in lengths)
    with path.open("r+b", buffering=0) as file:
        for description, damaged in itertools.chain(flipped, truncated):
            os.pwrite(file.fileno(), damaged, 0)
            file.truncate(len(damaged))
            assert read_newest(directory) in (newest, older), description
            assert read_newest_header(directory) in (newest[0], older[0]), description


def test_bit_flips_and_truncation_never_give_wrong_data(tmp_path):
    content = write_checkpoints(tmp_path)
    first_bit = 8 * get_directory_offset(content)
    bit_indices = [*range(first_bit, 8 * len(content)), *range(0, first_bit, 23)]
    check_damage(tmp_path, content, bit_indices, range(0, len(content), 13))


@pytest.mark.parametrize("format_version", [1, 2])
def test_damage_to_older_formats_never_gives_wrong_data(format_version, tmp_path):
    write_checkpoints(tmp_path)
    content = read_stored_checkpoint(format_version)
    generator = np.random.default_rng(0)
    comment_length_offset = content.rindex(b"PK\1\2", 0, content.rindex(b"PK\1\2")) + 33
    bit_indices = [
        8 * comment_length_offset,  # hides the last array
        *range(8 * (len(content) - 6), 8 * (len(content) - 2)),  # the directory's offset
        *generator.integers(8 * get_directory_offset(content), 8 * len(content), 20).tolist(),
        *generator.integers(8 * len(content), size=10).tolist(),
    ]
    check_damage(tmp_path, content, bit_indices, generator.integers(len(content), size=10))


@pytest.mark.parametrize("operation", ["open", "readinto", "seek"])
@pytest.mark.parametrize("code", [errno.EIO, errno.EACCES])
def test_an_io_error_is_raised_and_no_checkpoint_is_overwritten(
    operation, code, tmp_path, monkeypatch
):
    def raise_io_error(*_):
        raise OSError(code, os.strerror(code))

    def open_failing(path, *arguments, open_file=Path.open, **options):
        if path.name != NEWEST_NAME:
            return open_file(path, *arguments, **options)
        if operation == "open":
            raise_io_error()
        return type("FailingFile", (io.FileIO,), {operation: raise_io_error})(path)

    content = write_checkpoints(tmp_path)
    files = CheckpointDirectory(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_failing)
        with pytest.raises(OSError, match=os.strerror(code)):
            files.read(bool)
    files.write(OLDER_HEADER, [])
    assert (tmp_path / NEWEST_NAME).read_bytes() == content
