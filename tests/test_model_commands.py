"""`sample`, `score` and `label`, from the command line and from Python."""

import dataclasses
import json
import signal
import subprocess
import sys

import numpy as np
import pytest
from support import (
    assert_usage_error,
    get_output,
    make_random_model,
    make_solutions,
    read_jsonl,
    run_command,
    start_process,
    wait_for_exit,
    write_jsonl,
)

import prm
from prm import files, settings
from prm.errors import UserError
from prm.inference import score
from prm.labels import teacher
from prm.labels.rollouts import label_by_rollouts
from prm.models import store
from prm.models.model import Model
from prm.training.loop import train
from prm.training.recipe import Recipe


@pytest.fixture(scope="module")
def scorer(tiny_prm, one_device):
    return prm.load_model(tiny_prm, mesh=one_device)


@pytest.fixture(scope="module")
def generator(one_device):
    return make_random_model(one_device, end_ids=tuple(range(1, 30)))


def with_separator(model, separator):
    layout = dataclasses.replace(model.spec.layout, separator=separator)
    return Model(dataclasses.replace(model.spec, layout=layout), model.params, model.mesh)


def test_importing_the_package_loads_no_jax():
    code = "import prm, sys; prm.split_steps, prm.evaluate_samples; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert all(callable(getattr(prm, name)) for name in prm.__all__)


def test_one_solution_a_reward_function_and_a_pool_agree(scorer):
    texts = ["fine.\n\nSo 2", "fine.\n\noops", ""]
    rows = list(prm.score_samples(scorer, [{"problem": "Problem 1", "text": t} for t in texts]))
    expected = pytest.approx([row["prm_score"] for row in rows], abs=1e-5)
    results = [scorer.score_solution("Problem 1", text) for text in texts]
    assert [result.solution_score for result in results] == expected
    assert np.prod(results[1].step_scores) == pytest.approx(results[1].solution_score)
    assert rows[0]["prm_score"] > 0.5 > rows[1]["prm_score"] > rows[2]["prm_score"] == 0
    compute_rewards = prm.make_reward_function(scorer)
    assert (
        compute_rewards(prompts=["Problem 1"] * 3, completions=texts, level=[1, 2, 3]) == expected
    )
    prompts = [[{"role": "user", "content": "Problem 1"}]] * 3
    completions = [[{"role": "assistant", "content": text}] for text in texts]
    assert compute_rewards(prompts=prompts, completions=completions) == expected


def test_python_callers_get_the_checks_that_files_get(scorer, generator):
    with pytest.raises(UserError, match="row 1: `steps` must be a list"):
        list(prm.score_samples(scorer, [{"problem": "p", "steps": "abc"}]))
    with pytest.raises(UserError, match="sampling starts from the problem"):
        list(prm.generate_samples(generator, [{"problem": "p", "steps": ["a"]}], 1))
    sampling = prm.Sampling(max_tokens=8, stop="Problem:")
    problems = [{"problem": "p", "ground_truth_answer": "4"}]
    (row,) = prm.generate_samples(generator, problems, 1, settings=sampling)
    assert row["ground_truth_answer"] == "4" and sampling.stop == ("Problem:",)
    config = settings.load_config("orm", {"sampling.stop": r"\nQ, A: "})
    assert config.sampling.stop == ("\nQ, A: ",)


def test_a_problem_that_is_listed_again_gets_independent_samples(generator):
    sampling = prm.Sampling(max_tokens=8)
    repeated = prm.generate_samples(generator, [{"problem": "p"}] * 4, 1, settings=sampling)
    at_once = prm.generate_samples(generator, [{"problem": "p"}], 4, settings=sampling)
    assert list(repeated) == list(at_once)


def test_a_weight_that_is_not_finite_is_named(generator):
    params = generator.params | {"layers/up": generator.params["layers/up"].at[0, 0, 0].set(np.nan)}
    damaged = Model(generator.spec, params, generator.mesh)
    with pytest.raises(UserError, match="layers/up has NaN"):
        list(prm.generate_samples(damaged, [{"problem": "p"}], 1, 0, prm.Sampling(max_tokens=8)))


def test_a_models_result_does_not_depend_on_the_model_before_it(scorer, tmp_path):
    rows = [{"problem": "Problem 1", "text": "fine.\nSo 2\n\noops"}]
    by_line = with_separator(scorer, "\n")
    (alone,) = prm.score_samples(by_line, rows, "b")
    (both,) = prm.score_samples(by_line, prm.score_samples(scorer, rows, "a"), "b")
    assert both["b_score"] == alone["b_score"] and both["b_steps"] == alone["steps"]
    assert list(prm.read_samples(write_jsonl(tmp_path / "both", [both]))) == [both]
    assert both["seen_by"] == ["a", "b"]
    unseen = Model(dataclasses.replace(scorer.spec, seen=frozenset()), scorer.params, scorer.mesh)
    (row,) = prm.score_samples(unseen, prm.score_samples(unseen, [both], "a"), "b")
    assert not row["seen_in_training"]


def test_the_leak_guard_covers_generators_and_validation(tiny_model, one_device, tmp_path):
    rows = make_solutions(4, problems=1)
    train("generator", rows, tiny_model, tmp_path / "g", Recipe(max_steps=0), one_device)
    problems = write_jsonl(tmp_path / "problems", [{"problem": "Problem 0", "answer": "2"}])
    _, _, err = run_command(
        "sample", tmp_path / "g", problems, "-n2", "--max-tokens=3", "-o", tmp_path / "s"
    )
    assert "2 of 2 samples were cut off" in err
    assert "seen in training" in assert_usage_error("eval", tmp_path / "s")
    with pytest.raises(UserError, match="4 validation rows"):
        train("prm", rows, tiny_model, tmp_path / "m", Recipe(), one_device, rows)


def test_a_teacher_replaces_ratings_only_when_asked(scorer):
    rows = [{"problem": "Problem 1", "steps": ["oops"], "ratings": [1]}]
    assert list(prm.label_samples(scorer, rows)) == rows
    (row,) = prm.label_samples(scorer, rows, relabel=True)
    assert (row["ratings"], row["previous_ratings"]) == ([-1], [1])


def test_rollouts_give_soft_ratings_and_a_cut_off_one_is_no_evidence(generator, one_device):
    def grade_by_parity(rows):
        return [row | {"is_correct": len("".join(row["steps"])) % 2 == 0} for row in rows]

    rows = [{"problem": "p", "ground_truth_answer": "1", "steps": ["a", "b", "c"]}]
    options = {"k": 16, "settings": prm.Sampling(max_tokens=24), "grader": grade_by_parity}
    (row,) = label_by_rollouts(generator, rows, soft=True, **options)
    assert all(0 < p < 1 for p in row["soft_ratings"][:2]) and row["soft_ratings"][2] == 0
    assert row["ratings"] == [1, 1, -1]
    for search in ("all", "binary"):
        (row,) = label_by_rollouts(
            make_random_model(one_device, end_ids=()), rows, search=search, **options
        )
        assert row["ratings"] == [None] * 3


def test_a_prm_learns_fractional_labels(tiny_model, one_device, tmp_path):
    rows = [{"prompt": "p", "completions": ["fine.", "So 2"], "labels": [0.8, 0.3]}]
    train("prm", rows, tiny_model, tmp_path, Recipe(epochs=800, learning_rate=1e-2), one_device)
    result = store.load_model(tmp_path, mesh=one_device).score_solution("p", ["fine.", "So 2"])
    assert result.step_scores == pytest.approx([0.8, 0.3], abs=0.03)


def test_a_long_row_is_found_before_any_scoring(tiny_prm, tmp_path, monkeypatch):
    monkeypatch.setattr(score, "compute_step_log_probs", pytest.fail)
    rows = [*make_solutions(9000), {"problem": "p", "text": "xy" * 100}]
    message = assert_usage_error(
        "score", tiny_prm, write_jsonl(tmp_path / "s", rows), "--max-length", 100
    )
    assert "s:9001: too long" in message


def test_a_second_writer_is_refused(tiny_prm, tmp_path):
    path = write_jsonl(tmp_path / "s", make_solutions(2))
    with files.lock_directory(tmp_path / ".s.work"):
        assert "in use" in assert_usage_error("score", tiny_prm, path, "--as", "b", "-o", path)


@pytest.mark.parametrize("name", ["sample", "score", "label"])
def test_a_killed_command_resumes_to_the_same_output(tiny_model, tiny_prm, tmp_path, name):
    if name == "sample":
        problems = write_jsonl(tmp_path / "in", [{"problem": f"p{i}"} for i in range(32)])
        arguments = ["sample", tiny_model, problems, "-n", 128, "--max-tokens", 8]
    else:
        rows = [{"problem": f"p{i}", "steps": ["xyz" * 40, "oops"]} for i in range(2400)]
        model = [tiny_prm] if name == "score" else ["--by", "teacher", "--model", tiny_prm]
        arguments = [name, *model, write_jsonl(tmp_path / "in", rows)]
    wait_for_exit(start_process(*arguments, "-o", tmp_path / "unbroken"))
    for shard, signal_number, status in [(1, signal.SIGTERM, 75), (4, signal.SIGKILL, -9)]:
        running = start_process(*arguments, "-o", tmp_path / "out")
        while not any(tmp_path.glob(f".out.work/*/{shard:05}.jsonl")):
            assert running.poll() is None, running.stderr.read()
        running.send_signal(signal_number)
        wait_for_exit(running, status)
        assert not (tmp_path / "out").exists()
    assert "Resuming with" in wait_for_exit(start_process(*arguments, "-o", tmp_path / "out"))
    assert read_jsonl(tmp_path / "out") == read_jsonl(tmp_path / "unbroken")
    assert not (tmp_path / ".out.work").exists()


def test_a_closed_standard_error_does_not_end_training(tiny_model, tmp_path):
    data = write_jsonl(tmp_path / "data", make_solutions(4))
    running = start_process("train", "prm", data, "--model", tiny_model, "-o", tmp_path / "m")
    running.stderr.close()
    assert running.wait(300) == 0 and store.is_saved(tmp_path / "m")
    running.stdout.close()


def test_step_metrics_refuse_an_orm(tmp_path, one_device):
    store.save_model(make_random_model(one_device, classes=2), tmp_path / "orm")
    path = write_jsonl(tmp_path / "s", make_solutions(4))
    assert "needs a PRM" in assert_usage_error("auc", path, "--model", tmp_path / "orm")
    assert "orm_score" in json.loads(get_output("score", tmp_path / "orm", path).splitlines()[0])


def test_calibration_returns_the_middle_of_the_best_thresholds(monkeypatch):
    rows = [{"ratings": [1], "negative": 0.22}, {"ratings": [-1], "negative": 0.48}]
    monkeypatch.setattr(
        teacher, "_score_steps", lambda _, rated: [(r, [{"-1": r["negative"]}]) for r in rated]
    )
    assert teacher.calibrate(None, rows) == 0.35
