"""Translation of the arguments that an importer's message suggests, from Python's syntax.

An importer writes an argument as `key=value`. The value is JSON, a placeholder, or omitted.
"""

import json
import re
import shlex
from collections.abc import Collection

_STRING = r'"(?:[^"\\]|\\.)*"'
_LITERAL = rf'{_STRING}|\[(?:{_STRING}|[^]"])*\]|\{{(?:{_STRING}|[^}}"])*\}}'
# The optional comma separates two arguments of one remedy. Those within a call are not matched.
_ARGUMENT = re.compile(rf"(?<![\w(])(\w+)=(?:({_LITERAL})|(\w*))(,(?= \w+=))?")


def convert_to_options(message: str, keys: Collection[str]) -> str:
    """Rewrite each argument in `message` whose key is in `keys` as command-line options."""

    def convert_argument(match: re.Match[str]) -> str:
        key, literal, word, _ = match.groups()
        if key not in keys:
            return match[0]
        option = "--" + key.replace("_", "-")
        if literal is None:
            return option if word in ("", "True") else f"{option} {word}"
        value = json.loads(literal, strict=False)
        if key == "reward_range":
            return f"{option} {value[0]} {value[1]}"
        if isinstance(value, dict):
            value = [f"{name}={item}" for name, item in value.items()]
        items = value if isinstance(value, list) else [value]
        return " ".join(f"{option} {shlex.quote(item)}" for item in items)

    return _ARGUMENT.sub(convert_argument, message)


def convert_to_toml(message: str, keys: Collection[str]) -> str:
    """Rewrite each argument in `message` whose key is in `keys` as a key of a TOML table."""

    def convert_argument(match: re.Match[str]) -> str:
        key, literal, word, comma = match.groups()
        if word == "True":
            literal = "true"
        if key not in keys or literal is None:
            return match[0]
        literal = re.sub(rf"({_STRING})(:?)", lambda m: f"{m[1]} =" if m[2] else m[1], literal)
        return f"{key} = {literal} and" if comma else f"{key} = {literal}"

    return _ARGUMENT.sub(convert_argument, message)
