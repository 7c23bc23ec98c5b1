import json

import pytest

import sb3_robust
from save_models import FOLDER, describe
from sb3_robust.common.saving import FORMAT_VERSION


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*/*.zip")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_model_of_any_release_opens_whole_and_trains_on(path):
    record = json.loads(path.with_suffix(".json").read_text())
    model = getattr(sb3_robust, record["algorithm"]).load(path, env=record["env"])
    found = describe(model, record["observations"])
    for key, expected in record["found"].items():
        assert found[key] == pytest.approx(expected)
    model.learn(500, reset_num_timesteps=False)
    assert describe(model, record["observations"])["sums"] != found["sums"]


def test_every_format_has_its_models():
    assert {path.name for path in FOLDER.iterdir()} == {f"format_{each + 1}" for each in range(FORMAT_VERSION)}
