"""`act` takes what an environment gives, and returns what its action space contains."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium import spaces

from fastdt import Policy
from fastdt.comparison import largest_action_difference
from fastdt.latency import synthetic_inputs
from fastdt.models import DecisionTransformer
from fastdt.spec import ActingSpec, ConvLayer, ModelSpec, Space, StatePart
from fastdt.spec.spaces import describe, spaces_of
from tests.episodes import SMALL, assert_close, random_checkpoint
from tests.planning.models import tiny
from tests.spaces import ACTIONS, OBSERVATIONS, ROBOT, checkpoint_for, samples

OBS = np.linspace(-1, 1, 5)


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_every_observation_gives_the_models_actions(tmp_path, name):
    checkpoint = checkpoint_for(OBSERVATIONS[name])
    policies = [Policy(checkpoint, device="reference"), Policy(checkpoint, threads=2)]
    policies += [Policy.load(policies[1].save(tmp_path / x)) for x in ("folder", "file.fastdt")]
    actions = [[each.act(obs, 1) for each in policies] for obs in samples(OBSERVATIONS[name], 12)]
    assert_close(np.ptp(actions, axis=1), 0)
    assert np.ptp(actions, axis=0).min() > 1e-2
    assert largest_action_difference(checkpoint) < 1e-4


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_a_batch_takes_what_a_vector_environment_gives(name):
    from gymnasium.vector.utils import batch_space, iterate

    checkpoint, batched = checkpoint_for(OBSERVATIONS[name]), batch_space(OBSERVATIONS[name], 3)
    many, ones = Policy(checkpoint, num_envs=3), [Policy(checkpoint) for _ in range(3)]
    for obs in samples(batched, 6):
        expected = [one.act(x, 0) for one, x in zip(ones, iterate(batched, obs), strict=True)]
        assert_close(many.act(obs, 0), expected)


@pytest.mark.parametrize(
    ("shape", "to_channels_first"),
    [
        ((9, 8, 3), lambda x: x.permute(0, 1, 4, 2, 3)),
        ((3, 9, 8), lambda x: x),
        ((16, 17), lambda x: x[:, :, None]),
        ((2, 9, 8, 3), lambda x: x.permute(0, 1, 2, 5, 3, 4).flatten(2, 3)),
    ],
)
def test_an_image_is_read_as_one_with_its_channels_first(shape, to_channels_first):
    convs, images = (ConvLayer(4, 3, 2),), torch.randn(2, 3, *shape)
    part = StatePart(Space.of_array("", shape, np.uint8).image_shape, convs)
    flat = DecisionTransformer(replace(SMALL, state_shape=(part.size,), parts=(part,)))
    usual = to_channels_first(images)
    plain = DecisionTransformer(replace(SMALL, state_shape=usual.shape[2:], convs=convs))
    plain.load_state_dict(flat.state_dict())
    torch.testing.assert_close(flat.embed_state(images.flatten(2)), plain.embed_state(usual))


def test_a_discrete_value_is_one_hot():
    spec = ModelSpec((2,), 1, width=5, parts=(StatePart((2,), choices=(2, 3)),))
    encoder = DecisionTransformer(spec).embed_state
    encoder.project.load_state_dict({"weight": torch.eye(5), "bias": torch.zeros(5)})
    assert encoder(torch.tensor([[[1.0, 2], [0, 0]]])).tolist() == [
        [[0, 1, 0, 0, 1], [1, 0, 1, 0, 0]]
    ]


def test_gymnasiums_spaces_are_described():
    assert describe(spaces_of(ROBOT)) == (
        "{arm/gripper: MultiBinary(2), arm/joints: Box(3), front: Image(12, 10, 3), "
        "mode: Discrete(3, start=-1), wrist: Image(2, 9, 9)}"
    )
    assert describe(spaces_of(OBSERVATIONS["multi_discrete"])) == (
        "MultiDiscrete([[2, 3], [4, 5]], start=[[0, 1], [-2, 0]])"
    )
    assert [x.kind for x in spaces_of(OBSERVATIONS["matrix"])] == ["box"]


@pytest.mark.parametrize("sample", [False, True])
@pytest.mark.parametrize("name", ACTIONS)
def test_every_action_is_in_its_space_and_can_be_given_back(name, sample):
    space = ACTIONS[name]
    checkpoint = checkpoint_for(spaces.Box(-1, 1, (5,)), space, sample=sample)
    policy, told = Policy(checkpoint, seed=0), Policy(checkpoint, seed=0, device="reference")
    many, action, seen = Policy(checkpoint, num_envs=2, seed=0), None, set()
    for obs in np.random.default_rng(0).normal(0, 3, (30, 5)):
        expected, action = told.act(obs, 0, executed=action), policy.act(obs, 0)
        assert space.contains(action) and np.asarray(action).dtype == space.dtype
        assert_close(action, expected)
        assert_close(many.act([obs, -obs], 0)[0], action)
        seen.add(np.asarray(action).tobytes())
    assert len(seen) > 1


def test_each_value_is_drawn_from_its_own_softmax_over_the_legal_choices():
    checkpoint = checkpoint_for(spaces.Box(-1, 1, (5,)), spaces.MultiDiscrete([3, 2]), sample=True)
    checkpoint.weights["head.weight"][:] = 0
    checkpoint.weights["head.bias"][:] = np.log([1, 100, 3, 1, 4])
    mask = np.tile([1, 0, 1, 1, 1], (4000, 1))
    actions = Policy(checkpoint, num_envs=4000, seed=0).act([OBS] * 4000, action_mask=mask)
    assert_close(np.bincount(actions[:, 0]) / 4000, [0.25, 0, 0.75], 0.03)
    assert_close(actions[:, 1].mean(), 0.8, 0.03)


@pytest.mark.parametrize("sample", [False, True])
@pytest.mark.parametrize("name", ["discrete", "shifted", "multi_discrete", "binary"])
def test_a_mask_is_obeyed_and_its_choice_enters_the_history(name, sample):
    checkpoint = checkpoint_for(spaces.Box(-1, 1, (5,)), ACTIONS[name], sample=sample)
    space, rng, action = checkpoint.acting.action_space, np.random.default_rng(0), None
    policy, told = Policy(checkpoint, seed=0), Policy(checkpoint, seed=0)
    for obs in rng.normal(size=(40, 5)):
        masks = tuple(
            (rng.random(n) < 0.3) | (np.arange(n) == rng.integers(n)) for n in space.all_choices
        )
        expected = told.act(obs, 0, executed=action, action_mask=np.concatenate(masks))
        action = policy.act(obs, 0, action_mask=masks)
        assert_close(action, expected, 0)
        assert not (space.one_hot(action) > np.concatenate(masks)).any()
    only = space.one_hot(space.all_starts)
    assert_close(np.ravel(policy.act_without_obs(0, action_mask=only)), space.all_starts, 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action_mask": [1, 1, 0, 0, 0]}, r"leaves no choice for action\[1\]"),
        ({"action_mask": [1, 1, 0.5, 1, 1]}, "true and false"),
        ({"action_mask": [1, 1, 1]}, r"shape \(3,\), expected \(5,\)"),
        ({"action_mask": ([1] * 3, [1] * 2)}, r"parts of lengths \[3, 2\]"),
        ({"executed": [0, 0]}, r"executed\[1\] is 0, but actions are whole numbers from 1 to 3"),
        ({"mode": 2}, r"obs\['mode'\] is 2, but it takes whole numbers from -1 to 1"),
        ({"mode": 0.5}, r"obs\['mode'\] is 0.5"),
        ({"mode": np.nan}, r"obs\['mode'\] is nan"),
        ({"arm": {"gripper": [0, 2], "joints": [0] * 3}}, r"obs\['arm/gripper'\]\[1\] is 2"),
        ({"arm": {"gripper": [0, 1]}}, "no key 'arm/joints'"),
        ({"front": np.zeros((3, 12, 10))}, r"obs\['front'\] has shape \(3, 12, 10\), expected"),
        ({"wrist": np.full((2, 9, 9), np.nan)}, r"obs\['wrist'\]\[0, 0, 0\]\) is NaN"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(changes, message):
    checkpoint = checkpoint_for(ROBOT, spaces.MultiDiscrete([2, 3], start=[0, 1]))
    policy, twin = Policy(checkpoint), Policy(checkpoint)
    options = {name: x for name, x in changes.items() if name not in ROBOT.spaces}
    for obs in samples(ROBOT, 6):
        with pytest.raises(ValueError, match=message):
            policy.act(obs | changes, 0, **options)
        assert_close(policy.act(obs, 0), twin.act(obs, 0), 0)


def test_a_tuple_of_masks_may_be_nested_or_have_one_for_each_environment():
    box, eye = spaces.Box(-1, 1, (5,)), np.eye(3, dtype=np.int8)
    grid = checkpoint_for(box, spaces.MultiDiscrete([[3, 3], [3, 3]]))
    nested = (eye[2], eye[0]), (eye[1], eye[2])
    assert Policy(grid).act(OBS, action_mask=nested).tolist() == [[2, 0], [1, 2]]
    many = Policy(checkpoint_for(box, spaces.Discrete(3)), num_envs=2)
    assert many.act([OBS] * 2, action_mask=(eye[2], eye[1])).tolist() == [2, 1]


def test_a_mask_needs_a_policy_that_can_follow_it():
    with pytest.raises(ValueError, match="needs discrete actions"):
        Policy(random_checkpoint()).act(OBS, action_mask=[1, 1, 1])
    with pytest.raises(ValueError, match="cannot follow an action_mask"):
        Policy(tiny(head="categorical")).act([0, 0], action_mask=[1, 1])


def test_names_and_ranges_leave_out_the_pixels():
    names = ["left", "right", "hip", "knee", "ankle", "mode"]
    checkpoint = checkpoint_for(ROBOT, observation_names=names, data_low=0, data_high=1)
    policy, (obs,) = Policy(checkpoint), samples(ROBOT, 1)
    with pytest.warns(RuntimeWarning, match="training data: knee. "):
        policy.act(obs | {"arm": {"gripper": [0, 1], "joints": [0, 9, 0]}, "mode": -1})
    with pytest.raises(ValueError, match=r"^mode is 7"):
        policy.act(obs | {"mode": 7})


def test_swaps_copies_and_dropped_frames_keep_cameras_and_choices():
    old, new = (checkpoint_for(ROBOT, ACTIONS["multi_discrete"], seed=seed) for seed in (0, 1))
    policy, twin, action = Policy(old), Policy(new), None
    for step, obs in enumerate(samples(ROBOT, 12)):
        if step == 6:
            policy.swap(new)
            policy = pickle.loads(pickle.dumps(policy))
        for act in (lambda obs=obs: policy.act(obs, 1), lambda: policy.act_without_obs(1)):  # noqa: B023
            expected, action = twin.act(obs, 1, executed=action), act()
            assert step < 6 or (action == expected).all()
    with pytest.raises(ValueError, match="other actions"):
        policy.swap(checkpoint_for(ROBOT, spaces.MultiDiscrete([4, 3, 5])))


@pytest.mark.parametrize("action", ["multi_discrete", "shifted", "matrix"])
def test_the_onnx_graph_gives_the_same_action(tmp_path, action):
    onnxruntime = pytest.importorskip("onnxruntime")
    from fastdt.interop.onnx_export import export_onnx

    checkpoint = checkpoint_for(ROBOT, ACTIONS[action])
    export_onnx(checkpoint, file := tmp_path / "policy.onnx")
    (obs, _), model = next(synthetic_inputs(checkpoint)), checkpoint.model
    window = (1, model.context)
    inputs = {
        "observations": np.tile(np.concatenate([np.ravel(x) for x in obs.values()]), (*window, 1)),
        "returns_to_go": np.full(window, 30),
        "last_actions": np.zeros((*window, model.n_actions)),
    }
    inputs = {name: np.float32(x) for name, x in inputs.items()}
    inputs["timesteps"] = np.arange(1 - model.context, 1)[None]
    (theirs,) = onnxruntime.InferenceSession(file).run(["action"], inputs)
    assert_close(theirs[0], Policy(checkpoint).act(obs))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Space("", (2,), "discrete", choices=(2,), start=(0,)), "needs 2 values"),
        (lambda: Space.discrete(0), "between 1"),
        (lambda: Space.discrete(10**6), "65,536"),
        (lambda: Space.discrete(2, 2**24), "start"),
        (lambda: Space("", (5,), "image"), "cannot be"),
        (lambda: replace(SMALL, parts=(StatePart((4,)),)), "add up"),
        (lambda: StatePart((2,), choices=(3,)), "cannot have the choices"),
        (lambda: ActingSpec(action_space=Space.discrete(3)).check_fits(SMALL), "tanh head"),
        (lambda: ActingSpec(action_space=Space("", (2, 2))).check_fits(SMALL), "n_actions is 3"),
    ],
)
def test_specs_that_disagree_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
