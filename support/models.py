"""Published models, at their full sizes."""

from fastdt.spec import ATARI_CONVS, ATARI_EMBEDDING, ModelSpec

SPECS = {
    "gym": ModelSpec((11,), 3),
    "online_dt": ModelSpec(
        (11,), 3, width=512, n_layers=4, n_heads=4, head="gaussian", n_timesteps=0
    ),
    "atari": ModelSpec(
        (4, 84, 84),
        6,
        n_layers=6,
        n_heads=8,
        context=30,
        head="categorical",
        activation="gelu",
        convs=ATARI_CONVS,
        **ATARI_EMBEDDING,
    ),
}

# Of the public checkpoint dt/humanoid_kzl.ckpt.
HUMANOID_FACTS = {
    "n_heads": 1,
    "context": 20,
    "activation": "relu",
    "state_mean": 0,
    "state_std": 1,
    "return_scale": 1000,
    "target_return": 7000,
}
