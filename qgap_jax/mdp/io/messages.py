"""The form in which an importer's error message suggests an argument."""

import json


def format_argument(key: str, value: object) -> str:
    """Return `key=value`, with a JSON value: valid Python, which the command can translate."""
    return f"{key}={json.dumps(value, ensure_ascii=False)}"
