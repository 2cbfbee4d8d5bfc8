"""Every shipped recipe trains from the command line, and resumes exactly."""

import pytest
from stable_baselines3.common.save_util import load_from_zip_file

from sb3_ext._registry import HYPERPARAMS_FOLDER
from sb3_ext.common.yaml_files import read_mapping
from tests.support import differences, sb3_ext, zoo

RECIPES = {path.stem: read_mapping(path) for path in sorted((HYPERPARAMS_FOLDER / "recipes").glob("*.yml"))}


@pytest.mark.filterwarnings("error:The resume is not bit-exact")
@pytest.mark.parametrize(("recipe", "env"), [(recipe, env) for recipe, entries in RECIPES.items() for env in entries])
def test_trains_resumes_and_plays(recipe, env, monkeypatch, capsys):
    algo = {"arm_tracking": "ppo_lstm", "underwater": "ppo", "underwater_camera": "ppo", "pixel_her": "sac"}.get(recipe, "td3")
    small = dict(learning_starts=200, buffer_size=2000) if algo in ("td3", "sac") else dict(n_steps=20, n_epochs=1)
    callbacks = [*RECIPES[recipe][env].get("callback", []), {"tests.support.SignalAt": {"step": 230}}]
    hyperparams = [f"{key}:{value!r}" for key, value in (small | dict(n_envs=2, batch_size=20, callback=callbacks)).items()]
    flags = [
        "train",
        *("--eval-freq", -1),
        "--algo",
        algo,
        "--env",
        env,
        "-conf",
        f"shipped:{recipe}",
        "--seed",
        0,
        "-n",
        320,
        "--hyperparams",
        *hyperparams,
    ]
    name = env.replace("/", "-")
    with pytest.raises(SystemExit):
        sb3_ext(*flags)
    sb3_ext("resume", f"logs/{algo}/{name}_1")
    sb3_ext(*flags)
    weights = (load_from_zip_file(f"logs/{algo}/{name}_{run}/{name}.zip")[1]["policy"] for run in (1, 2))
    assert differences(*weights) == []
    zoo(monkeypatch, "enjoy", "--algo", algo, "--env", env, "-f", "logs", "--no-render", "-n", 1000 if "Car" in env else 520)
    assert "Mean reward" in capsys.readouterr().out


def test_a_misspelt_recipe():
    with pytest.raises(ValueError, match="Did you mean 'shipped:arm_her'"):
        sb3_ext("train", "--algo", "td3", "--env", "SB3Ext/ArmReach-v0", "-conf", "shipped:arm-her")
