"""A round of Online DT's collection and relabelling, beside the same in eager PyTorch and NumPy."""

from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from transformers import DecisionTransformerModel

from benchmarks.harness import take_turns, timed
from benchmarks.peers.runtimes import transformers_config
from fastdt import TrajectoryBuffer
from fastdt.envs import make_envs
from fastdt.models import DecisionTransformer
from fastdt.models.untrained import untrained
from fastdt.spec import ActingSpec, ModelSpec
from fastdt.training.run.processes import use_threads
from fastdt.training.run.rounds import play, playing_policy

TARGET, ROUNDS, THREADS = 5, 2, (1, 2)
PRECISIONS, JUDGED = ("float32", "int16", "int8"), "int16"
GYM = ModelSpec((11,), 3, head="gaussian")
CASES = {  # the model, episodes a round (the paper plays one), and their steps
    "gym": (GYM, 1, 1000),
    "gym_8_envs": (GYM, 8, 200),
    "online_dt": (replace(GYM, width=512, n_layers=4, n_heads=4, context=5, n_timesteps=0), 1, 300),
}


def transformers_model(spec):
    config = transformers_config(
        spec, state_dim=spec.state_size, act_dim=spec.n_actions, hidden_size=spec.width
    )
    model = DecisionTransformerModel(config).eval()
    model.predict_action = torch.nn.Linear(spec.width, spec.n_outputs)
    return lambda returns, states, actions, timesteps: (
        model(states, actions, None, returns[..., None], timesteps).action_preds
    )


@torch.inference_mode()
def eager_round(model, spec, envs, steps):
    """With no padding, no input checks and no episode that ends early."""
    n, ids, rng = envs.num_envs, np.arange(envs.num_envs), np.random.default_rng(0)
    states = np.zeros((n, steps + 1, spec.state_size), np.float32)
    actions = np.zeros((n, steps, spec.n_actions), np.float32)
    rewards, to_go = np.zeros((n, steps)), np.full((n, steps + 1), 7.2, np.float32)
    inputs = to_go, states, actions, np.tile(np.arange(steps), (n, 1))
    states[:, 0] = envs.reset(ids)
    for t in range(steps):
        window = (torch.from_numpy(x[:, max(t + 1 - spec.context, 0) : t + 1]) for x in inputs)
        mean, raw = np.split(model(*window)[:, -1].numpy(), 2, -1)
        actions[:, t] = np.tanh(rng.normal(mean, np.exp(-5 + 3.5 * (np.tanh(raw) + 1))))
        states[:, t + 1], rewards[:, t], *_ = envs.step(actions[:, t], ids)
        to_go[:, t + 1] = to_go[:, t] - rewards[:, t] / 1000
    return states, actions, rewards[:, ::-1].cumsum(1)[:, ::-1]


@pytest.mark.parametrize("name", CASES)
def test_round(benchmark, tables, name):
    spec, episodes, steps = CASES[name]
    options = {"terminate_when_unhealthy": False, "max_episode_steps": steps}
    checkpoint = untrained(spec, ActingSpec(target_return=7200, return_scale=1000, sample=True))
    policies = {}
    for precision, threads in product(PRECISIONS, THREADS):
        with use_threads(threads):
            policies[precision, threads] = playing_policy(checkpoint, episodes, precision, 0)
    data, zeros = TrajectoryBuffer(10**6), np.zeros((episodes, spec.n_actions))
    theirs, ours = transformers_model(spec), DecisionTransformer.from_checkpoint(checkpoint)

    def fastdt_round(precision):
        policy = policies[precision, torch.get_num_threads()]
        policy.refresh(checkpoint)
        assert play(policy, envs, episodes, data)[0] == episodes * steps

    def simulate():
        envs.reset(ids := np.arange(episodes))
        for _ in range(steps):
            envs.step(zeros, ids)

    rounds = {
        **{precision: partial(fastdt_round, precision) for precision in PRECISIONS},
        "transformers": lambda: eager_round(theirs, spec, envs, steps),
        "fastdt's PyTorch model": lambda: eager_round(ours, spec, envs, steps),
        "the simulator alone": simulate,
    }

    def turn(threads, contender):
        with use_threads(threads):
            return [1e6 * timed(rounds[contender])[0] / steps / episodes]

    with closing(make_envs("Hopper-v4", episodes, 0, **options)) as envs:
        times = take_turns({key: partial(turn, *key) for key in product(THREADS, rounds)}, ROUNDS)
        with use_threads(max(THREADS)):
            benchmark.pedantic(rounds[JUDGED], rounds=1)

    micros = {contender: [min(times[n, contender]) for n in THREADS] for contender in rounds}
    peers = micros["transformers"] + micros["fastdt's PyTorch model"]
    speedups = {each: min(peers) / min(micros[each]) for each in PRECISIONS}  # at the best threads
    benchmark.extra_info.update(micros, speedups=speedups)
    tables[f"Collection, µs a step on 1 → 2 threads (target {TARGET}x in {JUDGED})"].append(
        {"Case": name}
        | {who: f"{one:,.0f} → {two:,.0f}" for who, (one, two) in micros.items()}
        | {f"Speed-up in {precision}": f"{each:.1f}x" for precision, each in speedups.items()}
    )
    assert speedups[JUDGED] >= TARGET
