"""Transposes between vectors and memory.

A *column* is a vector that contains the same word of several visits. A *run* is 1, 2 or 4 words
that are adjacent in memory, and belong to one visit. Loading each visit's run with one instruction
and transposing is several times faster than the processor's gather and scatter instructions.
"""

from collections.abc import Iterable, Iterator, Sequence

from qgap_jax.compiler.llvm.ir_builder import IRBuilder, Value
from qgap_jax.compiler.llvm.layout import WORD_BYTES


def group_into_runs(displacements: Iterable[int], *, allow_gaps: bool) -> Iterator[range]:
    """Cover words with runs.

    Args:
        displacements: the byte offsets of the words.
        allow_gaps: whether a run may also include words that are not in `displacements`.

    Yields:
        The byte offsets of the words of each run.
    """
    remaining = sorted(set(displacements))
    while remaining:
        longest_run = range(remaining[0], remaining[0] + 4 * WORD_BYTES, WORD_BYTES)
        covered = [displacement for displacement in remaining[:4] if displacement in longest_run]
        if len(covered) == 4 or (allow_gaps and covered[-1] >= longest_run[2]):
            run = longest_run
        elif longest_run[1] in covered:
            run = longest_run[:2]
        else:
            run = longest_run[:1]
        remaining = [displacement for displacement in remaining if displacement not in run]
        yield run


def load_columns(builder: IRBuilder, addresses: Sequence[Value], word_count: int) -> list[Value]:
    """Load a run of `word_count` words from each of `addresses`, and return that many columns."""
    runs = [builder.emit_load(address, "double", word_count) for address in addresses]
    if word_count == 1:
        return [builder.emit_concatenate(runs)]
    if word_count == 2:
        return _transpose_alternate_runs(builder, runs)
    middle = len(runs) // 2
    low_even, low_odd = _transpose_alternate_runs(builder, runs[:middle])
    high_even, high_odd = _transpose_alternate_runs(builder, runs[middle:])
    column_0, column_2 = _deinterleave_pairs(builder, low_even, high_even)
    column_1, column_3 = _deinterleave_pairs(builder, low_odd, high_odd)
    return [column_0, column_1, column_2, column_3]


def store_columns(builder: IRBuilder, addresses: Sequence[Value], columns: Sequence[Value]) -> None:
    """Store the 1, 2 or 4 `columns` as one run at each of `addresses`."""
    word_count = len(columns)
    width = len(addresses)
    if word_count == 1:
        runs = [builder.emit_extract(columns[0], i) for i in range(width)]
    else:
        vector_pairs = [(columns[0], columns[1])]
        if word_count == 4:
            even_words = _interleave_pairs(builder, columns[0], columns[2])
            odd_words = _interleave_pairs(builder, columns[1], columns[3])
            vector_pairs = list(zip(even_words, odd_words, strict=True))
        runs = []
        for x, y in vector_pairs:
            even_runs, odd_runs = _transpose_blocks(builder, x, y)
            for start in range(0, width, word_count):
                runs.append(builder.emit_extract(even_runs, start, word_count))
                runs.append(builder.emit_extract(odd_runs, start, word_count))
    for address, run in zip(addresses, runs, strict=True):
        builder.emit_store(address, run)


def _transpose_alternate_runs(builder: IRBuilder, runs: Sequence[Value]) -> list[Value]:
    """Return a vector of the even words of `runs`, and one of their odd words."""
    even_runs = builder.emit_concatenate(runs[::2])
    odd_runs = builder.emit_concatenate(runs[1::2])
    return _transpose_blocks(builder, even_runs, odd_runs)


def _transpose_blocks(builder: IRBuilder, x: Value, y: Value) -> list[Value]:
    """Transpose each 2 x 2 block of the matrix whose rows are `x` and `y`."""
    even_indices = [row_start + i for i in range(0, x.width, 2) for row_start in (0, x.width)]
    odd_indices = [index + 1 for index in even_indices]
    return [builder.emit_shuffle(x, y, even_indices), builder.emit_shuffle(x, y, odd_indices)]


def _deinterleave_pairs(builder: IRBuilder, x: Value, y: Value) -> list[Value]:
    """Return the even pairs of words in the concatenation of `x` and `y`, and the odd pairs."""
    even_indices = [i for i in range(2 * x.width) if i // 2 % 2 == 0]
    odd_indices = [index + 2 for index in even_indices]
    return [builder.emit_shuffle(x, y, even_indices), builder.emit_shuffle(x, y, odd_indices)]


def _interleave_pairs(builder: IRBuilder, x: Value, y: Value) -> list[Value]:
    """Invert `_deinterleave_pairs`."""
    indices = []
    for i in range(0, x.width, 2):
        indices += [i, i + 1, x.width + i, x.width + i + 1]
    first_half = builder.emit_shuffle(x, y, indices[: x.width])
    second_half = builder.emit_shuffle(x, y, indices[x.width :])
    return [first_half, second_half]
