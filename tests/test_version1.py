"""What version 1 stored still opens and resumes.

data/version1.tar.xz was written by commit f9f8774. `run` is an interrupted `figure4:smoke` on its
own inputs, and `finished` has the results of the same run when it was not interrupted. Likewise
`interrupted` is a Muon training job at step 1, and `trained` is its final model.
"""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from support import assert_usage_error, get_output, read_jsonl, snapshot_files

from prm.models import store
from prm.training.loop import train
from prm.training.recipe import Recipe

OVERRIDES = {
    "prepare": "",
    "checker": "",
    "base": "base",
    "teacher": "teacher",
    "train_pool": "train.jsonl",
    "test_pool": "test.jsonl",
    "pool_size": 12,
    "test_pool_size": 12,
    "best_of": 4,
    "seeds": 1,
    "sizes": "1,3,6",
}
RESUME = ["run", "--config", "figure4:smoke", "--workdir", "run"]
RESUME += [f"--config.{key}={value}" for key, value in OVERRIDES.items()]


@pytest.fixture(autouse=True)
def version1_directory(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parent / "data" / "version1.tar.xz") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


def test_a_run_on_own_inputs_resumes_to_the_same_points_and_can_grow():
    stored = snapshot_files(Path("run/stages")) | snapshot_files(Path("run/models"))
    expected = Path("finished/points.csv").read_text()
    get_output(*RESUME)
    assert Path("run/points.csv").read_text() == expected
    assert store.read_manifest("run/models/process-6-seed0")["training"]["row_length"] == 0

    get_output(*RESUME, "--config.sizes=1,3,6,8", "--config.series=process")
    labelled = json.loads(Path("run/results.json").read_text())["series"]["process"][-1]["labelled"]
    assert labelled["distinct_solutions"] < labelled["solutions"] == 8
    process_points = {line for line in expected.splitlines() if line.startswith("process,")}
    assert process_points < set(Path("run/points.csv").read_text().splitlines())
    assert stored.items() <= snapshot_files(Path("run")).items()


def test_a_setting_that_the_user_changes_is_refused():
    message = assert_usage_error(*RESUME, "--config.prm.learning_rate=0.5")
    assert "prm.learning_rate was 0.002, not 0.5" in message
    new_default = "--config.prm.epochs=1.5"
    assert "prm.epochs was 2.0, not 1.5" in assert_usage_error(*RESUME, new_default)


def test_a_run_of_the_earlier_world_is_refused_and_unchanged():
    config = json.loads(Path("run/config.json").read_text())
    config |= {"prepare": "prm.world.build:build", "base": ""}
    Path("run/config.json").write_text(json.dumps(config))
    before = snapshot_files(Path("run"))
    assert "name a new directory" in assert_usage_error(*RESUME[:5])
    assert snapshot_files(Path("run")) == before


def test_finished_results_are_plotted():
    get_output("plot", "finished", "-o", "figure.svg")
    assert "Majority voting" in Path("figure.svg").read_text()


def test_a_muon_checkpoint_resumes_with_the_scaling_that_it_had(one_device):
    recipe = Recipe(optimizer="muon", learning_rate=1e-2, epochs=3, batch_size=8)
    rows = read_jsonl(Path("rated.jsonl"))
    shutil.copytree("interrupted", "resumed")
    for name in ("resumed", "new"):
        train("prm", rows, "base", name, recipe, one_device)
    expected, resumed, new = (
        np.asarray(store.load_model(name, mesh=one_device).params["layers/up"])
        for name in ("trained", "resumed", "new")
    )
    np.testing.assert_allclose(resumed, expected, atol=2e-5)
    assert np.abs(new - expected).max() > 1e-3
