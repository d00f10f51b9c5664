"""The message definitions of a bag's topics, checked before rosbags makes code of them.

rosbags writes Python source from a definition and executes it, and pastes the names of types and
fields into that source as they are. Its `AnyReader` does so for every type on opening a bag, and
relies on its parsers alone. Here only the chosen topics' types get that far, without their
constants, and only if their names are those that ROS allows.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, get_types_from_idl, get_types_from_msg, get_typestore

Definitions = dict[str, list[tuple[str, Any]]]  # each type's fields, as rosbags describes them

_LONGEST_TEXT = 2**20  # characters
_MOST_FIELDS, _DEEPEST = 100_000, 32  # of a message, with those of the messages in it
_NAME = re.compile(r"[A-Za-z]\w*", re.ASCII)
_TYPE = re.compile(r"[A-Za-z]\w*(/[A-Za-z]\w*)+", re.ASCII)
_PRIMITIVE = re.compile(r"bool|byte|char|string|u?int(8|16|32|64)|float(32|64)")
_IDL_HEADING = re.compile(r"^={80}\nIDL: .*\n", re.MULTILINE)


# What an IDL parser does not compute with: text in quotes, and comments.
_IDL_PROSE = re.compile(r'"(?:[^"\\]|\\.)*+"?|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)


class UnreadableTopic(ValueError):
    def __init__(self, topic: "Topic", cause: str) -> None:
        super().__init__(f"{topic.name}, of the type {topic.type}, cannot be read: {cause}")
        self.cause = cause


@dataclass(frozen=True)
class Topic:
    name: str
    type: str
    text: str  # its definition, if the bag has it
    count: int  # of messages

    @property
    def definitions(self) -> Definitions:
        try:
            return _definitions(self.type, self.text)
        except ValueError as error:
            raise UnreadableTopic(self, str(error)) from None

    def decoder(self) -> Callable[[bytes, str], Any]:
        """From a message's bytes and type to its object."""
        return _typestore(self.type, self.text).deserialize_cdr


@functools.lru_cache(maxsize=256)  # the bags of a dataset repeat their definitions
def _typestore(message_type: str, text: str) -> Any:
    store = get_typestore(Stores.EMPTY)
    store.register({name: ([], each) for name, each in _definitions(message_type, text).items()})
    return store


@functools.lru_cache(maxsize=256)
def _definitions(message_type: str, text: str) -> Definitions:
    """The type and those in it, if they are safe."""
    known = _parse(message_type, text) if text else _standard_types()
    definitions: Definitions = {}
    sizes: dict[str, int] = {}

    def visit(name: str, depth: int) -> int:
        """Checks a type, and counts its fields. rosbags writes code for each item of an array."""
        _check_form(_TYPE, name)
        if name not in known:
            raise ValueError(
                f"the bag has no definition of {name}. Rewrite it as MCAP with `ros2 bag "
                "convert`, where that type's package is installed"
            )
        if depth > _DEEPEST:
            raise ValueError(f"its messages nest more than {_DEEPEST} deep")
        if name not in sizes:
            definitions[name], size = known[name][1], 1
            for field, (kind, detail) in definitions[name]:
                _check_form(_NAME, field)
                copies = 1
                if kind in (Nodetype.ARRAY, Nodetype.SEQUENCE):
                    inner, length = detail
                    copies, (kind, detail) = length if kind == Nodetype.ARRAY else 1, inner
                if kind == Nodetype.BASE:
                    _check_form(_PRIMITIVE, detail[0])
                    size += max(copies, 1) if detail[0] == "string" else 1
                else:
                    size += max(copies, 1) * visit(detail, depth + 1)
            if size > _MOST_FIELDS:
                raise ValueError(f"its messages have over {_MOST_FIELDS:,} fields")
            sizes[name] = size
        return sizes[name]

    visit(message_type, 0)
    return definitions


@functools.cache
def _standard_types() -> dict[str, Any]:
    """Humble's, since every later release stores its definitions."""
    return get_typestore(Stores.ROS2_HUMBLE).fielddefs


def _parse(message_type: str, text: str) -> dict[str, Any]:
    if len(text) > _LONGEST_TEXT:
        raise ValueError(f"its definition has over {_LONGEST_TEXT:,} characters")
    try:
        if not _IDL_HEADING.match(text):
            return get_types_from_msg(text, message_type)
        parts = map(_parse_idl, _IDL_HEADING.split(text)[1:])
        return {name: each for part in parts for name, each in part.items()}
    except Exception:  # The parser's own message repeats the whole text.
        raise ValueError("its definition is not valid") from None


def _parse_idl(text: str) -> dict[str, Any]:
    """rosbags computes constants, and shifts or products could make them fill the memory."""
    code = _IDL_PROSE.sub(lambda found: '"text"' if found[0][0] == '"' else " ", text)
    if "<<" in code or "*" in code:
        raise ValueError("it computes a constant")
    return get_types_from_idl(code)


def _check_form(form: re.Pattern[str], name: str) -> None:
    if not form.fullmatch(name):
        raise ValueError(f"its definition has the name {name[:60]!r}, which is not allowed")
