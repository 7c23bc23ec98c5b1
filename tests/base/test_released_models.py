import json
import zipfile

import numpy as np
import pytest

import sb3_robust
from save_models import FOLDER, describe, normalized
from sb3_robust.base.migrations import FORMAT_VERSION


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*/*.zip")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_model_of_any_release_opens_whole_and_trains_on(path):
    record = json.loads(path.with_suffix(".json").read_text())

    def new_env():
        return record["env"] if isinstance(record["env"], str) else normalized(**record["env"])

    model = getattr(sb3_robust, record["algorithm"]).load(path, env=new_env())
    found = describe(model, record["observations"])
    slack = 1e-12 if record["algorithm"] in ("RobustQLearning", "RobustTDC") else 1e-5  # A network computes in float32.
    # A later format may have more tensors, which must start empty.
    record["found"]["sums"] = dict.fromkeys(found["sums"], 0) | record["found"]["sums"]
    for key, expected in record["found"].items():
        actual, expected = (np.ravel(each) if "actions" in key else each for each in (found[key], expected))
        assert actual == (expected if key == "settings" else pytest.approx(expected, rel=1e-6, abs=slack))
    model.learn(500, reset_num_timesteps=False)
    assert describe(model, record["observations"])["sums"] != found["sums"]

    model.save("again")
    assert json.loads(zipfile.ZipFile("again.zip").read("data"))["format_version"] == FORMAT_VERSION
    again = type(model).load("again", env=new_env())
    assert describe(again, record["observations"]) == describe(model, record["observations"])


def test_a_format_1_model_reads_no_masks_and_keeps_its_bounds():
    model = sb3_robust.RobustQLearning.load(FOLDER / "format_1/q_action_bins.zip")
    assert (model.use_masking, model.radius, list(model._normalized_keys)) == (False, None, [])
    assert model.policy.observation_space == model.observation_space


def test_parameters_of_format_1_are_still_taken():
    model = sb3_robust.RobustQLearning("TabularPolicy", "FrozenLake-v1")
    model.set_parameters(FOLDER / "format_1/q_adjacent.zip")
    assert model.policy.visits.sum() == 2000


def test_every_format_has_its_models():
    assert {path.name for path in FOLDER.iterdir()} == {f"format_{each + 1}" for each in range(FORMAT_VERSION)}


@pytest.mark.parametrize("folder", ["format_1", "format_2"])
def test_a_tdc_from_before_sharing_keeps_its_actions_apart(folder):
    assert sb3_robust.RobustTDC.load(FOLDER / folder / "tdc_tiles.zip").sharing == 0
