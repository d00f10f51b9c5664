"""Every method on every kind of observation and action."""

import json
from dataclasses import replace
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from fastdt import Policy, TrajectoryBuffer, finetune, learn, train
from fastdt.envs import evaluate, make_envs, rollout
from fastdt.interop import load_checkpoint
from fastdt.models import DecisionTransformer
from fastdt.models.choices import Choices
from fastdt.spec import Space
from fastdt.spec.spaces import action_space_of, spaces_of
from fastdt.training.parts.batches import ToModelUnits
from fastdt.training.parts.losses import action_loss, entropy
from fastdt.training.run import learner
from tests.episodes import SMALL, random_checkpoint
from tests.spaces import ACTIONS, OBSERVATIONS, ROBOT, checkpoint_for, image, samples
from tests.training.runs import TINY, TINY_FLAGS

pytestmark = pytest.mark.usefixtures("no_curves")

ENV, N_STEPS, VECTOR = "Anything-v0", 4, Box(-1, 1, (3,))
QUICK = TINY | {"steps": 2, "eval_episodes": 1, "eval_every": 2}
ROUNDS = {"env": ENV, "steps": 2, "eval_episodes": 1, "eval_every": 2, "episodes_per_round": 2}
PAIRS = [(x, "vector") for x in OBSERVATIONS] + [("robot", x) for x in ACTIONS if x != "vector"]


class Anything(gymnasium.Env):
    """Pays 1 for each action that its space contains."""

    observation_space = action_space = VECTOR

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        return self._observe(), float(self.action_space.contains(action)), False, False, {}

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()


@pytest.fixture
def use(monkeypatch):
    """Gives the environment these spaces."""
    spec = gymnasium.envs.registration.EnvSpec(
        ENV, Anything, max_episode_steps=N_STEPS, disable_env_checker=True
    )
    monkeypatch.setitem(gymnasium.registry, ENV, spec)

    def use(observed=VECTOR, allowed=VECTOR):
        monkeypatch.setattr(Anything, "observation_space", observed)
        monkeypatch.setattr(Anything, "action_space", allowed)

    return use


@pytest.fixture
def collected(use, fastdt, tmp_path):
    def collect(*spaces):
        use(*spaces)
        fastdt("collect", "random", "--env", ENV, "--episodes=8", "--out", tmp_path / "data")
        return TrajectoryBuffer.load(tmp_path / "data")

    return collect


def arrays(observations, actions):
    """A dataset that states no spaces."""
    steps = np.arange(len(actions))
    table = {"observations": observations, "actions": actions, "rewards": steps * 1.0}
    return table | {"episode_ids": steps // 6}


@pytest.mark.parametrize(("observed", "allowed"), PAIRS)
def test_a_policy_acts_as_it_was_trained_to(collected, tmp_path, observed, allowed):
    data = collected(observed := OBSERVATIONS[observed], allowed := ACTIONS[allowed])
    result = train(data, tmp_path / "run", env=ENV, **QUICK)
    assert result.mean_return == N_STEPS
    policy = Policy.load(result.checkpoint)
    model, acting = policy.checkpoint.model, policy.checkpoint.acting
    assert acting.observation_spaces(model) == spaces_of(observed)
    space = acting.action_space_for(model)
    assert space == action_space_of(allowed)

    windows = data.sample(1, N_STEPS, anchor="full", normalize=False, seed=0)
    batch = ToModelUnits(model, acting, torch.device("cpu"))(windows)
    outputs = DecisionTransformer.from_checkpoint(policy.checkpoint)(*batch)[0].detach().numpy()
    expected = space.best(outputs) if space.all_choices else np.tanh(outputs)
    policy.reset(windows.returns_to_go[0, 0])
    for t in range(N_STEPS):
        obs = acting.observation_near(model, windows.observations[0, t].ravel().astype(float))
        executed = windows.actions[0, t - 1].reshape(space.shape) if t else None
        action = policy.act(obs, 1.0, executed=executed)
        np.testing.assert_allclose(np.ravel(action), expected[t], atol=1e-4)


@pytest.mark.parametrize(
    ("observed", "allowed"),
    [
        (ROBOT, ACTIONS["multi_discrete"]),
        (OBSERVATIONS["blackjack"], ACTIONS["shifted"]),
        (Discrete(5, start=2), ACTIONS["matrix"]),
        (image(2, 8, 8), ACTIONS["binary"]),
    ],
    ids=["robot", "tuple", "discrete", "image"],
)
@pytest.mark.parametrize("method", ["finetune", "upside-down", "ppo"])
def test_online_methods_play_and_resume(collected, tmp_path, method, observed, allowed):
    data, out = collected(observed, allowed), tmp_path / "run"
    start = train(data, tmp_path / "start", env=ENV, **QUICK | {"eval_episodes": 0}).checkpoint
    settings = ROUNDS | {"updates_per_round": 4, "resume": True}
    for steps in (2, 5):
        if method == "finetune":
            result = finetune(start, data, out, **settings | {"steps": steps, "batch_size": 8})
        else:
            result = learn(method, out, **settings | {"steps": steps, "random_episodes": 8})
        assert (result.steps, result.mean_return) == (steps, N_STEPS)


@pytest.mark.parametrize(
    ("method", "goal", "allowed"),
    [
        ("her", Discrete(4, start=1), ACTIONS["multi_discrete"]),
        ("her", MultiBinary(3), ACTIONS["matrix"]),
        ("tdm", VECTOR, VECTOR),
    ],
)
def test_goals_may_lie_beside_an_image(use, tmp_path, monkeypatch, method, goal, allowed):
    use(Dict(a=image(8, 8, 3), achieved_goal=goal, b=Discrete(3), desired_goal=goal), allowed)
    rule = {"goal_reward": "success", "goal_tolerance": 100} if method == "her" else {}
    result = learn(method, tmp_path, **ROUNDS, **rule, batch_size=8, random_episodes=8)
    assert result.mean_return == N_STEPS


def test_tdm_refuses_discrete_goals(use, tmp_path):
    use(Dict(achieved_goal=Discrete(3), desired_goal=Discrete(3)))
    with pytest.raises(ValueError, match="needs continuous goals"):
        learn("tdm", tmp_path, **ROUNDS)


def test_each_value_of_an_action_has_its_own_softmax():
    choices, logits = Choices((2, 3), (-1, 4)), torch.randn(7, 5)
    each = [torch.distributions.Categorical(logits=x) for x in logits.split([2, 3], -1)]
    actions = choices.one_hot(torch.tensor([0, 6])).float()
    expected = -each[0].log_prob(torch.tensor(1)) - each[1].log_prob(torch.tensor(2))
    torch.testing.assert_close(action_loss("categorical", logits, actions, choices), expected)
    expected = each[0].entropy() + each[1].entropy()
    torch.testing.assert_close(entropy("categorical", logits, choices, 0), expected)


def test_a_trajectory_transformer_plans_shifted_choices(use, tmp_path):
    use(Discrete(120, start=-3), Discrete(3, start=-1))
    data = arrays(np.arange(24) * 5 - 3, np.full(24, -1))
    result = train(data, tmp_path, model="trajectory", env=ENV, beam_width=2, **QUICK)
    policy = Policy.load(tmp_path)
    assert (result.mean_return, policy.checkpoint.model.bins, policy.act(7)) == (N_STEPS, 120, -1)
    assert policy.plan().actions[0] == -1


@pytest.mark.parametrize(
    ("spaces", "settings", "message"),
    [
        ((ROBOT,), {}, r"not images.*front: Image\(12, 10, 3\)"),
        ((VECTOR, MultiBinary(2)), {}, r"one choice, not MultiBinary\(2\)"),
        ((Discrete(16),), {"bins": 8}, "at least 16"),
    ],
)
def test_a_trajectory_transformer_refuses_the_rest(collected, tmp_path, spaces, settings, message):
    with pytest.raises(ValueError, match=message):
        train(collected(*spaces), tmp_path / "run", model="trajectory", **QUICK, **settings)


@pytest.mark.parametrize(
    ("observed", "observations"),
    [
        (Discrete(16), np.arange(24) % 14),
        (Discrete(16), np.arange(24.0)[:, None] % 14),
        (MultiDiscrete(np.full((3, 3, 2), 5)), np.ones((24, 3, 3, 2), np.uint8)),
        (Box(0, 99, ()), np.arange(24)),
        (OBSERVATIONS["blackjack"], np.arange(72).reshape(24, 3) % 2),
    ],
)
def test_the_environments_spaces_win_over_guesses(use, tmp_path, observed, observations):
    use(observed, allowed := MultiDiscrete([4, 5], start=[-1, 0]))
    data = arrays(observations, np.arange(48).reshape(24, 2) % 3)
    assert train(data, tmp_path, env=ENV, **QUICK).mean_return == N_STEPS
    acting = load_checkpoint(tmp_path).acting
    assert acting.observation_keys == spaces_of(observed)
    assert acting.action_space == action_space_of(allowed)


@pytest.mark.parametrize(
    ("spaces", "message"),
    [
        ((Dict(cell=Discrete(9)), Discrete(3)), r"observation cell 9 in episode 1.*Discrete\(9\)"),
        ((Dict(cell=VECTOR), Discrete(3)), r"\{cell: Box\(3\)\}, which differ in 'cell'"),
        ((Dict(room=Discrete(24)), Discrete(3)), "differ in 'cell'"),
        ((Dict(cell=Discrete(24)), Discrete(3, start=1)), "holds action 0"),
        ((Dict(cell=Discrete(24)), Box(0, 2, (1,))), r"are Discrete\(3\), but the environment's"),
        ((Dict(cell=Discrete(24)), Tuple([Discrete(3)])), "must be one array"),
    ],
)
def test_a_mismatch_is_refused_by_name(use, tmp_path, spaces, message):
    use(*spaces)
    with pytest.raises(ValueError, match=message):
        train(arrays({"cell": np.arange(24)}, np.arange(24) % 3), tmp_path, env=ENV, **QUICK)


@pytest.mark.parametrize("other", [(Discrete(64), Discrete(4)), (Discrete(16), Discrete(5))])
def test_choices_that_a_dataset_states_must_be_the_environments(collected, use, tmp_path, other):
    data = collected(Discrete(16), Discrete(4))
    use(*other)
    with pytest.raises(ValueError, match=r"does not fit.*Discrete\((16|4)\).*Discrete\((64|5)\)"):
        train(data, tmp_path / "run", env=ENV, **QUICK)


def test_only_numbers_are_scaled_clipped_and_ignored(tmp_path):
    rng = np.random.default_rng(0)
    observations = {
        "a": rng.integers(256, size=(24, 6, 6, 3), dtype=np.uint8),
        "b": np.where(np.arange(24) == 3, 900, 5 + np.arange(24) % 3),  # not an outlier
        "c": np.full(24, 2),  # not ignored
        "d": np.stack([rng.normal(size=24), np.full(24, 7.0)], 1),
    }
    space = Dict(a=image(6, 6, 3), b=Discrete(999, start=5), c=Discrete(3), d=Box(-9, 9, (2,)))
    data = TrajectoryBuffer.load(arrays(observations, np.arange(24) % 3), observation_space=space)
    with pytest.warns(UserWarning, match=r"constant in the data: obs\['d'\]\[1\]$"):
        policy = load_checkpoint(train(data, tmp_path, **QUICK).checkpoint)
    acting = policy.acting
    assert (acting.state_mean[108:110], acting.state_std[108:110]) == ((5, 0), (1, 1))
    assert np.flatnonzero(np.abs(acting.state_high) < 1e9).tolist() == [111]
    assert (acting.data_high[:2], len(acting.data_high)) == ((900, 2), 4)
    unused = ~policy.weights["embed_state.project.weight"].any(0)
    assert np.flatnonzero(unused).tolist() == [policy.model.n_state_features - 1]


def test_a_board_of_bytes_is_not_scaled_as_pixels(tmp_path):
    boards = np.random.default_rng(0).integers(3, size=(24, 3, 3), dtype=np.uint8)
    train(arrays(boards, np.arange(24) % 3), tmp_path, **QUICK)
    np.testing.assert_allclose(
        load_checkpoint(tmp_path).acting.state_std, boards.std(0).ravel(), 0.05
    )


@pytest.mark.parametrize(
    ("observed", "keys", "size"),
    [
        (Discrete(16), (), 1),
        (Dict(a=Discrete(4), b=image(2, 2, 3)), (Space("a", ()), Space("b", (2, 2, 3))), 13),
    ],
)
@pytest.mark.filterwarnings("ignore:far outside")
def test_a_policy_may_read_any_array_as_plain_numbers(use, observed, keys, size):
    use(observed, Box(-np.inf, np.inf, (3,)))
    start = random_checkpoint(replace(SMALL, state_shape=(size,)), observation_keys=keys)
    assert evaluate(Policy(start, num_envs=2), ENV, 2).mean_return == N_STEPS


def test_a_run_that_hashed_images_and_choices_as_floats_resumes(tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(256, size=(24, 6, 6, 3), dtype=np.uint8)
    data, fingerprint = arrays({"camera": pixels}, pixels[:, 0, 0] % 3), learner.fingerprint
    with monkeypatch.context() as patch:
        patch.setattr(learner, "fingerprint", partial(fingerprint, as_floats=True))
        train(data, tmp_path, **QUICK)
    assert train(data, tmp_path, resume=True, steps=3).steps == 3


def test_a_tuple_comes_as_a_dict_and_text_is_left_out(use):
    use(observed := Tuple([Discrete(3), ROBOT]))
    policy = Policy(checkpoint_for(observed), num_envs=2)
    batch = next(rollout(policy, make_envs(ENV, 2, 0))).observations
    assert (list(batch), batch["0"].shape) == (["0", "1"], (2,))
    assert batch["1"].keys() == samples(ROBOT, 1)[0].keys() - {"mission"}


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("FrozenLake-v1", []),
        ("gymnasium:FrozenLake-v1", ["--env-option=is_slippery=false"]),
        ("Taxi-v3", []),
        ("gymnasium:Taxi-v4", []),
        ("Blackjack-v1", []),
        ("gymnasium:Blackjack-v1", []),
        ("MiniGrid-Empty-5x5-v0", []),
        ("fastdt/Dials-v0", []),
        ("fastdt/CameraReach-v0", []),
    ],
)
@pytest.mark.filterwarnings("ignore:the policy ignores")
def test_collect_train_and_eval_in_turn(fastdt, tmp_path, env, options):
    data, run, where = tmp_path / "data", tmp_path / "run", ["--env", env, *options]
    assert "wrote" in fastdt("collect", "random", *where, "--episodes=4", "--out", data)
    assert "wrote" in fastdt("train", data, "--out", run, *TINY_FLAGS)
    assert len(json.loads(fastdt("eval", run, *where, "--episodes=2", "--json"))["returns"]) == 2
