"""Other tools' rows give the right number or a refusal."""

import json
import random
from pathlib import Path

import pytest
from support import assert_usage_error, get_output, get_report, read_jsonl, run_command, write_jsonl

from prm.data.formats import read_problems, read_samples
from prm.data.jsonl import write_rows
from prm.errors import UserError

PROBLEMS = [("What is 6 times 7?", "42"), ("Solve $x + 1 = 10$.", "9")]
FAULTS = Path(__file__).parents[2] / "shared" / "faults"


def make_solution(answer):
    return f"We compute it.\n\nThe answer is \\boxed{{{answer}}}."


def make_chat(problem, reply=None):
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": problem}]
    return [*turns, {"role": "assistant", "content": reply}] if reply else turns


# For a problem p with reference a: rows that hold the solutions `texts`.
SHAPES = {
    "own": lambda p, a, texts: [{"problem": p, "ground_truth_answer": a, "text": t} for t in texts],
    "math_with_response": lambda p, a, texts: [
        {"problem": p, "answer": a, "solution": make_solution(a), "response": t} for t in texts
    ],
    "gsm8k_with_completion": lambda p, a, texts: [
        {"question": p, "answer": f"<<1+1={a}>>{a}.\n#### {a}", "completion": t} for t in texts
    ],
    "question_ground_truth": lambda p, a, texts: [
        {"question": p, "ground_truth": a, "response": t} for t in texts
    ],
    "messages": lambda p, a, texts: [{"messages": make_chat(p, t), "answer": a} for t in texts],
    "openr1": lambda p, a, texts: [
        {"problem": p, "solution": make_solution(a), "answer": a, "generations": texts,
         "correctness_math_verify": [a in t for t in texts], "correctness_llama": None,
         "messages": make_chat(p, texts[1])}
    ],
    "verl": lambda p, a, texts: [
        {"prompt": make_chat(p), "reward_model": {"ground_truth": a}, "responses": texts}
    ],
    "verl_rollout": lambda p, a, texts: [
        {"input": f"user\n{p}\nassistant\n", "output": t, "gts": a, "step": 1} for t in texts
    ],
    "vllm": lambda p, a, texts: [
        {"prompt": p, "answer": a, "outputs": [{"text": t, "finish_reason": "stop"} for t in texts]}
    ],
    "monkey_business": lambda p, a, texts: [
        {"question": p, "gt_answer": a, "samples": texts, "is_corrects": [a in t for t in texts]}
    ],
    "lm_eval": lambda p, a, texts: [
        {"doc": {"problem": p, "answer": a}, "target": a, "resps": [texts], "filter": name}
        for name in ("strict", "flexible")
    ],
    "olympiadbench": lambda p, a, texts: [
        {"question": p, "final_answer": [a], "solution": [make_solution(a)], "response": t}
        for t in texts
    ],
    "search_and_learn": lambda p, a, texts: [
        {"problem": p, "answer": a, "solution": make_solution(a), "completions": texts}
    ],
}  # fmt: skip


def make_rows(shape):
    """Each problem has one correct solution of four."""
    return [
        row
        for problem, answer in PROBLEMS
        for row in SHAPES[shape](problem, answer, [make_solution(a) for a in (1, answer, 3, 5)])
    ]


def measure_accuracy(*arguments):
    result = get_report("eval", *arguments)
    return result["problems"], result["n"][-1], result["accuracy"]["oracle"][0]


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_gives_its_accuracy_from_json_parquet_and_converted_files(tmp_path, shape):
    import pyarrow.parquet

    rows = make_rows(shape)
    source = write_jsonl(tmp_path / "rows.jsonl", rows)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    for name in ("graded.jsonl", "graded.parquet"):
        get_output("grade", source, "-o", tmp_path / name)
    for name in ("rows.jsonl", "rows.parquet", "graded.jsonl", "graded.parquet"):
        assert measure_accuracy(tmp_path / name) == (2, 4, 0.25)
    assert [(p["problem"], p["answer"]) for p in read_problems(source)] == PROBLEMS


@pytest.mark.parametrize("shape", SHAPES)
def test_changed_columns_give_the_same_accuracy_or_a_refusal(tmp_path, shape):
    rng, rows = random.Random(shape), make_rows(shape)
    extras = {"id": 7, "note": "first run", "label": None, "tags": ["a"], "meta": {"answer": "1"}}
    for column in rows[0]:
        extra = rng.choice(list(extras))
        changes = {
            "rename": lambda value: {"my_column": value},
            "nest": lambda value, column=column: {"data": {column: value}},
            "add": lambda value, column=column, extra=extra: {column: value, extra: extras[extra]},
            "drop": lambda _: {},
        }
        for name, change in changes.items():
            changed = [
                {k: v for k, v in row.items() if k != column} | change(row[column]) for row in rows
            ]
            status, out, err = run_command(
                "eval", write_jsonl(tmp_path / "rows", changed), "--json"
            )
            assert status in (0, 2) and (status == 0 or name != "add"), (column, name, err)
            if status == 0:
                assert json.loads(out)["accuracy"]["oracle"][0] == 0.25, (column, name)


def test_an_unknown_column_is_refused_and_read_with_field(tmp_path):
    rows = [
        {"data": {"q": p}, "answer": a, "solution": make_solution(a), "reply": make_solution(1)}
        for p, a in PROBLEMS
    ]
    path = write_jsonl(tmp_path / "rows", rows)
    message = assert_usage_error("eval", path, "--field", "problem=data.q")
    assert "rows:1" in message and "reply" in message and "--field text=COLUMN" in message
    assert measure_accuracy(path, "--field", "problem=data.q", "--field", "text=reply") == (2, 1, 0)
    assert "no column `rply`" in assert_usage_error("eval", path, "--field", "text=rply")


def test_openai_batches_join_their_problems_and_count_failures(tmp_path):
    problems = [{"unique_id": i, "problem": p, "answer": a} for i, (p, a) in enumerate(PROBLEMS)]
    choices = [
        {"message": {"content": make_solution(9)}, "finish_reason": r} for r in ("stop", "length")
    ]
    rows = [
        {"custom_id": "1", "response": {"body": {"choices": choices}}, "error": None},
        {"custom_id": "0", "response": None, "error": {"code": "timeout"}},
    ]
    path, problems_path = (
        write_jsonl(tmp_path / "batch", rows),
        write_jsonl(tmp_path / "problems", problems),
    )
    assert "--problems FILE" in assert_usage_error("eval", path)
    _, out, err = run_command("eval", path, "--problems", problems_path, "--json")
    assert json.loads(out)["accuracy"]["oracle"] == [0.5, 1] and json.loads(out)["cut_off"] == 1
    assert "1 of failed requests" in err


@pytest.mark.parametrize(
    "row",
    [
        {"input": "Is 2 - 1 + 0? Step 1: 2 - 1 ки\nStep 2: + ки",
         "label": "Is 2 - 1 + 0? Step 1: 2 - 1 +\nStep 2: + -"},
        {"conversations": [
            {"role": "user", "content": "Is 2 - 1 + 0? Step 1: 2 - 1"},
            {"role": "assistant", "content": "+"},
            {"role": "user", "content": "Step 2: +"},
            {"role": "assistant", "content": "-"}]},
        {"question": "Another", "modified_question": "Is 2 - 1 + 0?", "error_steps": [2],
         "modified_process": ["Step 1: 2 - 1", "Step 2: +"]},
    ],
)  # fmt: skip
def test_step_label_formats_agree(tmp_path, row):
    get_output(
        "data", "convert", write_jsonl(tmp_path / "rows", [row]), "-o", tmp_path / "converted"
    )
    for name in ("rows", "converted"):
        (sample,) = read_samples(tmp_path / name)
        assert (sample["problem"], sample["ratings"]) == ("Is 2 - 1 + 0?", [1, -1])
        assert sample["steps"] == ["Step 1: 2 - 1", "Step 2: +"]


@pytest.mark.parametrize(
    "row, problem, answer",
    [
        ({"question": "Odd?", "choices": ["4", "7"], "answer": 1}, "Odd?\n(A) 4\n(B) 7", "B"),
        ({"body": "Al: 3.", "question": "Count?", "answer": "3 (pens)"}, "Al: 3. Count?", "3"),
        ({"question": "9/2?", "label": None, "options": None, "answer": "4.5"}, "9/2?", "4.5"),
        ({"problem": "Half of 9?", "solution": "It is $\\boxed{4.5}$."}, "Half of 9?", "4.5"),
        ({"problem": "9/2?", "solution": "Divide.", "final_answer": "4.5"}, "9/2?", "4.5"),
    ],
)  # fmt: skip
def test_problems_are_whole(tmp_path, row, problem, answer):
    (read_back,) = read_problems(write_jsonl(tmp_path / "rows", [row]))
    assert (read_back["problem"], read_back["answer"]) == (problem, answer)
    (again,) = read_problems(write_jsonl(tmp_path / "rows", [read_back]))
    assert again == read_back


@pytest.mark.parametrize("delimiter", ",;\t")
def test_problems_from_a_spreadsheet(tmp_path, delimiter):
    lines = [["Problem", " Answer "], ['"Add 1,5; then\n""2"""', "4"], ["", ""]]
    path = tmp_path / "problems.csv"
    path.write_text("\r\n".join(map(delimiter.join, lines)), "utf-8-sig")
    assert read_problems(path) == [{"problem": 'Add 1,5; then\n"2"', "answer": "4"}]
    for text in ("problem,answer\nAdd 1, 2,3\n", "My title,\nproblem,answer\n"):
        path.write_text(text)
        with pytest.raises(UserError, match=r"problems\.csv:2: a value has no column name"):
            read_problems(path)


def test_hub_data_sets_need_a_split_only_if_there_are_several(tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "rows", make_rows("own"))
    get_output("data", "convert", source, "-o", tmp_path / "0.parquet")
    names = ["main/train/0.parquet", "main/test/0.parquet", "other/test/0.parquet"]
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: names)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: f"{tmp_path}/0.parquet")
    for name in ("hf:me/data/main:test", "hf:me/data/other"):
        assert measure_accuracy(name) == (2, 4, 0.25)
    assert "this data set has test, train" in assert_usage_error("eval", "hf:me/data/main")


@pytest.mark.parametrize(
    "rows, expected",
    [
        ([{"answer": "4", "text": make_solution(5)}], "--field answer="),
        ([{"answer": "4", "is_correct": False}], "contradicts"),
        ([{"answer": "5", "is_correct": True}], "contradicts"),
        ([{"answer": "4", "unique_id": "a"}, {"answer": "5"}], "only one of the two"),
        ([{"answer": "4"}, {"answer": "5", "ground_truth_answer": "5"}], "has the references"),
        ([{"answer": "4", "majority_score": 1}], "reserved"),
        ([{"response": "a", "completion": "b"}], "`response` and `completion` differ"),
    ],
)
def test_contradictions_are_refused(tmp_path, rows, expected):
    rows = [{"problem": "p", "ground_truth_answer": "4"} | row for row in rows]
    assert expected in assert_usage_error("eval", write_jsonl(tmp_path / "rows", rows))


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
def test_a_null_solution_or_answer_is_unfinished(tmp_path, name):
    problem = {"problem": "p", "answer": "4", "solution": make_solution(4)}
    write_rows([problem | {"response": r} for r in (None, make_solution(5))], tmp_path / name)
    assert measure_accuracy(tmp_path / name) == (1, 2, 0)
    rows = [
        {"problem": "p", "answer": None, "is_correct": False, "prm_score": 0.9},
        {"problem": "p", "answer": "4", "is_correct": True, "prm_score": 0.5},
    ]
    write_rows(rows, tmp_path / name)
    assert get_report("eval", tmp_path / name)["accuracy"]["prm"] == [0.5, 1]
    write_rows([problem | {"response": make_solution(5)}, problem], tmp_path / "absent")
    assert "only the problem's own" in assert_usage_error("eval", tmp_path / "absent")


@pytest.mark.parametrize(
    "row",
    [
        {
            "problem": "p",
            "answer": "4",
            "completions": ["\\boxed{4}"],
            "finish_reasons": ["length"],
        },
        {"question": "p", "gt": "4", "code": ["\\boxed{4}"], "finish_reason": ["length"]},
    ],
)
def test_cut_off_samples_in_pools_are_wrong(tmp_path, row):
    result = get_report("eval", write_jsonl(tmp_path / "rows", [row]))
    assert (result["cut_off"], result["accuracy"]["oracle"]) == (1, [0])


def test_a_samples_own_problem_is_never_rewritten(tmp_path):
    row = {"problem": "p", "steps": ["a"], "context": "run 7", "options": {"top_p": 1, "top_k": 2}}
    assert list(read_samples(write_jsonl(tmp_path / "rows", [row]))) == [row]


def test_values_as_spreadsheets_save_them(tmp_path):
    clean = [
        {"problem": "a b", "ground_truth_answer": "4", "answer": answer, "mine_score": score}
        for answer, score in [("4", 0.9), ("5", 0.2), ("6", 0.1)]
    ]
    changes = [{"mine_score": "0.9"}, {"problem": "a\xa0b "}, {"alternative": "false"}]
    saved = [row | change for row, change in zip(clean, changes, strict=True)]
    assert get_report("eval", write_jsonl(tmp_path / "a", saved)) == get_report(
        "eval", write_jsonl(tmp_path / "b", clean)
    )


def test_a_missing_class_has_the_remaining_probability(tmp_path):
    rows = [
        {"problem": "p", "ratings": [rating], "a_rating_probs": [{"1": p}]}
        for rating, p in [(-1, 0.01), (0, 0.99)]
    ]
    path = write_jsonl(tmp_path / "rows", rows)
    assert "pass --score with one of a" in assert_usage_error("auc", path)
    assert get_report("auc", path, "--score", "a")["auc"] == 1


def test_grading_in_place_keeps_every_row_and_field_or_is_refused(tmp_path):
    rows = make_rows("question_ground_truth")
    path = write_jsonl(tmp_path / "rows", rows)
    for _ in range(2):
        get_output("grade", path, "-o", path)
        assert all(
            row.items() <= new.items() for row, new in zip(rows, read_jsonl(path), strict=True)
        )
    assert "lose its rows" in assert_usage_error(
        "select", path, "-n", 1, "--rule", "uniform", "-o", path
    )
    before = write_jsonl(path, make_rows("search_and_learn")).read_text()
    assert "would lose rows or fields" in assert_usage_error("grade", path, "-o", path)
    assert path.read_text() == before and list(tmp_path.iterdir()) == [path]
    protected = write_jsonl(tmp_path / "protected", [])
    protected.chmod(0o444)
    assert "write-protected" in assert_usage_error("grade", path, "-o", protected)


def test_grading_keeps_stored_verdicts(tmp_path):
    shared = {"problem": "p", "ground_truth_answer": "4", "is_correct": True}
    path = write_jsonl(
        tmp_path / "rows", [shared | {"text": "It makes four."}, shared | {"answer": "5"}]
    )
    unreadable, changed = map(json.loads, get_output("grade", path).splitlines())
    assert unreadable["is_correct"] is True
    assert (changed["is_correct"], changed["previous_is_correct"]) == (False, True)


def test_select_matches_labelled_rows_without_ids(tmp_path):
    rows = [{"problem": "p", "steps": [step], "answer": "1"} for step in "ab"]
    pool = write_jsonl(tmp_path / "pool", [row | {"unique_id": 1} for row in rows])
    labelled = write_jsonl(tmp_path / "labelled", rows[:1])
    chosen = get_output("select", pool, "-n", 2, "--rule", "distinct", "--labelled", labelled)
    assert [json.loads(line)["steps"] for line in chosen.splitlines()] == [["b"]]


def test_samples_under_the_wrong_problems_get_a_note(tmp_path):
    rows = [
        {"problem": f"p{i}", "ground_truth_answer": 1000 + i, "answer": 1000 + (i + 1) % 20}
        for i in range(20)
    ]
    assert (
        "filed under the right problems"
        in get_report("eval", write_jsonl(tmp_path / "s", rows))["note"]
    )


def test_points_with_mixed_percentages_or_a_misspelled_series(tmp_path):
    path = tmp_path / "points.csv"
    path.write_text("series,samples,accuracy\nprocess,1,48.6%\nprocess,2,49.9\n")
    assert "points.csv:3: accuracy has no % sign" in assert_usage_error("efficiency", path)
    path.write_text("series,samples,accuracy\nprocess,1,4\nprocess_active,2,5\nproces,2,6\n")
    assert "ignores the series proces" in get_output("efficiency", path)


@pytest.mark.skipif(not FAULTS.exists(), reason="the reported files are absent")
@pytest.mark.parametrize(
    "name, expected",
    [
        ("rows/response_ignored.jsonl", 0),
        ("rows/question_ground_truth.jsonl", 1),
        ("shapes/openr1.jsonl", 0),
        ("shapes/messages.jsonl", 1),
        ("shapes/verl_rollout.jsonl", 1),
        *((f"shapes/{name}", 0.5) for name in ("lmeval.jsonl", "verl.jsonl", "verl.parquet")),
        ("shapes/vllm.jsonl", 0.5),
    ],
)
def test_reported_files(name, expected):
    assert measure_accuracy(FAULTS / name)[2] == expected
