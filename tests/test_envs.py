from dataclasses import replace

import envpool
import gymnasium
import numpy as np
import pytest

from fastdt import Policy
from fastdt.envs import Evaluation, evaluate, make_envs, rollout, trial
from fastdt.envs.envpool_tasks import options_used
from fastdt.envs.rollout import RandomAgent
from tests.episodes import SMALL, VARIANTS, Episode, assert_close, play, random_checkpoint

HOPPER = replace(SMALL, state_shape=(11,))
GENTLE = 0.003
CARTPOLE = replace(SMALL, state_shape=(4,), n_actions=2, head="categorical")


def gentle_checkpoint(spec):
    """Its weak actions leave the moment of falling to each episode's start."""
    return random_checkpoint(spec, action_scale=GENTLE)


def assert_each_episode_as_if_alone(checkpoint, episodes):
    """Each episode is a list of (observation, action, reward)."""
    assert len({len(episode) for episode in episodes}) > 2  # they ended at different times
    for episode in episodes:
        observations, actions, rewards = zip(*episode, strict=True)
        assert_close(
            actions, play(Policy(checkpoint), Episode(observations, rewards)), 1e-4 * GENTLE
        )


def split_episodes(transitions):
    running, finished = {}, []
    for step in transitions:
        for row, env in enumerate(step.env_ids):
            entry = step.observations[row], step.actions[row], step.rewards[row]
            running.setdefault(env, []).append(entry)
            if step.terminated[row] or step.truncated[row]:
                finished.append(running.pop(env))
    assert not running
    return finished


@pytest.mark.parametrize("batch_size", [8, 3], ids=["synchronous", "asynchronous"])
def test_the_documented_envpool_loop(batch_size):
    checkpoint = gentle_checkpoint(HOPPER)
    policy = Policy(checkpoint, num_envs=8)
    envs = envpool.make_gymnasium("Hopper-v4", num_envs=8, batch_size=batch_size)
    running, finished, last_actions = {}, [], {}
    envs.async_reset()
    while len(finished) < 30:
        obs, reward, terminated, truncated, info = envs.recv()
        ids, first = info["env_id"], info["elapsed_step"] == 0
        actions = policy.act(obs, reward, first=first, env_ids=ids)
        envs.send(actions, ids)

        for row, env in enumerate(ids):
            if not first[row]:
                running.setdefault(env, []).append((*last_actions[env], reward[row]))
            last_actions[env] = obs[row].copy(), actions[row]
            if terminated[row] or truncated[row]:
                finished.append(running.pop(env))
    assert_each_episode_as_if_alone(checkpoint, finished)


@pytest.mark.parametrize(
    ("spec", "env"),
    [(HOPPER, "Hopper-v4"), (CARTPOLE, lambda: gymnasium.make("CartPole-v1"))],
    ids=["envpool", "gymnasium"],
)
def test_rollout_plays_each_episode_as_if_alone(spec, env):
    checkpoint = gentle_checkpoint(spec)
    episodes = split_episodes(rollout(Policy(checkpoint, num_envs=4), make_envs(env, 4, 0), 18))
    assert len(episodes) == 18
    assert_each_episode_as_if_alone(checkpoint, episodes)


def test_the_auto_reset_step_never_shows():
    envs = make_envs("Hopper-v4", 2, 0, max_episode_steps=3)
    steps = list(rollout(Policy(random_checkpoint(HOPPER), num_envs=2), envs, 6))
    assert [len(episode) for episode in split_episodes(steps)] == [3] * 6
    assert all((step.rewards != 0).all() for step in steps)
    assert (steps[1].next_observations == steps[2].observations).all()
    assert (steps[2].next_observations != steps[3].observations).all()


@pytest.mark.parametrize("env", ["CartPole-v1", lambda: gymnasium.make("CartPole-v1")])
def test_every_seed_and_environment_has_its_own_stream(env):
    starts = [make_envs(env, 8, seed).reset(np.arange(8)) for seed in (0, 1, 0)]
    assert len(np.unique(np.concatenate(starts[:2]), axis=0)) == 16
    assert (starts[0] == starts[2]).all()


class FixedLength(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (5,))
    action_space = gymnasium.spaces.Box(-1, 1, (3,))

    def __init__(self, lengths):
        self.length = next(lengths)

    def reset(self, *, seed=None, options=None):
        self.left = self.length
        return np.zeros(5, np.float32), {}

    def step(self, action):
        self.left -= 1
        return np.zeros(5, np.float32), 1.0, self.left == 0, False, {}


def test_short_episodes_are_not_favoured():
    policy = Policy(random_checkpoint(), num_envs=2)
    result = evaluate(policy, FixedLength, 6, env_options={"lengths": iter([1, 50])})
    assert result.returns == result.lengths == [1, 1, 1, 50, 50, 50]


def test_a_single_policy_evaluates_in_its_stored_environment():
    checkpoint = random_checkpoint(HOPPER, env_id="Hopper-v4")
    single, batched = (evaluate(Policy(checkpoint, num_envs=n), episodes=2) for n in (None, 1))
    assert single.returns == pytest.approx(batched.returns, rel=1e-3)


def test_dict_and_image_environments():
    keys = [{"name": "desired_goal", "shape": [2]}, {"name": "observation", "shape": [4]}]
    maze = random_checkpoint(replace(SMALL, state_shape=(6,), n_actions=2), observation_keys=keys)
    pong = random_checkpoint(replace(VARIANTS["kzl_atari"], n_actions=6))
    for checkpoint, env in ((maze, "PointMaze_UMaze-v3"), (pong, "Pong-v5")):
        for num_envs in (None, 2):
            policy = Policy(checkpoint, num_envs=num_envs)
            assert evaluate(policy, env, 3, env_options={"max_episode_steps": 9}).lengths == [9] * 3


def test_an_environment_cannot_change_the_recorded_action():
    def scaled_in_place():
        env = gymnasium.make("Pendulum-v1")
        return gymnasium.wrappers.TransformAction(env, lambda x: np.multiply(x, 0, out=x), None)

    envs = make_envs(scaled_in_place, 2, 0)
    assert next(rollout(RandomAgent(envs.action_space, 2, 0), envs)).actions.all()


def test_nested_observations_are_played_past_an_episodes_end():
    def nested():
        env = gymnasium.make("Pendulum-v1", max_episode_steps=2)
        return gymnasium.wrappers.TransformObservation(env, lambda x: {"arm": {"angle": x}}, None)

    envs = make_envs(nested, 2, 0)
    steps = rollout(RandomAgent(envs.action_space, 2, 0), envs, 3)
    assert [len(step.observations["arm"]["angle"]) for step in steps] == [2, 2, 1, 1]


@pytest.mark.parametrize("option", [{"dense": "no"}, {"distance": "far"}, {"max_steps": 2.5}])
def test_the_point_mass_refuses_options_of_another_type(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        make_envs("fastdt/PointMass-v0", 1, 0, **option)


def test_d4rl_score():
    assert Evaluation("Hopper-v4", [-20.272305, 3234.3], [1, 1]).normalized_score == pytest.approx(
        50
    )
    assert Evaluation("HopperStand-v1", [1], [1]).normalized_score is None


@pytest.mark.parametrize(
    ("spec", "env", "options", "message"),
    [
        (SMALL, "Hopper-v4", {}, r"Box\(5\), but the environment's are Box\(11\)"),
        (replace(HOPPER, n_actions=2), "Hopper-v4", {}, r"actions are Box\(2\)"),
        (replace(CARTPOLE, n_actions=3), "CartPole-v1", {}, r"actions are Discrete\(3\)"),
        (HOPPER, "Hoper-v4", {}, "neither EnvPool nor Gymnasium"),
        (HOPPER, "Hopper-v4", {"gravity": 1}, "no option 'gravity'"),
        (HOPPER, "Hopper-v4", {"post_constraint": "no"}, "post_constraint must be true or false"),
        (HOPPER, "Hopper-v4", {"num_threads": -1}, "num_threads must be between 0 and"),
        (HOPPER, "Hopper-v4", {"frame_skip": 0}, "frame_skip must be between 1 and"),
        (HOPPER, "Pong-v5", {"noop_max": 0}, "noop_max must be between 1 and"),
        (HOPPER, "Pong-v5", {"task": "x"}, "with task='x': ROM file .* not found"),
        (HOPPER, "MiniGrid-Empty-5x5-v0", {"size": 0}, "with size=0: Check failed: InBounds"),
        (HOPPER, None, {}, "names no environment"),
    ],
)
def test_a_wrong_environment_is_refused(spec, env, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(Policy(random_checkpoint(spec)), env, env_options=options)


def test_options_that_hang_envpool_are_refused(monkeypatch):
    monkeypatch.setattr(trial, "TIMEOUT_SECONDS", 2)
    with pytest.raises(ValueError, match="did not end within 2 s"):
        make_envs("MiniGrid-Empty-Random-5x5-v0", 1, 0, size=3)  # no cell is free for the agent


def test_options_that_survive_their_trial_apply():
    envs = make_envs("MiniGrid-Empty-5x5-v0", 1, 0, agent_view_size=5)
    assert envs.reset(np.arange(1))["image"].shape == (1, 5, 5, 3)


def test_options_take_numbers_as_people_type_them():
    options = {"max_episode_steps": 2e1, "healthy_reward": 2, "healthy_z_min": -np.inf}
    options |= {"terminate_when_unhealthy": False}
    result = evaluate(Policy(random_checkpoint(HOPPER)), "Hopper-v4", 1, env_options=options)
    assert result.lengths == [20]


def test_a_checkpoint_cannot_have_a_module_imported():
    with pytest.raises(ValueError, match="imports a module"):
        evaluate(Policy(random_checkpoint(env_id="this:Env-v0")))


def move_default(monkeypatch, env, **defaults):
    """As a later release of EnvPool might."""
    *classes, registered = envpool.registration.registry.specs[env]
    monkeypatch.setitem(envpool.registration.registry.specs, env, (*classes, registered | defaults))


def returns_in(env, spec=HOPPER, given=None, **stored):
    policy = Policy(random_checkpoint(spec, env_id=env, env_options=stored))
    return evaluate(policy, episodes=1, env_options=given).returns


def test_stored_options_outlast_a_change_of_defaults(monkeypatch):
    stored = options_used("Hopper-v4", {"healthy_reward": 2.0})
    assert stored.items() >= {"healthy_reward": 2.0, "post_constraint": False}.items()
    assert not stored.keys() & {"seed", "num_threads", "base_path", "xml_file"}
    before = returns_in("Hopper-v4", healthy_reward=2.0)
    move_default(monkeypatch, "Hopper-v4", frame_skip=2, ctrl_cost_weight=0.5)
    assert returns_in("Hopper-v4", **stored) == before != returns_in("Hopper-v4", healthy_reward=2)


def test_a_policy_that_stores_no_options_keeps_its_observations(monkeypatch):
    humanoid = replace(SMALL, state_shape=(376,), n_actions=17)
    without, with_forces = (
        returns_in("Humanoid-v4", humanoid, post_constraint=value) for value in (False, True)
    )
    move_default(monkeypatch, "Humanoid-v4", post_constraint=True)
    assert returns_in("Humanoid-v4", humanoid) == without != with_forces
    assert returns_in("Humanoid-v4", humanoid, post_constraint=True) == with_forces
    assert options_used("Humanoid-v4", {})["post_constraint"] is False


def test_an_option_of_another_release_is_named_and_can_be_left_out():
    with pytest.raises(ValueError, match=r"no option 'wind' or 'rain' \(NAME=null"):
        returns_in("Hopper-v4", wind=1, rain=2)
    assert returns_in("Hopper-v4", given={"wind": None}, wind=1) == returns_in("Hopper-v4")


class Answers(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def __init__(self, reward=1.0, terminated=True, info=(), **attributes):
        self.answer = np.zeros(2), reward, terminated, False, dict(info)
        vars(self).update(attributes)

    def reset(self, *, seed=None, options=None):
        return np.zeros(2), {}

    def step(self, action):
        return self.answer


def first_step(env, **options):
    envs = make_envs(env, 2, 0, **options)
    return next(rollout(RandomAgent(envs.action_space, 2, 0), envs))


@pytest.mark.parametrize(
    ("env", "options", "reason"),
    [
        ("Go9x9-v1", {}, "has several agents"),
        ("MarlGrid-1AgentCluttered15x15-v0", {"n_agents": 2}, "has several agents"),
        ("Craftax-Symbolic-AutoReset-v1", {}, "resets within the step"),
        ("Craftax-Symbolic-v1", {"auto_reset": True}, "resets within the step"),
        ("mo-hopper-v4", {}, "gives a vector of rewards"),
        (Answers, {"reward": np.ones(2)}, "gives a vector of rewards"),
        (Answers, {"possible_agents": ["a", "b"]}, "has several agents"),
        (Answers, {"reward": [1, 1], "terminated": [True, True]}, "has several agents"),
        (Answers, {"info": {"final_obs": np.ones(2)}}, "resets within the step"),
    ],
)
def test_a_task_that_would_be_played_wrongly_is_refused_by_name(env, options, reason):
    if env == "mo-hopper-v4" and env not in envpool.list_all_envs():
        pytest.skip("this release of EnvPool has no task with vector rewards")
    name = getattr(env, "__name__", env)
    with pytest.raises(ValueError, match=f"^{name} cannot be played: it {reason}"):
        first_step(env, **options)


def test_a_reward_may_be_an_array_of_one_number():
    assert first_step(Answers, reward=np.array([2.0])).rewards.tolist() == [2, 2]
