"""ROS 2 bags: which message each step gets, and what is refused."""

import itertools
import sqlite3
import struct
from contextlib import closing

import numpy as np
import pytest
from rosbags.interfaces import Nodetype
from rosbags.rosbag2 import CompressionFormat, CompressionMode

from fastdt import TrajectoryBuffer
from fastdt.data.readers import ros_types
from support.bags import HEADER, compressed, image, joints, message, number, twist, write_bag

PIXELS = np.arange(6 * 8 * 3, dtype=np.uint8).reshape(6, 8, 3)


def stream(topic, times, make=number):
    """Each message is made from its own time."""
    return [(time, topic, make(float(time))) for time in times]


def loop(steps=5):
    """At 10 Hz, a command answers each observation 10 ms later."""
    times = 100 * np.arange(steps + 1)
    return stream("/seen", times) + stream("/sent", times + 10)


@pytest.fixture
def load(tmp_path):
    paths = (tmp_path / str(i) for i in itertools.count())

    def load(events, definitions=None, **options):
        options = {"observations": "/seen", "actions": "/sent", "rate": 10} | options
        return TrajectoryBuffer.load(write_bag(next(paths), events, "mcap", definitions), **options)

    return load


def first_channels(buffer, episode=0):
    return [each[:, 0].tolist() for each in buffer.episode(episode)[:2]]


@pytest.mark.parametrize("storage", ["mcap", "sqlite3"])
@pytest.mark.parametrize("form", ["bag", "bare", "FILE", "MESSAGE"])
def test_storage(tmp_path, storage, form):
    times = range(0, 300, 100)
    events = stream("/joint_states", times, lambda t: joints(hip=t, knee=t + 1))
    events += stream("/cmd_vel", times, lambda t: twist(t, 0.5))
    compression = form.isupper() and (CompressionMode[form], CompressionFormat.ZSTD)
    path = write_bag(tmp_path / "bag", events, storage, compression=compression)
    if form == "bare":
        (path / "metadata.yaml").unlink()
        (path,) = path.iterdir()
    actions = ["/cmd_vel.angular.z", "/cmd_vel.linear.x"]
    buffer = TrajectoryBuffer.load(path, observations="/joint_states", actions=actions, rate=10)
    episode, environment = buffer.episode(0), buffer.environment
    assert episode.observations.tolist() == [[t, t + 1, -t, -t - 1] for t in times]
    assert episode.actions.tolist() == [[0.5, 0], [0.5, 100]]
    assert environment.observation_names[""][1] == "/joint_states.position[knee]"
    assert list(environment.action_names) == actions
    assert not environment.has_rewards


@pytest.mark.parametrize("delay", [0, 10, 49, 51, 90])
def test_a_command_goes_with_the_observation_that_it_answers(load, delay):
    times = 100 * np.arange(40) + [0, 4, -4, 3] * 10  # with jitter
    events = stream("/seen", times) + [(t + delay, "/sent", number(float(t))) for t in times]
    assert first_channels(load(events)) == [times.tolist(), times[:-1].tolist()]


def test_the_example_in_the_manual(load):
    events = stream("/seen", range(0, 280, 40)) + stream("/sent", [10, 90, 130])
    assert first_channels(load(events)) == [[40, 120, 240], [90, 130]]


def test_observations_are_never_from_the_future(load):
    rng = np.random.default_rng()
    times = [np.cumsum(rng.integers(1, 2 * mean, 9000 // mean)) for mean in (7, 60, 140)]
    events = [
        event for i, each in enumerate(times) for event in stream(f"/s{i}", each[each < 5000])
    ]
    buffer = load([*events, (0, "/sent", number(0.5))], observations="/s?")
    ticks = max(each[0] for each in times) + 50 + 100 * np.arange(buffer.n_steps + 1)
    expected = [[each[each <= min(tick, 4999)].max() for each in times] for tick in ticks]
    assert buffer.episode(0).observations.tolist() == expected


def test_an_observed_topic_as_the_action_gives_its_next_value(load):
    seen, sent = first_channels(load(stream("/seen", range(0, 500, 20)), actions="/seen"))
    assert sent == seen[1:]


def test_steps_begin_once_every_topic_has_a_message(load):
    assert first_channels(load(loop(3)[:4] + stream("/sent", [110]))) == [
        [100, 200, 300],
        [110] * 2,
    ]
    buffer = load([*loop(), (190, "/goal", number(7.0))], observations=["/seen", "/goal"])
    assert buffer.episode(0).observations.tolist() == [[t, 7] for t in (200, 300, 400, 500)]


def test_a_slow_observation_does_not_hold_back_the_commands(load):
    events = stream("/seen", [0, 340]) + stream("/sent", range(5, 400, 100))
    assert first_channels(load(events)) == [[0, 0, 0, 340], [105, 205, 305]]


def test_a_gap_splits_the_episode(load):
    events = [event for event in loop(40) if not 1050 < event[0] < 3000]
    with pytest.warns(UserWarning, match=r"/seen has no messages for a while from 1\.00 s"):
        buffer = load(events)
    assert first_channels(buffer, 0)[0] == [*range(0, 1000, 100), *[1000] * 5]
    assert first_channels(buffer, 1) == [[*range(3000, 4001, 100)], [*range(3010, 4000, 100)]]


def test_joints_are_matched_by_name(load):
    arm = [joints(a=1, b=2), joints(b=4, a=3), joints(a=5, b=6)]
    events = [(100 * i, "/seen", each) for i, each in enumerate(arm)]
    events += [
        (5, "/seen", joints(grip=7)),
        (160, "/seen", joints(grip=8)),
        (0, "/sent", number(0.5)),
    ]
    buffer = load(events, observations="/seen.position")
    assert buffer.episode(0).observations.tolist() == [[1, 2, 7], [3, 4, 7], [5, 6, 8]]
    buffer = load(events, observations=["/seen.position[g*]", "/seen.velocity[b]"])
    assert buffer.episode(0).observations.tolist() == [[7, -2], [7, -4], [8, -6]]


def test_a_folder_of_bags(tmp_path):
    def write(name, **positions):
        write_bag(
            tmp_path / name, loop(2)[3:] + stream("/j", [0, 100], lambda _: joints(**positions))
        )

    write("run_10", b=4, a=3), write("run_9", a=1, b=2)
    options = {"observations": "/j.position", "actions": "/sent", "rate": 10}
    buffer = TrajectoryBuffer.load(tmp_path, **options)
    assert [buffer.episode(i).observations[0].tolist() for i in (0, 1)] == [[1, 2], [3, 4]]
    write("run_11", a=1, c=2)
    with pytest.raises(ValueError, match=r"run_11: /j.position\[b\] is in only one of"):
        TrajectoryBuffer.load(tmp_path, **options)


def test_damaged_bags_in_a_folder_are_named(tmp_path):
    options = {"observations": "/seen", "actions": "/sent", "rate": 10}
    write_bag(tmp_path / "a", loop())
    metadata = write_bag(tmp_path / "b", loop()) / "metadata.yaml"
    metadata.write_text(metadata.read_text().replace("510000000", "1"))
    with pytest.raises(ValueError, match="b: it is longer than its metadata says"):
        TrajectoryBuffer.load(tmp_path, **options)
    (file := tmp_path / "b/b.mcap").write_bytes(file.read_bytes()[:-50])
    with pytest.raises(ValueError, match="b: it is cut short"):
        TrajectoryBuffer.load(tmp_path, **options)
    file.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ValueError, match=r"b\.mcap is a Git LFS pointer"):
        TrajectoryBuffer.load(tmp_path, **options)
    metadata.unlink()
    with pytest.raises(ValueError, match=r"b has no metadata\.yaml"):
        TrajectoryBuffer.load(tmp_path, **options)


def test_a_time_limit_cuts_a_bag(load):
    buffer = load(loop(5), max_episode_steps=3)
    assert [first_channels(buffer, i)[0] for i in (0, 1)] == [[0, 100, 200, 300], [300, 400, 500]]


def test_rewards_are_summed_and_success_counts_once(load):
    events = loop(10) + stream("/reward", range(300, 1001, 100), lambda _: number(1.0))
    for rate in (2, 10, 30):
        assert load(events, rewards="/reward", rate=rate).episode(0).rewards.sum() == 8
    assert load(events, rewards="/reward").episode(0).rewards.tolist() == [0, 0] + [1] * 8
    for times, expected in (([200, 300], [0, 1, 0]), ([5000], [0, 0, 1]), ([], [0, 0, 0])):
        flags = [
            (70, "/ok", number(False, "Bool")),
            *((t, "/ok", number(True, "Bool")) for t in times),
        ]
        assert load(loop(3) + flags, success="/ok").episode(0).rewards.tolist() == expected


@pytest.mark.parametrize(
    ("encode", "channels"),
    [
        (image, 3),
        (lambda x: image(x[..., ::-1], "bgr8", padding=5), 3),
        (lambda x: image(x[..., [2, 1, 0, 0]], "bgra8"), 3),
        (lambda x: image(x[..., 0], "mono8"), 1),
        (lambda x: compressed(x, "rgb8; png compressed bgr8"), 3),
        (lambda x: compressed(x[..., ::-1], "rgb8; png compressed rgb8"), 3),
        (lambda x: compressed(x[..., 0]), 1),
    ],
)
def test_images(load, encode, channels):
    events = loop(2) + [(30 * i, "/camera", encode(PIXELS + i)) for i in range(8)]
    expected = np.stack([PIXELS[..., :channels] + i for i in (1, 5, 7)])
    alone = load(events, observations="/camera").episode(0).observations
    both = load(events, observations=["/seen", "/camera"]).episode(0).observations
    for images in (alone, both["/camera"]):
        np.testing.assert_array_equal(images, expected, strict=True)
    assert both["state"].tolist() == [[0], [100], [200]]


def test_images_are_resized(load):
    frames = stream("/camera", [0, 100], lambda _: compressed(np.full_like(PIXELS, 99), "jpeg"))
    images = load(loop(1) + frames, observations="/camera", image_size=(5, 7)).episode(0)[0]
    np.testing.assert_array_equal(images, np.full((2, 5, 7, 3), 99))


def test_scans_and_trajectories(load):
    ranges = np.array([1, np.inf, np.nan, -np.inf], np.float32)
    scan = message("sensor_msgs/LaserScan", HEADER, *[0.0] * 5, 0.25, 8.0, ranges, ranges[:0])
    arrays = [[np.array([x, x + 1.0]), *[np.zeros(0)] * 3] for x in (1, 3)]
    duration = message("builtin_interfaces/Duration", 0, 0)
    points = [message("trajectory_msgs/JointTrajectoryPoint", *each, duration) for each in arrays]
    plans = [
        (time, "/sent", message("trajectory_msgs/JointTrajectory", HEADER, ["a", "b"], each))
        for time, each in ((10, points), (20, []))
    ]
    events = stream("/seen", [0, 100], lambda _: scan) + plans
    buffer = load(events, observations="/seen.ranges", actions="/sent.points[-1].positions")
    assert buffer.episode(0).observations[0].tolist() == [1, 8, 8, 0.25]
    assert buffer.episode(0).actions.tolist() == [[3, 4]]
    assert buffer.environment.action_names[1] == "/sent.points[-1].positions[b]"


def test_without_options_the_topics_are_listed(tmp_path):
    events = [(0, "/joints", joints(a=1)), (0, "/cmd", twist(1.0)), (0, "/camera", image(PIXELS))]
    with pytest.raises(ValueError, match="observations= and actions= and rate=") as error:
        TrajectoryBuffer.load(write_bag(tmp_path / "bag", events))
    for part in ("/camera", "an image", "linear.x, linear.y", "position[], velocity[], effort[]"):
        assert part in str(error.value)


def array(*values):
    layout = message("std_msgs/MultiArrayLayout", [], 0)
    return message("std_msgs/Float64MultiArray", layout, np.array(values, float))


@pytest.mark.parametrize(
    ("first", "second", "options", "error"),
    [
        (
            twist(1.0),
            twist(1.0),
            {"observations": "/x.linear.w"},
            "(?s)matches no numbers.*linear.z",
        ),
        (joints(a=1), joints(a=1), {"observations": "/x.effort"}, "no message has a value for"),
        (joints(a=1), joints(a=1), {"observations": "/x.position[b]"}, "no element 'b', only a"),
        (joints(a=1), joints(a=np.nan), {}, r"/x.position\[a\] is nan"),
        (array(1, 2), array(1), {}, "/x.data has 1 values in message 1, not 2"),
        (array(1, 2), array(1, 2), {"rewards": "/x"}, "rewards must be one number"),
        (number(2.0), number(2.0), {"success": "/x"}, "must be 0 or 1"),
        (image(PIXELS), image(PIXELS[:3]), {}, "shape"),
        (image(PIXELS), image(PIXELS, "16UC1"), {}, "the encoding '16UC1'"),
        (image(PIXELS), image(PIXELS), {"actions": "/x"}, "actions must be numbers"),
        (number(1.0), b"\0\1\0\0\0", {}, "a message of /x is damaged"),
        (number(1.0), number(1.0), {"rate": 0.01}, "no step"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(load, first, second, options, error):
    with pytest.raises(ValueError, match=error):
        load([*loop(), (0, "/x", first), (200, "/x", second)], **{"observations": "/x"} | options)


def test_a_clock_that_jumps_by_decades_is_refused(load):
    with pytest.raises(ValueError, match="clock may have jumped"):
        load([*loop(), (2e12, "/seen", number(1.0))], rate=1000)


CUSTOM = [(time, "/x", struct.pack("<4sd", b"\0\1\0\0", time)) for time in (0, 100)]
IDL = "=" * 80 + "\nIDL: my/msg/Force\nmodule my { module msg { %s }; };"


@pytest.mark.parametrize(
    "text",
    [
        "uint8 MODE=1\nfloat64 newtons # measured",
        IDL % 'struct Force { /* 2 * 3 */ @verbatim(text="a << \\"b") double newtons; };',
    ],
)
def test_types_that_the_bag_defines(load, text):
    definitions = {"/x": ("my/msg/Force", text), "/unused": ("my/msg/Broken", "???")}
    buffer = load(loop() + CUSTOM, definitions, observations="/x.newtons")
    assert first_channels(buffer) == [[0, 100], [10]]


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (IDL % 'struct Force { sequence<double, "print(123)"> newtons; };', "not valid"),
        ("float64 __class__", "not valid"),
        (IDL % "const long A = 1 << 3; struct Force { double newtons; };", "not valid"),
        (IDL % "const long A = 2 * 3; struct Force { double newtons; };", "not valid"),
        ("Force inner", "nest more than"),
        ("string[1000000000] words", "over 100,000 fields"),
        ("Other inner", "no definition of my/msg/Other"),
    ],
)
def test_definitions_cannot_run_code_or_take_for_ever(load, capfd, text, error):
    with pytest.raises(ValueError, match=error):
        load(loop() + CUSTOM, {"/x": ("my/msg/Force", text)}, observations="/x")
    assert not capfd.readouterr().out


def test_the_name_of_a_type_cannot_run_code(load, capfd):
    definitions = {"/x": ("my/msg/X(print(123) or object)", "float64 x")}
    with pytest.raises(ValueError, match="not valid"):
        load(loop() + CUSTOM, definitions, observations="/x")
    assert not capfd.readouterr().out


def test_names_are_checked_whatever_the_parser_lets_through(load, monkeypatch, capfd):
    fields = [("x = print(123); y", (Nodetype.BASE, ("float64", 0)))]
    monkeypatch.setattr(ros_types, "get_types_from_msg", lambda _, name: {name: ([], fields)})
    with pytest.raises(ValueError, match="not allowed"):
        load(CUSTOM, {"/x": ("my/msg/Lax", "?")}, observations="/x", actions="/x")
    assert not capfd.readouterr().out


def test_an_old_bag_without_definitions(tmp_path):
    bag = write_bag(
        tmp_path / "bag", loop(1) + CUSTOM, "sqlite3", {"/x": ("my/msg/X", "float64 x")}
    )
    with closing(sqlite3.connect(next(bag.glob("*.db3")))) as database:
        database.executescript("DROP TABLE message_definitions; UPDATE schema SET schema_version=3")
    buffer = TrajectoryBuffer.load(bag, observations="/seen", actions="/sent", rate=10)
    assert first_channels(buffer) == [[0, 100], [10]]
    with pytest.raises(ValueError, match="no definition of my/msg/X"):
        TrajectoryBuffer.load(bag, observations="/x", actions="/sent", rate=10)
