"""Makes each call on a plain model and on its accelerated twin, and compares all they return."""

import numpy as np
import torch

from fastdt import accelerate
from fastdt.interop.accelerate.patch import Method


def assert_same(actual, expected, padded=0.0):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.distributions.TransformedDistribution):
        for moment in ("mean", "stddev"):
            assert_same(*(getattr(x.base_dist, moment) for x in (actual, expected)), padded)
    elif hasattr(expected, "keys"):
        assert list(actual.keys()) == list(expected.keys())
        for key in expected.keys():  # noqa: SIM118 (a TensorDict iterates over its rows)
            assert_same(actual[key], expected[key], padded)
    elif isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, padded)
    elif isinstance(expected, torch.Tensor | np.ndarray):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        actual, expected = (
            torch.as_tensor(x).detach().double().numpy() for x in (actual, expected)
        )
        assert np.isfinite(actual).all()
        real = np.s_[:, round(padded * actual.shape[1]) :] if actual.ndim == 3 else ...
        tolerance = 2e-5 * max(1, float(abs(expected[real]).max()))
        np.testing.assert_allclose(actual[real], expected[real], rtol=0, atol=tolerance)
    else:
        assert actual == expected


def holders(model):
    """The objects whose methods `accelerate` may replace."""
    return list(model.modules()) if isinstance(model, torch.nn.Module) else [model.algo]


def built(build, *args, **options):
    """Always the same model, with weights that are large enough to show a slip."""
    torch.manual_seed(0)
    model = build(*args, **options)
    module = model if isinstance(model, torch.nn.Module) else model.algo.impl.modules.transformer
    for weight in module.eval().parameters():
        size = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1
        weight.data += 0.5 * size * torch.randn(weight.shape)
    return model


class Twins:
    def __init__(self, build, *args, frozen=False, **options):
        self.plain = built(build, *args, **options)
        self.accelerated = accelerate(built(build, *args, **options), frozen=frozen)
        self.n_declined = 0  # calls that the accelerated model's own code answered
        for holder in holders(self.accelerated):
            for method in vars(holder).values():
                if isinstance(method, Method):
                    method._run_original = self._counted(method._run_original)
                    self.patch = method.patch

    def _counted(self, original):
        def call(*args, **kwargs):
            self.n_declined += not self.patch._busy.locked()  # not for the self-check
            return original(*args, **kwargs)

        return call

    def __iter__(self):
        return iter((self.plain, self.accelerated))

    def __call__(self, method, *args, padded=0.0, **kwargs):
        expected, actual = (getattr(model, method)(*args, **kwargs) for model in self)
        assert_same(actual, expected, padded)
        return actual
