"""Writes ROS 2 bags from lists of (milliseconds, topic, message)."""

import io

import numpy as np
from PIL import Image
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore

STORE = get_typestore(Stores.LATEST)
EPOCH = 1_790_000_000 * 10**9


def message(kind, *fields):
    return STORE.types[kind.replace("/", "/msg/")](*fields)


HEADER = message("std_msgs/Header", message("builtin_interfaces/Time", 0, 0), "")


def number(value, kind="Float64"):
    return message(f"std_msgs/{kind}", value)


def joints(**positions):
    values = np.array(list(positions.values()), float)
    return message("sensor_msgs/JointState", HEADER, list(positions), values, -values, values[:0])


def twist(forward, turn=0.0):
    linear, angular = ([forward, 0.0, 0.0], [0.0, 0.0, turn])
    vectors = (message("geometry_msgs/Vector3", *each) for each in (linear, angular))
    return message("geometry_msgs/Twist", *vectors)


def image(pixels, encoding="rgb8", padding=0):
    rows = np.pad(pixels.reshape(len(pixels), -1), [(0, 0), (0, padding)])
    size = pixels.shape[:2]
    return message("sensor_msgs/Image", HEADER, *size, encoding, 0, rows.shape[1], rows.ravel())


def compressed(pixels, label="png"):
    Image.fromarray(pixels).save(stream := io.BytesIO(), "JPEG" if "jpeg" in label else "PNG")
    data = np.frombuffer(stream.getvalue(), np.uint8)
    return message("sensor_msgs/CompressedImage", HEADER, label, data)


def write_bag(path, events, storage="mcap", definitions=None, compression=None):
    """`definitions` give some topics a type and its text. Their messages are bytes."""
    writer = Writer(path, version=9, storage_plugin=StoragePlugin[storage.upper()])
    if compression:
        writer.set_compression(*compression)
    with writer:
        connections = {
            topic: writer.add_connection(topic, kind, msgdef=text, rihs01="RIHS01_" + "0" * 64)
            for topic, (kind, text) in (definitions or {}).items()
        }
        for time, topic, data in sorted(events, key=lambda event: event[0]):
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, data.__msgtype__, typestore=STORE)
            raw = data if isinstance(data, bytes) else STORE.serialize_cdr(data, data.__msgtype__)
            writer.write(connections[topic], EPOCH + round(time * 1e6), raw)
    return path
