"""Figure 4 on a scored pool, which also exercises growth and the ablation keys cheaply."""

import json
import shutil

import numpy as np
import pytest
from support import (
    assert_usage_error,
    get_output,
    make_solutions,
    read_jsonl,
    run_command,
    snapshot_files,
    write_jsonl,
)

from prm.analysis.efficiency import read_points
from prm.models import store

PROBLEM_COUNT, SAMPLE_COUNT = 12, 16


def make_rating_probs(step):
    negative = 0.9 if step == "oops" else 0.05
    neutral = 0.6 if step == "So 2" else 0.0
    return {"-1": negative, "0": neutral, "1": 1 - negative - neutral}


@pytest.fixture(scope="module")
def pool_path(tmp_path_factory):
    rows = make_solutions(PROBLEM_COUNT * SAMPLE_COUNT)
    for index, row in enumerate(rows):
        del row["ratings"]
        row["problem"] = f"Problem {index // SAMPLE_COUNT}"
        row["rating_probs"] = [make_rating_probs(step) for step in row["steps"]]
    return write_jsonl(tmp_path_factory.mktemp("pool") / "pool.jsonl", rows)


@pytest.fixture(scope="module")
def make_arguments(pool_path, tiny_model):
    def make_arguments(run_directory, **overrides):
        defaults = {"pool_path": pool_path, "base": tiny_model, "test_share": 0.5, "seeds": 1}
        defaults |= {"side_by_side": True, "sizes": "1,3", "series": "process,process_active"}
        for objective in ("prm", "orm"):
            defaults |= {f"{objective}.learning_rate": 0.01, f"{objective}.row_length": 128}
        flags = [f"--config.{key}={value}" for key, value in (defaults | overrides).items()]
        return ["run", "--config", "figure4_pool", "--workdir", run_directory, *flags]

    return make_arguments


@pytest.fixture(scope="module")
def small_run(make_arguments, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("small") / "run"
    get_output(*make_arguments(run_directory))
    return run_directory


def read_results(run_directory):
    return json.loads((run_directory / "results.json").read_text())


def read_labels(run_directory, pattern):
    paths = sorted(run_directory.glob(f"stages/labels/{pattern}/*.jsonl"))
    return [row for path in paths for row in read_jsonl(path)]


def test_stored_scores_are_the_teacher_and_no_solution_is_labelled_twice(small_run):
    results, labels = read_results(small_run), read_labels(small_run, "uniform-seed0")
    assert results["problems"] == {"train": 6, "test": 6} and results["best_of"] == SAMPLE_COUNT
    assert results["teacher"]["accuracy"]["accuracy"] == 1
    assert [-1 in row["ratings"] for row in labels] == ["oops" in row["steps"] for row in labels]
    assert len({(row["problem"], *row["steps"]) for row in labels}) == len(labels)
    for rows in results["series"].values():
        for row in rows:
            counts = row["labelled"]
            assert counts["solutions"] == counts["distinct_solutions"] == row["samples"]
    tested = {row["problem"] for row in read_jsonl(small_run / "stages/test_pool/00000.jsonl")}
    assert not tested & {row["problem"] for row in labels}


def test_a_grown_run_keeps_its_work_and_equals_a_run_made_at_once(
    small_run, make_arguments, tmp_path
):
    grown = shutil.copytree(small_run, tmp_path / "grown")
    finished = snapshot_files(grown / "stages") | snapshot_files(grown / "models")
    larger = {"seeds": 2, "sizes": "1,2,3,7", "series": "outcome_answer,process,process_active"}
    for run_directory in (grown, tmp_path / "at_once"):
        get_output(*make_arguments(run_directory, **larger))
    assert finished.items() <= snapshot_files(grown).items()
    assert len(read_points(grown / "points.csv")) == 24
    assert read_results(grown) == read_results(tmp_path / "at_once") | {
        "summary": read_results(grown)["summary"]
    }
    for name in ("process-7-seed0", "process_active-3-seed1"):
        assert store.fingerprint_model(grown / "models" / name) == store.fingerprint_model(
            tmp_path / "at_once/models" / name
        )
    message = assert_usage_error(*make_arguments(grown, incorrect_fraction=0.5))
    assert "incorrect_fraction was 0.8, not 0.5" in message

    get_output("plot", small_run, grown, "-o", tmp_path / "both.svg")
    figure = (tmp_path / "both.svg").read_text()
    assert figure.count("(b) By N") == 2 and "grown" in figure
    assert "not a finished run" in assert_usage_error("plot", tmp_path, "-o", tmp_path / "none.png")


def test_the_ablation_keys_change_what_is_labelled(make_arguments, tmp_path):
    overrides = {
        "series": "process_active",
        "sizes": "2",
        "incorrect_fraction": 0,
        "selector_samples_per_problem": 3,
        "prm.neutral_label": "negative",
        "prm.train_after_first_error": True,
    }
    get_output(*make_arguments(tmp_path, **overrides))
    (row,) = read_results(tmp_path)["series"]["process_active"]
    assert row["samples"] == row["labelled"]["solutions"] == 5
    labels = read_labels(tmp_path, "process_active-*")
    expected = {"fine.": 1, "So 2": 0, "oops": -1}
    assert [row["ratings"] for row in labels] == [[expected[s] for s in r["steps"]] for r in labels]
    assert np.mean([row["is_correct"] for row in labels]) > 0.5
    assert (tmp_path / "models/process-3-seed0").exists()


def test_a_prm_with_shuffled_labels_falls_to_the_untrained_level(make_arguments, tmp_path):
    """Solutions have one length here, since a PRM that knows nothing prefers short ones."""
    rng, rows = np.random.default_rng(0), []
    for index in range(40 * 8):
        steps = rng.choice(["fine.", "So 2", "oops"], 3).tolist()
        rows.append({
            "problem": f"Problem {index // 8}",
            "steps": steps,
            "rating_probs": [make_rating_probs(step) for step in steps],
            "answer": "3" if "oops" in steps else "2",
            "ground_truth_answer": "2",
        })  # fmt: skip
    overrides = {"series": "process,process_shuffled", "sizes": "5", "seeds": 8}
    pool = write_jsonl(tmp_path / "pool.jsonl", rows)
    get_output(*make_arguments(tmp_path / "run", pool_path=pool, **overrides))
    results = read_results(tmp_path / "run")
    (trained,), (shuffled,) = (results["series"][s] for s in ("process", "process_shuffled"))
    low, high = shuffled["accuracy_interval"]
    # One untrained head ranks by an arbitrary direction; on average it equals one sample.
    assert low < results["baselines"]["accuracy"]["one_sample"] < high
    assert low < results["baselines"]["interval"]["no_labels"][1]
    assert high < trained["accuracy_interval"][0]


def test_the_file_decides_the_sizes_and_a_pool_without_scores_is_refused(
    make_arguments, pool_path, tmp_path
):
    get_output(*make_arguments(tmp_path / "run", sizes="", series="outcome_answer"))
    assert [point.samples for point in read_points(tmp_path / "run/points.csv")] == [1, 2, 5, 10]
    unscored = write_jsonl(
        tmp_path / "unscored", [r | {"rating_probs": None} for r in read_jsonl(pool_path)]
    )
    arguments = make_arguments(tmp_path / "other", pool_path=unscored)
    assert f"{unscored}:1: no `rating_probs`" in assert_usage_error(*arguments)
    assert (
        run_command(*make_arguments(tmp_path / "other", series="outcome_answer", sizes="1"))[0] == 0
    )
    assert "pool_path is not set" in assert_usage_error(
        "run", "--config", "figure4_pool", "--workdir", tmp_path / "x"
    )
