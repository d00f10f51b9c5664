"""CSV, Parquet and data frames give the episodes that were logged, or name the cell at fault."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fastdt import TrajectoryBuffer

LENGTHS = [4, 3, 5]
ENDS = np.cumsum(LENGTHS)
STEPS = np.arange(ENDS[-1])
EPISODES = np.repeat([1, 2, 10], LENGTHS)
OBSERVATIONS = (STEPS[:, None] * 16 + np.arange(12)) / 16 - 2  # so obs_10 sorts before obs_2
ACTIONS = np.stack([STEPS / 4 + 0.125, -STEPS / 8], 1)
LOG = {
    "episode": EPISODES,
    "step": np.concatenate([np.arange(n) for n in LENGTHS]),
    **{f"obs_{i}": OBSERVATIONS[:, i] for i in range(12)},
    **{f"action_{i}": ACTIONS[:, i] for i in range(2)},
    "reward": STEPS + 0.5,
    "done": np.isin(STEPS + 1, ENDS),
}
INTERLEAVED = np.argsort(LOG["step"], kind="stable")
SHUFFLED = STEPS * 5 % 12


def without(*patterns, log=LOG):
    return {name: x for name, x in log.items() if not re.fullmatch("|".join(patterns), name)}


def rows_of(log, rows):
    return {name: np.asarray(column)[rows] for name, column in log.items()}


def with_cell(name, row, value, log=LOG):
    return log | {name: [value if i == row else x for i, x in enumerate(log[name].tolist())]}


def as_text(log, delimiter=","):
    rows = [log, *zip(*log.values(), strict=True)]
    cells = (["" if cell is None else str(cell) for cell in row] for row in rows)
    return "".join(delimiter.join(row) + "\n" for row in cells)


def write_csv(path, log):
    path.write_text(as_text(log))


def write_parquet(path, log):
    pq.write_table(pa.table(log), path, row_group_size=5)


@pytest.fixture
def load(tmp_path):
    def load(log, **options):
        text = as_text(log) if isinstance(log, dict) else log
        (tmp_path / "log.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return TrajectoryBuffer.load(tmp_path / "log.csv", **options)

    return load


def check(buffer, observations=OBSERVATIONS, rewards=LOG["reward"], terminated=True):
    episodes = [buffer.episode(i) for i in range(buffer.n_episodes)]
    assert [len(each.actions) for each in episodes] == LENGTHS
    assert [each.terminated for each in episodes] == [terminated] * 3
    for field, expected in enumerate((observations, ACTIONS, rewards)):
        np.testing.assert_array_equal(np.concatenate([each[field] for each in episodes]), expected)


@pytest.mark.parametrize("absent", ["", "step", "episode", "episode|step", "done", "episode|done"])
def test_usual_names_need_no_options(load, absent):
    buffer = load(without(absent))
    check(buffer, terminated="done" not in absent)
    assert list(buffer.environment.observation_names[""]) == [f"obs_{i}" for i in range(12)]
    assert buffer.environment.action_names == ("action_0", "action_1")


def test_numbered_columns_go_in_numeric_order(load):
    check(load(dict(sorted(LOG.items()))))
    check(load(dict(sorted(LOG.items())), observations="obs_*"))


def test_columns_by_name_and_pattern(load):
    names = {"episode": "trial", "obs_0": "pitch", "obs_1": "bank", "obs_2": "speed [m/s]"}
    names |= {"action_0": "cmd_x", "action_1": "cmd_a", "reward": "gain"}
    log = {names.get(name, name): x for name, x in LOG.items()}
    roles = {"actions": "cmd_*", "rewards": "gain", "episode": "trial"}
    buffer = load(log, observations=["speed [m/s]", "pitch"], **roles)
    check(buffer, OBSERVATIONS[:, [2, 0]])
    assert list(buffer.environment.observation_names[""]) == ["speed [m/s]", "pitch"]
    check(load({"": STEPS, **log, "next_pitch": STEPS}, observations="*", **roles))
    with pytest.raises(ValueError, match=r"actions=\. The columns are 'trial', 'step', 'pitch'"):
        load(log)


def test_brackets_in_a_pattern_are_a_unit_or_a_set(load):
    log = without("action_.") | {"a_cmd [Nm]": ACTIONS[:, 0], "b_cmd [Nm]": ACTIONS[:, 1]}
    check(load(log, actions="*_cmd [Nm]"))
    check(load(log, actions="[ab]_cmd*", observations="obs_[12]"), OBSERVATIONS[:, 1:3])


@pytest.mark.parametrize("name", ["Time (s)", "time [ms]", "timestamp_ns", "t/s", "time(µs)"])
def test_a_time_with_a_unit_is_not_an_observation(load, name):
    log = without("step") | {name: STEPS / 50}
    check(load(log, observations="*"))
    with pytest.raises(ValueError, match="out of order"):
        load(with_cell(name, 1, 9.0, log))


def test_a_torque_named_t_is_an_observation(load):
    check(load(LOG | {"T [Nm]": -STEPS}, observations="*"), np.c_[OBSERVATIONS, -STEPS])


def test_rewards_are_optional(load):
    buffer = load(without("reward"))
    check(buffer, rewards=0 * STEPS)
    assert not buffer.environment.has_rewards
    buffer = load(LOG | {"ok": np.isin(STEPS, [2, 3, 11])}, success="ok")
    check(buffer, rewards=np.isin(STEPS, [2, 11]))
    assert buffer.environment.has_rewards


def test_damaged_parquet_statistics_are_refused(tmp_path):
    file = tmp_path / "log.parquet"
    write_parquet(file, LOG)
    # In the schema, the column becomes required, so its statistics count too many levels.
    file.write_bytes(
        file.read_bytes().replace(b"\x25\x02\x18\x06reward", b"\x25\x00\x18\x06reward")
    )
    with pytest.raises(ValueError, match="histogram"):
        TrajectoryBuffer.load(file)


def test_lists_and_structs_in_parquet(tmp_path):
    actions = [{"x": x, "a": a} for x, a in ACTIONS]
    log = without("obs_.*", "action_.*") | {"obs": OBSERVATIONS.tolist(), "action": actions}
    write_parquet(tmp_path / "no suffix", log)
    check(buffer := TrajectoryBuffer.load(tmp_path / "no suffix"))
    assert buffer.environment.observation_names[""][11] == "obs[11]"
    assert buffer.environment.action_names == ("action.x", "action.a")
    log["obs"][6].pop()
    with pytest.raises(
        ValueError, match="row 6, column 'obs' has 11 values, but earlier rows have"
    ):
        TrajectoryBuffer.load(pa.table(log))


def test_a_column_of_images_keeps_its_shape():
    images = np.arange(12 * 8 * 8 * 3).astype(np.uint8).reshape(12, 8, 8, 3)
    column = pa.array(images.tolist(), pa.list_(pa.list_(pa.list_(pa.uint8(), 3))))
    check(TrajectoryBuffer.load(pa.table(without("obs_.*") | {"obs": column})), images)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_data_frames(library):
    log = without("obs_.*") | {"obs": OBSERVATIONS.tolist(), "episode": [f"e{n}" for n in EPISODES]}
    frame = pytest.importorskip(library).DataFrame(
        rows_of(log, SHUFFLED) | {"obs": OBSERVATIONS[SHUFFLED].tolist()}
    )
    check(TrajectoryBuffer.load(frame))


def test_what_pandas_saves(load):
    pandas = pytest.importorskip("pandas")
    for cells in (list(OBSERVATIONS), OBSERVATIONS.tolist()):
        check(load(pandas.DataFrame(without("obs_.*") | {"obs": cells}).to_csv()))
    check(TrajectoryBuffer.load(pandas.DataFrame(LOG).set_index(["episode", "step"])))
    with pytest.raises(ValueError, match="column '__index_level_0__' is 2, after 3"):
        TrajectoryBuffer.load(pandas.DataFrame(without("step", "done")).iloc[[0, 1, 3, 2]])


@pytest.mark.parametrize(("suffix", "write"), [("csv", write_csv), ("parquet", write_parquet)])
@pytest.mark.parametrize("numbers", [{}, {"episode": EPISODES}, {"episode": 0 * STEPS}])
def test_a_file_an_episode(tmp_path, suffix, write, numbers):
    log = without("episode", "step", "done") | numbers
    for number in (1, 2, 10):
        write(tmp_path / f"run_{number}.{suffix}", rows_of(log, number == EPISODES))
    (tmp_path / f"._run_1.{suffix}").write_bytes(b"\0\5")
    check(TrajectoryBuffer.load(tmp_path), terminated=False)
    write(tmp_path / f"run_11.{suffix}", without("obs_3", log=rows_of(log, EPISODES == 1)))
    with pytest.raises(ValueError, match=f"run_11.{suffix} has no column 'obs_3'"):
        TrajectoryBuffer.load(tmp_path)


def test_one_long_episode(load):
    assert load(without("step", "done") | {"episode": 0 * STEPS}).n_episodes == 1


@pytest.mark.parametrize(
    "log",
    [
        rows_of(LOG, SHUFFLED),
        rows_of(LOG, STEPS[::-1]),
        rows_of(LOG, INTERLEAVED),
        rows_of(without("step"), INTERLEAVED),
        rows_of(LOG | {"episode": 0 * STEPS, "env_id": EPISODES}, INTERLEAVED),
        rows_of(without("episode") | {"env_id": EPISODES}, INTERLEAVED),
        LOG | {"episode": EPISODES % 3},  # joined files, whose numbers recur
    ],
)
def test_rows_are_put_in_order(load, log):
    check(load(log))


def test_times_vouch_for_interleaved_rows(load):
    log = without("step", "done") | {"time": LOG["step"] / 10}
    check(load(rows_of(log, INTERLEAVED)), terminated=False)
    with pytest.raises(
        ValueError, match=r"column 'time' is 0\.\d, after 0\.\d in the same episode"
    ):
        load(rows_of(log, SHUFFLED))


def with_final_rows(log, episodes=(0, 1, 2)):
    log = {name: column.tolist() for name, column in log.items()}
    for end in ENDS[list(episodes)][::-1]:
        for name, column in log.items():
            last = column[end - 1]
            column.insert(end, last + 1 if name.startswith(("obs", "step")) else None)
            column[end] = last if name == "episode" else column[end]
    return log


@pytest.mark.parametrize(
    ("absent", "episodes"), [("", [0, 1, 2]), ("", [1]), ("episode|step", [0, 1, 2])]
)
def test_a_last_row_without_an_action_is_the_final_observation(load, absent, episodes):
    ends = ENDS[episodes]
    expected = np.insert(OBSERVATIONS, ends, OBSERVATIONS[ends - 1] + 1, axis=0)
    log = with_final_rows(without(absent), episodes)
    check(load(log), expected)
    check(TrajectoryBuffer.load(pa.table(log)), expected)
    log["done"] = [action is None or None for action in log["action_0"]]
    if len(episodes) == 3:  # the flag may be in that row too
        check(load(log | {"done": [bool(flag) for flag in log["done"]]}), expected)


def test_whole_numbers_are_discrete_actions(load):
    log = with_final_rows(without("action_1") | {"action_0": STEPS % 3})
    assert load(log).episode(0).actions.tolist() == [0, 1, 2, 0]
    assert load(log).layout.discrete


def test_next_observations(load):
    following = np.roll(OBSERVATIONS, -1, 0) + LOG["done"][:, None]
    log = LOG | {f"next_obs_{i}": following[:, i] for i in range(12)}
    expected = np.insert(OBSERVATIONS, ENDS, following[ENDS - 1], axis=0)
    check(load(log), expected)
    check(load(log, observations=["obs_3", "obs_1"]), expected[:, [3, 1]])


CLEAN = as_text(LOG)
SEMICOLONS = as_text(LOG, ";")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        as_text(LOG, "\t"),
        as_text(LOG, " , "),
        "# " + as_text(LOG, " "),
        SEMICOLONS,
        "sep=;\n" + SEMICOLONS.replace(".", ","),
        re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
        re.sub(r"-?\d+\.\d+", lambda x: f'"{x[0].replace(".", ",")}"', CLEAN),
        "Trial 3, left arm\n\n# each action, in rad/s\n" + CLEAN,
        CLEAN.replace("True\n", "TRUE\n\n  \n# reset\n" + "," * 17 + "\n"),
        CLEAN.replace("True", "yes").replace("False", "no"),
        CLEAN.replace("\n", ",\n"),
        as_text({"": STEPS, **LOG, "note": ['"one,\ntwo"'] * 12}),
    ],
    ids=lambda text: repr(text[:12]),
)
def test_tables_as_people_save_them(load, text):
    check(load(text))


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (with_cell("obs_3", 5, None), "row 7, column 'obs_3' is empty"),
        (with_cell("reward", 0, "inf"), "row 2, column 'reward' is empty, NaN or infinite"),
        (with_cell("action_1", 3, None), "row 5, column 'action_1' is empty"),
        (with_cell("episode", 3, None), "row 5, column 'episode' is empty"),
        (with_cell("obs_3", 5, "12 cm"), "row 7, column 'obs_3' is '12 cm', which is not a number"),
        (with_cell("done", 5, 2), "is 2 at row 7, column 'done'"),
        (with_cell("obs_3", 5, '"1,234"'), "'1,234', which is not a number. Save it with decimal"),
        (SEMICOLONS.replace(".", ",").replace("3,5;True", "3.500;True"), "have decimal commas"),
        (as_text(with_cell("obs_3", 5, None)).replace("True\n", "True\n\n \n"), "row 9, column"),
        (with_cell("action_0", 1, None, without("action_1", "reward")), "row 3, .* goes on"),
        (with_cell("action_0", 4, None, without("action_1", "reward", "episode", "step")), "row 6"),
        (with_cell("action_0", 3, None, without("action_1")), "row 5, .* has a reward, but"),
        (rows_of(LOG, STEPS != 1), "row 3, column 'step' is 2, after 0"),
        (rows_of(LOG, [0, 1, 1, 2]), "row 4, column 'step' is 1, after 1"),
        (rows_of(without("episode"), SHUFFLED), "column 'step' .* out of order"),
        (rows_of(without("step", "done"), INTERLEAVED), "row 5, column 'episode' returns to an"),
        (without("episode", "step", "done"), "nothing marks where its episodes end. Name the col"),
        (without("episode", "step") | {"game_over": STEPS == 1}, "'game_over' looks like an end"),
        (LOG | {"state_0": STEPS}, "'obs_0' and 'state_0' could both be the observations"),
        (CLEAN.replace("obs_1,", "obs_0,"), "several columns named 'obs_0'"),
        (CLEAN[:-20], "row 13 has 15 cells, but the header has 18"),
        ("episode;obs;action\n1;1.250;7\n1;980;8\n", "'1.250' could have a decimal point or"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.encode("utf-16-le"), "not UTF-8"),
        (CLEAN.partition("\n")[0], "it holds no steps"),
        ("", "it is empty"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(load, log, message):
    with pytest.raises(ValueError, match=message):
        load(log)


def test_a_column_can_be_left_out(load):
    check(load(LOG | {"step": SHUFFLED % 2}, rename={"step": None}))


def test_the_chosen_success_column_wins_over_one_named_success(load):
    log = without("episode", "step") | {"ok": STEPS == 3, "success": STEPS == 11}
    check(load(log, success="ok"), rewards=STEPS == 3)


def test_a_metadata_file_does_not_make_a_folder_a_minari_dataset(tmp_path):
    write_csv(tmp_path / "log.csv", LOG)
    (tmp_path / "metadata.json").write_text('{"robot": "arm"}')
    check(TrajectoryBuffer.load(tmp_path))
