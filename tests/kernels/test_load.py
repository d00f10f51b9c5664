"""Loading onto a GPU: its check, its errors, and the graphs that it captures."""

import gc
import json
from dataclasses import replace

import pytest
import torch

from fastdt import Policy
from fastdt.checkpoint import Checkpoint
from fastdt.engines.cuda import engine, gpu, network
from support.models import SPECS
from tests.episodes import SMALL, assert_close, play, random_checkpoint, random_episode
from tests.kernels.twins import ON_GPU, needs_gpu, needs_stand_in

TINY = replace(SMALL, n_layers=1, n_heads=1, context=2, width=16)


def settings():
    return (
        gc.isenabled(),
        torch.is_grad_enabled(),
        torch.get_float32_matmul_precision(),
        torch.get_num_threads(),
        torch.random.get_rng_state().tolist(),
        ON_GPU and (torch.cuda.current_stream(), torch.cuda.get_rng_state().tolist()),
    )


def test_a_whole_load_leaves_no_history_and_no_setting_changed(full_cuda):
    if full_cuda:
        full_cuda.run_warm_ups = True
    checkpoint, episode, before = random_checkpoint(TINY), random_episode(TINY, 4), settings()
    with torch.inference_mode(), torch.autocast("cpu"):
        policy = Policy(checkpoint, device="cuda")
    assert_close(play(policy, episode), play(Policy(checkpoint), episode))
    assert settings() == before


@pytest.mark.parametrize("attention", ["window", "sliding"])
def test_the_check_at_load_covers_a_reward_head(full_cuda, attention):
    checkpoint = random_checkpoint(replace(TINY, attention=attention, reward_head=True))
    episode, policy = random_episode(TINY, 2), Policy(checkpoint, device="cuda")
    assert_close(play(policy, episode), play(Policy(checkpoint), episode))


def test_a_wrong_rebuild_is_caught_at_load(full_cuda, monkeypatch):
    rebuild = network.PolicyNetwork.rebuild
    monkeypatch.setattr(
        network.PolicyNetwork, "rebuild", lambda self, steps: rebuild(self, steps * 0)
    )
    with pytest.raises(RuntimeError, match=r"differs from PyTorch .* at step 2"):
        Policy(random_checkpoint(TINY), device="cuda")


def test_an_error_just_past_the_promised_one_is_caught_at_load(full_cuda, monkeypatch):
    checkpoint = random_checkpoint(TINY)
    weights = checkpoint.weights | {"head.bias": checkpoint.weights["head.bias"] + 4e-4}
    program = engine.compile_policy(TINY, weights, fewest_ops=True)
    monkeypatch.setattr(engine, "compile_policy", lambda *_, **__: program)
    with pytest.raises(RuntimeError, match=r"differs from PyTorch by 0\.0004 at step 0"):
        Policy(checkpoint, device="cuda")


@needs_stand_in
@pytest.mark.parametrize(
    ("model", "n_step", "n_rebuild"), [("gym", 11, 8), ("online_dt", 22, 24), ("atari", 32, 22)]
)
def test_launches_of_a_step_and_of_a_rebuild(cuda, model, n_step, n_rebuild):
    Policy(random_checkpoint(SPECS[model]), device="cuda")
    step, _, rebuild, *_ = cuda.graphs
    assert (len(step.launches), len(rebuild.launches)) == (n_step, n_rebuild), step.launches


@needs_stand_in
def test_a_step_is_one_replay_and_returns_before_the_rebuild(cuda):
    policy, episode = Policy(random_checkpoint(TINY), device="cuda"), random_episode(TINY, 3)
    play(policy, episode)
    cuda.counts.clear()
    n_graphs = len(cuda.graphs)
    policy.act(episode.observations[0])
    assert cuda.counts == {"replays": 2}
    assert cuda.pending() >= len(cuda.graphs[2].launches)
    policy.reset()
    policy.act(episode.observations[0])
    assert len(cuda.graphs) == n_graphs


@needs_stand_in
def test_a_graph_that_fails_is_an_error_and_no_hang(cuda):
    policy = Policy(random_checkpoint(TINY), device="cuda")
    cuda.graphs[0].nodes.insert(0, ("fault", lambda: 1 / 0))
    with pytest.raises(RuntimeError, match="CUDA driver error 719"):
        policy.act([0.0] * 5)
    cuda.failure = None


@pytest.mark.parametrize(
    ("count", "capability", "name", "message"),
    [
        (0, None, "cuda", "needs an NVIDIA GPU.*use device='cpu'"),
        (2, (9, 0), "cuda:2", "the last GPU is 'cuda:1'"),
        (1, (7, 5), "cuda:0", "capability 7.5"),
        (1, (9, 0), "cuda:one", "device must be"),
    ],
)
def test_a_gpu_that_cannot_serve_is_an_error(monkeypatch, count, capability, name, message):
    pretend(monkeypatch, count, capability)
    with pytest.raises(ValueError, match=message):
        Policy(random_checkpoint(), device=name)


def pretend(monkeypatch, count, capability):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: count - 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)


def test_a_device_without_an_index_is_the_current_one(monkeypatch):
    pretend(monkeypatch, 3, (8, 0))
    assert [gpu.find_device(name).index for name in ("cuda", "cuda:0", "cuda:1")] == [2, 0, 1]


def test_float16_is_refused_where_it_cannot_work(cuda):
    checkpoint = random_checkpoint(TINY)
    with pytest.raises(ValueError, match="needs device='cuda'"):
        Policy(checkpoint, precision="float16")
    name = "blocks.0.mlp_out.weight"
    weights = checkpoint.weights | {name: 1e7 * checkpoint.weights[name]}
    with pytest.raises(ValueError, match="too large for precision='float16'"):
        Policy(Checkpoint(TINY, checkpoint.acting, weights), device="cuda", precision="float16")


def test_bench_shows_both_devices(cuda, tmp_path, capsys):
    main = pytest.importorskip("fastdt.cli", reason="the commands need Gymnasium").main
    random_checkpoint(replace(TINY, context=1)).save(tmp_path)
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["bench", str(tmp_path), "--gpu", "cuda", "--steps", "1", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["latency_us"].keys() == {"fastdt", "fastdt_gpu", "pytorch"}
    assert report["gpu"]["kernels"] == "triton"
    assert report["gpu"]["largest_difference"] < 1e-4


def test_bench_says_why_it_leaves_out_a_gpu(tmp_path, capsys, monkeypatch):
    main = pytest.importorskip("fastdt.cli", reason="the commands need Gymnasium").main
    random_checkpoint(TINY).save(tmp_path)
    pretend(monkeypatch, 1, (7, 5))
    command = ["bench", str(tmp_path), "--steps", "1", "--json"]
    with pytest.raises(SystemExit, match=r"^0$"):
        main(command)
    out, errors = capsys.readouterr()
    assert json.loads(out)["gpu"] is None and "capability 7.5" in errors
    for name, message in [("cuda", "capability 7.5"), ("cpu", "--gpu must be")]:
        with pytest.raises(SystemExit, match=message):
            main([*command, "--gpu", name])


@needs_gpu
def test_memory_stays_flat_and_is_given_back():
    checkpoint, episode = random_checkpoint(), random_episode(length=2000)
    play(Policy(checkpoint, device="cuda"), episode)
    gc.collect()
    before = torch.cuda.memory_allocated()
    policy = Policy(checkpoint, device="cuda")
    loaded = torch.cuda.memory_allocated()
    play(policy, episode)
    assert torch.cuda.memory_allocated() == loaded
    del policy
    gc.collect()
    assert torch.cuda.memory_allocated() == before


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_second_gpu():
    checkpoint, episode = random_checkpoint(), random_episode()
    policy = Policy(checkpoint, device="cuda:1")
    assert_close(play(policy, episode), play(Policy(checkpoint), episode))
    policy.reset()
    with pytest.raises(ValueError, match="obs is on cuda:0"):
        policy.act(torch.zeros(5, device="cuda:0"))
    assert policy.act(torch.zeros(5, device="cuda:1")).device.index == 1
    assert torch.cuda.current_device() == 0
