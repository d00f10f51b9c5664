"""The calls into flash-attn, against stand-ins with its signatures, rules and arithmetic."""

import sys
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fastdt import Policy
from fastdt.models import DecisionTransformer
from fastdt.training.parts import fused_model
from fastdt_kernels import flash, flash_attention
from tests.episodes import VARIANTS, model_actions, play, random_checkpoint, random_episode
from tests.kernels.twins import (
    DEVICE,
    ON_GPU,
    assert_equals_twin,
    attention,
    needs_gpu,
    needs_stand_in,
    randoms,
)


@pytest.fixture(autouse=True)
def _import_afresh():
    flash._package.cache_clear()
    yield
    flash._package.cache_clear()


def attend(q, k, v, scale, causal, left=-1, dropout=0.0):
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1 and q.shape[-1] <= 256
    assert causal and q.shape[1] == k.shape[1]  # else the mask is aligned at the bottom right
    return attention(q, k, v, left + 1, scale=scale, dropout=dropout).to(q.dtype)


@pytest.fixture
def built_in(monkeypatch):
    """Leaves only PyTorch's FlashAttention, with a stand-in for its kernel if there is no GPU."""
    for name in ("flash_attn", "flash_attn.cute"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(flash, "_capability", lambda device: 9)

    def forward(q, k, v, _, __, max_q, max_k, dropout, causal, debug, *, scale=None, **window):
        assert max_q == max_k == q.shape[1] and window["window_size_right"] == 0
        return attend(q, k, v, scale, causal, window["window_size_left"], dropout), q, q, q, q

    library = torch.library.Library("aten", "IMPL")  # in force until it is collected
    library.impl("_flash_attention_forward", forward, "AutogradCPU")
    yield
    del library


@pytest.fixture
def calls(monkeypatch):
    """Installs a stand-in for flash-attn 2, and counts the calls of each entry point."""
    counts = Counter()

    def flash_attn_func(
        q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)
    ):
        counts["plain"] += 1
        return attend(q, k, v, softmax_scale, causal, window_size[0], dropout_p)

    def flash_attn_with_kvcache(q, k_cache, v_cache, *, cache_batch_idx, softmax_scale, causal):
        counts["kvcache"] += 1
        assert cache_batch_idx.dtype == torch.int32 and cache_batch_idx.is_contiguous()
        k, v = (cache.index_select(0, cache_batch_idx) for cache in (k_cache, v_cache))
        return attend(q, k, v, softmax_scale, causal)

    package = SimpleNamespace(
        flash_attn_func=flash_attn_func, flash_attn_with_kvcache=flash_attn_with_kvcache
    )
    monkeypatch.setitem(sys.modules, "flash_attn", package)
    monkeypatch.setattr(flash, "_capability", lambda device: 9)
    assert flash.flash_attn_for(half_heads()) is package  # which tries it once
    counts.clear()
    return counts


def half_heads(batch=1, size=8):
    return torch.zeros(batch, size, dtype=torch.float16, device=DEVICE)


def check_with_gradients(dtype, n_key_heads=2, **options):
    random = randoms()
    inputs = [
        random(2, 14, n, 8, dtype=dtype).requires_grad_() for n in (2, n_key_heads, n_key_heads)
    ]
    results = [attend(*inputs, **options) for attend in (flash_attention, attention)]
    assert_equals_twin(*results, dtype)
    direction = random(2, 14, 2, 8)
    gradients = [torch.autograd.grad((result * direction).sum(), inputs) for result in results]
    for ours, plain in zip(*gradients, strict=True):
        assert_equals_twin(ours, plain, dtype)


OPTIONS = [{}, {"window": 2, "tokens_per_step": 3}, {"window": 14, "scale": 0.2, "n_key_heads": 1}]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_without_the_package_pytorch_attends(built_in, dtype, options):
    check_with_gradients(dtype, **options)


@pytest.mark.parametrize("options", OPTIONS)
def test_flash_attn_4_takes_all_but_dropout(built_in, options, monkeypatch):
    windows = []

    def flash_attn_func(q, k, v, *, softmax_scale=None, causal=False, window_size=(-1, -1)):
        windows.append(window_size)
        return attend(q, k, v, softmax_scale, causal, window_size[0]), None

    package = SimpleNamespace(flash_attn_func=flash_attn_func)
    monkeypatch.setitem(sys.modules, "flash_attn.cute", package)
    check_with_gradients(torch.float16, **options)
    check_dropout(**OPTIONS[1])
    assert len(windows) == 1 + options.get("tokens_per_step", 1)  # with the trial call


@pytest.mark.parametrize("options", OPTIONS)
def test_the_package_takes_half_precision_only(calls, options):
    check_with_gradients(torch.float32, **options)
    assert not calls
    check_with_gradients(torch.float16, **options)
    assert calls == {"plain": options.get("tokens_per_step", 1)}


def check_dropout(**options):
    """With equal scores and one-hot values, the result is the attention weights themselves."""
    torch.manual_seed(0)
    equal = torch.zeros(200, 8, 1, 8, dtype=torch.float16, device=DEVICE)
    values = (equal + torch.eye(8, device=DEVICE).half()[:, None]).requires_grad_()
    whole = attention(equal, equal, values, **options)
    weights = flash_attention(equal, equal, values, dropout=0.25, **options)
    kept = weights != 0
    assert_equals_twin(weights, whole * kept / 0.75, torch.float16)
    assert kept[whole != 0].float().mean().item() == pytest.approx(0.75, abs=0.03)  # 5 deviations
    (gradient,) = torch.autograd.grad(weights.sum(), values)  # through the same weights
    assert_equals_twin(gradient[:, :, 0, 0], weights.sum(1)[:, 0], torch.float16)


@pytest.mark.parametrize("options", OPTIONS[:2])
@pytest.mark.parametrize("installed", [False, True])
def test_dropout_zeroes_attention_weights(built_in, installed, options, request):
    calls = request.getfixturevalue("calls") if installed else {}
    check_dropout(**options)
    assert bool(calls) == installed


@pytest.mark.parametrize("dropout", [-0.1, 1, float("nan")])
def test_dropout_must_be_a_probability(dropout):
    with pytest.raises(ValueError, match="dropout must be"):
        flash_attention(*randoms()(3, 1, 2, 1, 8), dropout=dropout)


def test_the_package_is_spared_what_it_cannot_do(calls):
    assert flash.flash_attn_for(half_heads(65_535, 256))
    assert flash.flash_attn_for(half_heads(size=192), dropout=0.1)
    assert not flash.flash_attn_for(half_heads(size=200), dropout=0.1)
    for shape in [(0, 8), (65_536, 8), (1, 12), (1, 264)]:
        assert not flash.flash_attn_for(half_heads(*shape))


@pytest.mark.parametrize(
    "source",
    [
        "raise ImportError('undefined symbol')",
        "x = 1",  # flash-attn-4 installs a package of the same name
        "def flash_attn_func(*_, **__): raise RuntimeError('no kernel image is available')",
    ],
    ids=["another_torch", "another_package", "another_gpu"],
)
def test_a_broken_package_counts_as_absent(source, tmp_path, monkeypatch):
    (tmp_path / "flash_attn.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(flash, "_capability", lambda device: 9)
    monkeypatch.setitem(sys.modules, "flash_attn", None)  # so that it is put back afterwards
    del sys.modules["flash_attn"]
    assert flash.flash_attn_for(half_heads()) is None


@pytest.mark.parametrize(("variant", "n_steps"), [("small", 4), ("sliding", 9), ("torchrl", 3)])
def test_the_model_trains_the_same_through_flash_attention(variant, n_steps, monkeypatch):
    model = DecisionTransformer.from_checkpoint(random_checkpoint(VARIANTS[variant])).to(DEVICE)
    random, timesteps = randoms(), torch.arange(n_steps, device=DEVICE).expand(3, -1)
    mask = timesteps >= torch.tensor([[0], [1], [n_steps - 1]], device=DEVICE)
    batch = random(3, n_steps), random(3, n_steps, 5), random(3, n_steps, 3), timesteps, mask

    def outputs_and_gradients():
        outputs = model(*batch)[mask]
        return outputs, *torch.autograd.grad(outputs.square().mean(), list(model.parameters()))

    expected = outputs_and_gradients()
    fused_model.fuse(model)
    if ON_GPU:
        with torch.autocast("cuda", torch.float16):
            assert (model(*batch)[mask] - expected[0]).abs().max() < 2e-2
    monkeypatch.setattr(fused_model, "_suits_flash_attention", lambda x: True)
    for ours, plain in zip(outputs_and_gradients(), expected, strict=True):
        assert_equals_twin(ours, plain)


def check_half_precision_episode(variant):
    spec = VARIANTS[variant]
    checkpoint, episode = random_checkpoint(spec), random_episode(spec, spec.context + 2)
    policy = Policy(checkpoint, device="cuda", precision="float16")
    assert policy.kernels == "triton, flash-attn"
    actions = play(policy, episode)
    assert np.abs(actions - model_actions(checkpoint, episode, actions)).max() < 1e-2


@needs_stand_in
@pytest.mark.parametrize("variant", ["small", "one_head"])
def test_the_package_rebuilds_half_precision_windows(cuda, calls, variant):
    cuda.run_warm_ups = True  # or the package would be given rows that no kernel has written
    check_half_precision_episode(variant)
    assert calls["kvcache"]
    assert Policy(random_checkpoint(), device="cuda").kernels == "triton"


@needs_gpu
def test_the_real_package(cuda):
    if flash.flash_attn_for(half_heads()) is None:
        pytest.skip("flash-attn is not installed")
    for options in OPTIONS:
        check_with_gradients(torch.float16, **options)
    check_dropout(**OPTIONS[1])
    check_half_precision_episode("gym")
