"""The structure of a CSV transition list: its separator, its header and its cells, as strings."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from _csv import Reader

# The accepted headers of each column, in the form that `_normalize_header` returns.
_REQUIRED_COLUMNS = {
    "state": ("state", "idstatefrom", "statefrom", "fromstate", "from", "s"),
    "action": ("action", "idaction", "a"),
    "next_state": ("nextstate", "idstateto", "stateto", "tostate", "to", "next", "s'"),
    "probability": ("probability", "prob", "p"),
    "reward": ("reward", "r"),
}
_TERMINATED_HEADERS = ("terminated", "terminal", "terminals", "terminates", "done", "dones")
_OPTIONAL_COLUMNS = {
    "instance": ("instance", "idoutcome", "model", "idmodel"),
    "step": ("step", "h"),
    "terminated": (*_TERMINATED_HEADERS, *(f"is{header}" for header in _TERMINATED_HEADERS)),
}
_COLUMNS = _REQUIRED_COLUMNS | _OPTIONAL_COLUMNS
_COLUMN_OF_HEADER = {header: column for column, headers in _COLUMNS.items() for header in headers}
# The only columns that are skipped without `ignore_columns`: comments and row numbers.
_COMMENT_HEADER = re.compile(r"(note|comment|remark|description|explanation)s?\d*")
_ROW_NUMBER_HEADER = re.compile(r"|id|index|row|no\.?|nr\.?|unnamed:0")

_SEPARATORS = ",;\t|"
_MAX_HEADER_SEARCH_ROWS = 100
_NUMERIC_CELL = re.compile(r"[^a-z]*\d")


class CSVTable(NamedTuple):
    """The recognised columns of a file, without its empty rows."""

    cells: dict[str, list[str]]  # by canonical column name; stripped, and never empty
    line_numbers: list[int]  # of each row
    separator: str
    unknown_headers: list[str]  # of the columns that may be part of the MDP

    def make_cell_error(self, column: str, cell: str, problem: str) -> ValueError:
        """Return an error that reports `problem` at the first occurrence of `cell` in `column`."""
        line_number = self.line_numbers[self.cells[column].index(cell)]
        return ValueError(f"row {line_number}: the {column} {cell!r} {problem}")


def parse_table(text: str, ignore_columns: Iterable[str]) -> CSVTable:
    """Detect the separator and the header of a transition list, and read the rows below it.

    The header is the first row that names all required columns.

    Args:
        text: the contents of the file.
        ignore_columns: the headers of columns to skip.

    Returns:
        The table.

    Raises:
        ValueError: if there is no header, or a row is malformed.
        csv.Error: if `text` is not valid CSV.
    """
    ignored_headers = {_normalize_header(header) for header in ignore_columns}
    fewest_missing = list(_REQUIRED_COLUMNS)
    for separator in _SEPARATORS:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        title_rows: list[list[str]] = []
        for row in itertools.islice(reader, _MAX_HEADER_SEARCH_ROWS):
            columns = [_identify_column(header, ignored_headers) for header in row]
            missing = [column for column in _REQUIRED_COLUMNS if column not in columns]
            if not missing:
                _validate_title_rows(title_rows, columns, reader.line_num)
                return _read_body(reader, row, columns, ignored_headers)
            title_rows.append(row)
            fewest_missing = min(fewest_missing, missing, key=len)
    raise ValueError(
        f"there is no column for {', '.join(fewest_missing)}. The header must name "
        f"{', '.join(_REQUIRED_COLUMNS)}, separated by commas, semicolons or tabs"
    )


def _normalize_header(header: str) -> str:
    return re.sub(r"[\s_#?-]", "", header.lower())


def _identify_column(header: str, ignored_headers: set[str]) -> str | None:
    """Return the canonical name of a column, or None if it is unknown or ignored."""
    normalized_header = _normalize_header(header)
    if normalized_header in ignored_headers:
        return None
    return _COLUMN_OF_HEADER.get(normalized_header)


def _validate_title_rows(
    rows: Sequence[list[str]], columns: Sequence[str | None], header_line_number: int
) -> None:
    """Check that no row above the header is a transition, as can happen if a file is sorted."""
    for row in rows:
        cells = {column: cell.strip() for column, cell in zip(columns, row, strict=False)}
        if (
            all(cells.get(column) for column in _REQUIRED_COLUMNS)
            and _NUMERIC_CELL.match(cells["probability"])
            and _NUMERIC_CELL.match(cells["reward"])
        ):
            raise ValueError(
                f"there are transitions above the header, which is in row {header_line_number}: "
                "move the header to the top"
            )


def _read_body(
    reader: "Reader",
    headers: Sequence[str],
    columns: Sequence[str | None],
    ignored_headers: set[str],
) -> CSVTable:
    """Read the rows below the header. `columns` contains the canonical name of each header."""
    column_indices = {column: i for i, column in enumerate(columns) if column is not None}
    for column in column_indices:
        if columns.count(column) > 1:
            raise ValueError(f"the header has two columns for {column}")

    # One flat list, because the garbage collector would scan a list for each row many times.
    all_cells: list[str] = []
    line_numbers = []
    column_count = len(headers)
    state_index = column_indices["state"]
    last_index = max(column_indices.values())
    separator = reader.dialect.delimiter
    for row in reader:
        if len(row) != column_count or not row[state_index].strip():
            if _is_blank(row):
                continue
            if len(row) <= last_index or not _is_blank(row[column_count:]):
                raise _make_length_error(reader.line_num, len(row), column_count, separator)
            row = (row + [""] * column_count)[:column_count]
        all_cells += row
        line_numbers.append(reader.line_num)
    if not line_numbers:
        raise ValueError("there are no rows below the header")

    cells = {}
    unknown_headers = []
    for i, (header, name) in enumerate(zip(headers, columns, strict=True)):
        column_cells = list(map(str.strip, all_cells[i::column_count]))
        is_ignored = _normalize_header(header) in ignored_headers
        if name is not None:
            cells[name] = column_cells
        elif not is_ignored and not _is_skippable(header, i, column_cells):
            unknown_headers.append(header.strip())
    table = CSVTable(cells, line_numbers, separator, unknown_headers)
    for column, column_cells in cells.items():
        if "" in column_cells:
            raise table.make_cell_error(column, "", "is empty")
    return table


def _make_length_error(
    line_number: int, cell_count: int, column_count: int, separator: str
) -> ValueError:
    message = f"row {line_number} has {cell_count} cells, but the header has {column_count}"
    if cell_count > column_count and separator == ",":
        message += ": is a decimal comma unquoted?"
    return ValueError(message)


def _is_blank(cells: Sequence[str]) -> bool:
    return not "".join(cells).strip()


def _is_skippable(header: str, index: int, cells: Sequence[str]) -> bool:
    """Return whether an unknown column is empty, or contains comments or row ids."""
    normalized_header = _normalize_header(header)
    if not any(cells) or _COMMENT_HEADER.fullmatch(normalized_header):
        return True
    if not _ROW_NUMBER_HEADER.fullmatch(normalized_header):
        return False
    is_named = normalized_header != ""
    return len(set(cells)) == len(cells) and (is_named or index == 0)
