"""`fastdt convert --to transformers`, checked with the code in its own model card."""

import re
from dataclasses import replace

import numpy as np
import pytest
import yaml
from transformers import DecisionTransformerModel

from fastdt import Policy
from fastdt.envs.demo import HOPPER
from fastdt.interop import load_checkpoint
from fastdt.spec import Space
from tests.episodes import SMALL, VARIANTS, assert_close, play, random_checkpoint, random_episode

LIMITS = {"action_offset": 1, "action_scale": [1, 2, 3], "action_low": 0, "action_high": 1.5}
CHECKPOINTS = {
    "bundled": lambda: load_checkpoint(HOPPER),
    "odd_width": lambda: random_checkpoint(VARIANTS["odd_width"], **LIMITS),
    "fed_back_clipped": lambda: random_checkpoint(
        VARIANTS["linear_head"], feed_back_clipped=True, state_low=-1, state_high=0.5, **LIMITS
    ),
    "online_dt": lambda: random_checkpoint(VARIANTS["online_dt"], delayed_rewards=True),
    "short_table": lambda: random_checkpoint(
        replace(SMALL, n_timesteps=5, reward_head=True, norm_eps=0.1, activation="identity"),
        return_low=25,
        return_scale=2,
        whole_returns=True,
    ),
    "discrete": lambda: random_checkpoint(replace(SMALL, head="categorical", activation="gelu")),
    "multi_discrete": lambda: random_checkpoint(
        replace(SMALL, head="categorical", n_actions=5),
        action_space=Space.discrete([2, 3], [4, -1]),
    ),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_transformers_and_fastdt_give_the_same_actions(fastdt, tmp_path, name):
    checkpoint, folder = CHECKPOINTS[name](), tmp_path / "exported"
    assert "wrote" in fastdt("convert", checkpoint.save(tmp_path), folder, "--to", "transformers")
    model, report = DecisionTransformerModel.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    card, names = (folder / "README.md").read_text("utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], names)
    episode = random_episode(checkpoint.model)
    expected = play(Policy(checkpoint), episode)
    assert_close(play(names["Episode"](model), episode), expected)
    assert_close(play(Policy.load(folder), episode), expected)
    assert f"target_return = {checkpoint.acting.target_return}" in card
    assert f"state_mean = {np.array(checkpoint.acting.state_mean).tolist()}" in card
    assert yaml.safe_load(card.split("---")[1])["library_name"] == "transformers"


@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        (random_checkpoint(VARIANTS["llama"]), "rms_norm=True, gated_mlp=True"),
        (random_checkpoint(VARIANTS["sliding"]), "attention=sliding"),
        (random_checkpoint(VARIANTS["no_return"]), "return_token=False"),
        (random_checkpoint(VARIANTS["small_image"]), "convs"),
        (random_checkpoint(VARIANTS["online_dt"], sample=True), "sample=True"),
    ],
)
def test_other_models_are_refused_by_name(fastdt, tmp_path, checkpoint, message):
    folder = tmp_path / "exported"
    assert message in fastdt("convert", checkpoint.save(tmp_path), folder, "--to", "transformers")
    assert not folder.exists()


def test_a_readme_is_not_replaced_unasked(fastdt, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    assert "README.md exists" in fastdt("convert", HOPPER, tmp_path, "--to", "transformers")
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [("README.md", "mine")]
    assert "writes a folder" in fastdt(
        "convert", HOPPER, tmp_path / "a.onnx", "--to", "transformers"
    )
