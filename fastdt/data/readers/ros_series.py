"""Reads the chosen fields of one bag as series of numbers and images."""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from fastdt._util.memory import check_fits_in_memory
from fastdt.data.arrays import Array
from fastdt.data.images import Size, resized_frame
from fastdt.data.readers.resampling import Series, Ticks
from fastdt.data.readers.ros_fields import Field
from fastdt.data.readers.ros_images import decode_image
from fastdt.data.readers.ros_types import Topic

_MOST_JOINTS = 4096
_CHECK_EVERY = 2**24  # bytes


class _Track:
    """One topic's messages, as they are read."""

    def __init__(self, topic: Topic) -> None:
        self.topic, self._decoder = topic, topic.decoder()
        self.times: list[int] = []
        self.messages: list[Any] = []  # bytes. An image's become its pixels, or None if unused

    def decode(self, data: bytes) -> Any:
        try:
            return self._decoder(data, self.topic.type)
        except Exception as error:
            raise ValueError(
                f"a message of {self.topic.name} is damaged, or is no {self.topic.type} as "
                f"{'the bag' if self.topic.text else 'ROS 2 Humble'} defines it"
            ) from error


def read_series(
    reader: Any,
    topics: Mapping[str, Topic],
    fields: Sequence[Field],
    observed: set[str],
    period: int,
    image_size: Size | None,
) -> tuple[dict[Field, list[Series]], Ticks]:
    """The ticks start once each `observed` topic has had a message."""
    tracks = {name: _Track(topics[name]) for name in {field.topic for field in fields}}
    cameras = {field.topic for field in fields if not field.path}
    awaited, ticks, latest, n_bytes, checked = set(observed), None, 0, 0, 0

    def pixels(track: _Track) -> Array:
        image = decode_image(track.topic.name, track.decode(track.messages[-1]))
        return resized_frame(image, image_size)

    connections = [each for each in reader.connections if each.topic in tracks]
    for connection, time, data in reader.messages(connections):
        track = tracks[name := connection.topic]
        # rosbags sorts each file, but the next file of a split bag may begin a little earlier.
        latest = time = max(time, latest)
        if awaited:
            awaited.discard(name)
            ticks = None if awaited else Ticks.after(time, period)
        if name not in cameras:
            n_bytes += len(data) + 128
        elif track.times:  # Only the last image before each tick is decoded and kept.
            is_used = ticks and ticks.next_index(track.times[-1]) != ticks.next_index(time)
            track.messages[-1] = pixels(track) if is_used else None
            n_bytes += track.messages[-1].nbytes if is_used else 0
        track.times.append(time)
        track.messages.append(data)
        if n_bytes > checked + _CHECK_EVERY:
            checked, advice = n_bytes, ". Pass image_size or a lower rate" * bool(cameras)
            check_fits_in_memory("its first messages", 3 * n_bytes, advice)
    awaited |= {name for name, track in tracks.items() if track.topic.count and not track.times}
    if ticks is None or awaited:
        raise ValueError(f"{min(awaited)} has no messages")

    series: dict[Field, list[Series]] = {}
    for name, track in tracks.items():
        times = np.array(track.times, np.int64)
        if name in cameras:
            track.messages[-1] = pixels(track)
            images = np.fromiter(track.messages, object, len(times))
            series[Field(name)] = [Series(name, (), times, images)]
        else:
            series |= _numbers(track, times, list({f: 0 for f in fields if f.topic == name}))
        track.messages.clear()
    return series, ticks


def _numbers(track: _Track, times: Array, fields: list[Field]) -> dict[Field, list[Series]]:
    getters = [field.getter() for field in fields]
    if track.topic.type == "sensor_msgs/msg/LaserScan":
        getters = [_ranges if f.path == ("ranges",) else f.getter() for f in fields]
    orders: dict[tuple[str, ...], int] = {}  # the distinct lists of names
    if name_list := max(field.name_list for field in fields):
        getters.append(lambda x: orders.setdefault(tuple(getattr(x, name_list)), len(orders)))
    columns: list[list[Any]] = [[] for _ in getters]
    pairs = [(get, column.append) for get, column in zip(getters, columns, strict=True)]
    for message in map(track.decode, track.messages):
        for get, append in pairs:
            append(get(message))

    series = {}
    for field, values in zip(fields, columns, strict=False):
        if field.is_array:
            found = _arrays(
                field, times, values, list(orders), np.array(columns[-1] if orders else ())
            )
        else:
            given = np.array([value is not None for value in values], bool)
            numbers = np.array([value for value in values if value is not None])[:, None]
            found = iter([Series(field.topic, [field.label], times[given], numbers)])
        series[field] = list(found)
    return series


def _ranges(scan: Any) -> Array:
    """A beam with no return is infinite or NaN, and one that is too close is minus infinity."""
    return np.fmax(np.fmin(scan.ranges, scan.range_max), scan.range_min)


def _arrays(
    field: Field, times: Array, arrays: list[Any], orders: list[tuple[str, ...]], used: Array
) -> Iterator[Series]:
    """`used` is the index of each message's names in `orders`. An empty array gives no values."""
    sizes = np.array([0 if array is None else len(array) for array in arrays], int)
    if not len(given := np.flatnonzero(sizes)):
        return
    flat = np.concatenate([arrays[index] for index in given.tolist()])
    times, sizes = times[given], sizes[given]
    n_names = np.array([len(order) for order in orders])[used[given]] if orders else 0 * sizes
    is_named = bool((n_names == sizes).any())
    if (wrong := sizes != (n_names if is_named else sizes[0])).any():
        row = wrong.argmax()
        cause = f"which does not match its {field.name_list}" if is_named else f"not {sizes[0]}"
        raise ValueError(f"{field.label} has {sizes[row]} values in message {given[row]}, {cause}")
    if not is_named:
        values, indices = (
            flat.reshape(len(sizes), -1),
            _chosen(field, list(map(str, range(sizes[0])))),
        )
        labels = [f"{field.label}[{index}]" for index in indices]
        yield Series(field.topic, labels, times, values[:, list(map(int, indices))])
        return

    # Each joint is a series, since messages may reorder them, or come from several publishers.
    used, starts = used[given], sizes.cumsum() - sizes
    places = {
        i: {name: at for at, name in enumerate(orders[i])} for i in dict.fromkeys(used.tolist())
    }
    joints = list({name: 0 for each in places.values() for name in each})
    if any(len(each) < len(orders[i]) for i, each in places.items()):
        raise ValueError(f"{field.topic}.{field.name_list} has the same name twice")
    if len(joints) > _MOST_JOINTS:
        raise ValueError(f"{field.topic}.{field.name_list} has over {_MOST_JOINTS:,} names")
    for joint in _chosen(field, joints):
        place = np.array([places.get(i, {}).get(joint, -1) for i in range(len(orders))])[used]
        has = place >= 0
        label = f"{field.label}[{joint}]"
        yield Series(field.topic, [label], times[has], flat[(starts + place)[has], None])


def _chosen(field: Field, keys: list[str]) -> list[str]:
    if not field.element:
        return keys
    if found := [key for key in keys if key == field.element or fnmatchcase(key, field.element)]:
        return found
    there = ", ".join(keys) if keys[0] != "0" else f"0 to {keys[-1]}"
    raise ValueError(f"{field.label} has no element {field.element!r}, only {there[:1000]}")
