"""Finds the fields of ROS messages that a name such as "/cmd_vel.linear" chooses."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from operator import attrgetter
from typing import Any, NamedTuple

from rosbags.interfaces import Nodetype
from rosbags.typesys.base import normalize_fieldname

from fastdt.data.readers.ros_images import IMAGE_TYPES
from fastdt.data.readers.ros_types import Topic, UnreadableTopic

_NAME_LISTS = ("name", "names", "joint_names")
_NOT_SIGNALS = (
    "std_msgs/msg/Header",
    "builtin_interfaces/msg/Time",
    "std_msgs/msg/MultiArrayLayout",
)
_MOST_LISTED = 60


class Field(NamedTuple):
    """A number or an array of numbers in a topic's messages, or with no path a whole image."""

    topic: str
    path: tuple[str | int, ...] = ()
    is_array: bool = False
    name_list: str = ""  # the message's list of names, such as JointState's, if it has one
    element: str = ""  # if only some are chosen: an index, or a name or pattern of that list

    @property
    def label(self) -> str:
        return self.topic + "".join(f".{x}" if isinstance(x, str) else f"[{x}]" for x in self.path)

    def getter(self) -> Callable[[Any], Any]:
        """From a message to the value, or to None if a list on the way is too short."""
        path = [normalize_fieldname(x) if isinstance(x, str) else x for x in self.path]  # `from_`
        if all(isinstance(part, str) for part in path):
            return attrgetter(".".join(map(str, path)))

        def get(value: Any) -> Any:
            try:
                for part in path:
                    value = getattr(value, part) if isinstance(part, str) else value[part]
            except IndexError:
                return None
            return value

        return get


def choose(option: str, choices: Sequence[str], topics: Mapping[str, Topic]) -> list[Field]:
    fields = []
    for choice in choices:
        head = re.split(r"[.[]", choice, maxsplit=1)[0]
        matching = (topics[name] for name in sorted(topics) if fnmatchcase(name, head))
        found = [
            field
            for topic in matching
            for field in _matches(topic, topic.name + choice.removeprefix(head))
        ]
        if not found:
            raise ValueError(f"{option}={choice!r} matches no numbers or images. {listed(topics)}")
        fields += found
    return list(dict.fromkeys(fields))


def listed(topics: Mapping[str, Topic]) -> str:
    lines = [f"  {name} ({_summary(topics[name])}" for name in sorted(topics)[: 4 * _MOST_LISTED]]
    return "\n".join(["Its topics are:", *lines]) if lines else "It has no topics"


def _summary(topic: Topic) -> str:
    start = f"{topic.type}, {topic.count:,} messages)"
    try:
        fields = list(_fields(topic, ""))
    except UnreadableTopic as error:
        return f"{start}: {error.cause}"
    if topic.type in IMAGE_TYPES:
        return f"{start}: an image"
    labels = [each.label.removeprefix(f"{topic.name}.") + "[]" * each.is_array for each in fields]
    more = ", ..." * (len(labels) > _MOST_LISTED)
    return f"{start}: {', '.join(labels[:_MOST_LISTED]) or 'no numbers'}{more}"


def _matches(topic: Topic, choice: str) -> Iterator[Field]:
    pattern = choice.replace("[", "[[]")
    for field in _fields(topic, choice):
        label = field.label
        if label == choice:
            yield field
        elif field.is_array and choice.startswith(f"{label}[") and choice.endswith("]"):
            yield field._replace(element=choice[len(label) + 1 : -1])
        elif fnmatchcase(label, pattern) or fnmatchcase(label, f"{pattern}.*"):
            # Covariances, and the first of a list of messages, are seldom what was meant.
            is_implied = label.endswith("covariance") or label.count("[") > choice.count("[")
            if not is_implied:
                yield field


def _fields(topic: Topic, choice: str) -> Iterator[Field]:
    """A list of messages appears as the one that `choice` indexes, or else as its first."""
    definitions = topic.definitions
    if topic.type in IMAGE_TYPES:
        yield Field(topic.name)
        return
    lists = {
        name
        for name, (kind, detail) in definitions[topic.type]
        if kind == Nodetype.SEQUENCE and detail[0][1][0] == "string"
    }
    name_list = next((name for name in _NAME_LISTS if name in lists), "")

    def walk(message_type: str, path: tuple[str | int, ...]) -> Iterator[Field]:
        for name, (kind, detail) in definitions[message_type]:
            is_array = kind in (Nodetype.ARRAY, Nodetype.SEQUENCE)
            kind, detail = detail[0] if is_array else (kind, detail)
            field = Field(topic.name, (*path, name), is_array, name_list * is_array)
            if kind == Nodetype.BASE:
                if detail[0] != "string":
                    yield field
            elif is_array:
                index = re.match(rf"{re.escape(field.label)}\[(-?\d+)\]", choice)
                yield from walk(detail, (*field.path, int(index[1]) if index else 0))
            elif detail not in _NOT_SIGNALS:
                yield from walk(detail, field.path)

    yield from walk(topic.type, ())
