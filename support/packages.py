"""Models of the codebases that are packages, built as their documentation builds them."""

import numpy as np


def transformers(sizes, **options):
    from transformers import DecisionTransformerConfig, DecisionTransformerModel

    config = DecisionTransformerConfig(
        state_dim=sizes.state,
        act_dim=sizes.actions,
        hidden_size=sizes.width,
        n_layer=sizes.layers,
        n_head=sizes.heads,
        **options,
    )
    return DecisionTransformerModel(config).eval()


def torchrl(sizes, online=False, inference_context=5):
    from tensordict.nn import TensorDictModule
    from torchrl import modules

    config = modules.DecisionTransformer.DTConfig(
        n_embd=sizes.width, n_layer=sizes.layers, n_head=sizes.heads, n_inner=4 * sizes.width
    )
    network = (modules.OnlineDTActor if online else modules.DTActor)(
        sizes.state, sizes.actions, config
    )
    parameters = ["loc", "scale"] if online else ["param"]
    actor = modules.ProbabilisticActor(
        TensorDictModule(network, ["observation", "action", "return_to_go"], parameters),
        in_keys=parameters,
        distribution_class=modules.TanhNormal if online else modules.TanhDelta,
        distribution_kwargs={"low": -1.0, "high": 1.0},
    )
    wrapper = modules.DecisionTransformerInferenceWrapper(
        actor, inference_context=inference_context
    )
    return wrapper.eval()


def d3rlpy(sizes, discrete=False, state_shape=None, **options):
    """A stateful wrapper. Without options, of the model in d3rlpy's reproduction script."""
    from d3rlpy import algos, models, preprocessing

    encoder = models.VectorEncoderFactory([sizes.width], exclude_last_activation=True)
    kind = algos.DiscreteDecisionTransformerConfig if discrete else algos.DecisionTransformerConfig
    shape = {"context_size": sizes.context, "num_heads": sizes.heads, "num_layers": sizes.layers}
    rng = np.random.default_rng(0)
    mean, std = rng.normal(size=sizes.state), rng.uniform(0.5, 2, sizes.state)
    usual = {
        "encoder_factory": encoder,
        "observation_scaler": preprocessing.StandardObservationScaler(mean, std),
        "reward_scaler": preprocessing.MultiplyRewardScaler(0.001),
    }
    algo = kind(**usual | shape | options).create(device="cpu:0")
    algo.create_impl(state_shape or (sizes.state,), sizes.actions)
    return algo.as_stateful_wrapper(
        3600, (lambda logits: int(np.argmax(logits))) if discrete else None
    )
