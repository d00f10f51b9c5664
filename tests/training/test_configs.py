"""The methods' configs, as Python, the command line and stored runs see them."""

import json
import subprocess
import sys
from dataclasses import fields
from pkgutil import iter_modules

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import fastdt as library
from fastdt.training import methods
from fastdt.training.run.folder import STATE, RunFolder
from tests.training.runs import logged

pytestmark = pytest.mark.usefixtures("no_curves")

PPO = {"env": "fastdt/Corridor-v0", "steps": 1, "width": 8, "context": 2, "eval_episodes": 0}
PPO |= {"random_episodes": 2, "episodes_per_round": 2, "env_options": {"length": 2}}


@pytest.mark.parametrize("method", [module.name for module in iter_modules(methods.__path__)])
def test_the_flags_come_from_the_config_that_the_method_uses(method):
    read, imported = (
        [(field.name, field.default) for field in fields(config)]
        for config in (methods.read_config(method), methods.load(method)[0])
    )
    assert read == imported


def test_an_offline_update_needs_only_what_gpu_machines_have():
    absent = ["gymnasium", "tomli_w", "matplotlib"]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
    script += "import fastdt.training.methods.decision_transformer"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_gae_lambda_is_also_called_trace_decay(fastdt, tmp_path):
    def stored(name):
        return RunFolder(tmp_path / name).load().settings["gae_lambda"]

    library.learn("ppo", tmp_path / "keyword", trace_decay=0.5, **PPO)
    assert logged(tmp_path / "keyword", "divergence") == logged(tmp_path / "keyword", "approx_kl")
    config = tmp_path / "my.toml"
    config.write_text(
        (tmp_path / "keyword/config.toml").read_text().replace("gae_lambda", "trace_decay")
    )
    fastdt("learn", "ppo", "--out", tmp_path / "file", "--config", config)
    fastdt("learn", "ppo", "--out", tmp_path / "flag", "--config", config, "--trace-decay=0.25")
    assert [stored(name) for name in ("keyword", "file", "flag")] == [0.5, 0.5, 0.25]
    with pytest.raises(ValueError, match="one setting"):
        library.learn("ppo", tmp_path / "both", trace_decay=0.5, gae_lambda=0.5, **PPO)

    with safe_open(state := tmp_path / "keyword" / STATE, "np") as file:
        header = json.loads(file.metadata()["fastdt_run"])
    header["settings"]["trace_decay"] = header["settings"].pop("gae_lambda")
    save_file(load_file(state), state, {"fastdt_run": json.dumps(header)})
    assert library.learn("ppo", tmp_path / "keyword", resume=True, steps=2).steps == 2
    assert stored("keyword") == 0.5
