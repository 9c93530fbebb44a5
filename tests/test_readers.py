import gzip
import hashlib
import http.server
import json
import math
import threading
from functools import partial

import pytest
from support import (
    assert_usage_error,
    find_real_data,
    get_output,
    get_report,
    make_random_model,
    write_jsonl,
)

from prm.data import jsonl
from prm.data.formats import read_problems, read_samples
from prm.data.records import list_labelled_steps
from prm.errors import UserError
from prm.training.batches import make_example_groups
from prm.training.recipe import Recipe

ROWS = [
    {"problem": "Café \u2028 ½?", "steps": ["a", "b"], "ratings": [1, -1]},
    {"problem": "Two", "text": "x"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SAVED = {
    "bom and crlf": LINES.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": LINES.encode("utf-16"),
    "gzip": gzip.compress(LINES.encode()),
    "blank lines": ("\n" + LINES.replace("\n", " \n\n").rstrip()).encode(),
    "array": json.dumps(ROWS).encode(),
    "indented array": json.dumps(ROWS, indent=2).encode(),
    "indented rows": "\n".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "floats for ratings": LINES.replace("[1, -1]", "[1.0, -1.0]").encode(),
}


@pytest.mark.parametrize("chunk", [7, 2**20])
@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(tmp_path, monkeypatch, form, chunk):
    monkeypatch.setattr(jsonl, "_CHUNK", chunk)
    (tmp_path / "rows").write_bytes(SAVED[form])
    assert list(read_samples(tmp_path / "rows")) == ROWS


@pytest.mark.parametrize(
    "line, cause",
    [
        (b'{"problem": "cut', "cut off"),
        (b'{"problem": "cut", \n{"problem": "next"}', "cut off"),
        (b'{"problem": "p", "prm_score": NaN}', "NaN"),
        (b'{"problem": "p", "rating_probs": [{"1": NaN}]}', "probabilities"),
        (b'{"problem": "p", "steps": ["a"], "ratings": [1, 1]}', "lengths differ"),
        (b'{"problem": "p", "steps": ["a"], "ratings": [false]}', "1, 0, -1 or null"),
        (b'{"problem": "p", "steps": "a"}', "list of strings"),
        (b'{"problem": "caf\xe9"}', "not UTF-8"),
        (b'{"x": ' + b"[" * 70 + b"]" * 70 + b"}", "64 levels"),
        (b'{"x": ' + b"[" * 10**5, "64 levels"),
        (b'{"x": "' + b"y" * 3 * 10**6, "over the limit"),
        (b'{"question": {}, "label": {"steps": []}}', "has the format prm800k, but the first"),
        (b'{"problem": "p", "steps": ["a"], "soft_ratings": [2]}', "probabilities"),
        (b"17", "JSON object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_rows_are_named_and_lose_nothing(tmp_path, monkeypatch, line, cause):
    monkeypatch.setattr(jsonl, "MAX_ROW_CHARACTERS", 2**21)
    (tmp_path / "in.jsonl").write_bytes(LINES.encode() + line)
    (tmp_path / "out").write_text("earlier")
    message = assert_usage_error("data", "convert", tmp_path / "in.jsonl", "-o", tmp_path / "out")
    assert "in.jsonl:3: " in message and cause in message
    assert (tmp_path / "out").read_text() == "earlier" and len(list(tmp_path.iterdir())) == 2


def test_missing_empty_and_cut_off_files(tmp_path):
    assert "No such file" in assert_usage_error("grade", tmp_path / "absent")
    assert "empty" in assert_usage_error("grade", write_jsonl(tmp_path / "empty", []))
    (tmp_path / "cut.gz").write_bytes(SAVED["gzip"][:-12])
    assert "cut off" in assert_usage_error("grade", tmp_path / "cut.gz")


def raw_row(**changes):
    def step(chosen, human=None, **ratings):
        options = [{"text": text, "rating": rating} for text, rating in ratings.items()]
        return {"completions": options, "chosen_completion": chosen, "human_completion": human}

    steps = [
        step(1, a=-1, b=1, c=0),
        step(0, {"text": "draft"}, d=1),
        step(None, {"text": "h"}, e=-1, f=0, g=None),
    ]
    label = {"steps": steps, "finish_reason": changes.pop("finish_reason", "solution")}
    return {"question": {"problem": "p", "ground_truth_answer": "1"}, "label": label} | changes


def test_every_rated_candidate_is_trained_once_after_its_own_prefix(tmp_path, one_device):
    spec = make_random_model(one_device, classes=3).spec
    (tree,) = make_example_groups(
        spec, list(read_samples(write_jsonl(tmp_path / "raw", [raw_row()]))), Recipe()
    )
    labels = [
        ("".join(spec.tokenizer.decode(e.tokens[: target + 1]).split()), kind - 1)
        for e in tree
        for target, kind in zip(e.targets, e.classes, strict=True)
    ]
    assert sorted(labels) == [
        ("pa", -1),
        ("pb", 1),
        ("pbd", 1),
        ("pbde", -1),
        ("pbdf", 0),
        ("pbdh", 1),
        ("pc", 0),
    ]


def test_stats_apply_the_papers_filter_and_survive_conversion(tmp_path):
    filtered = [raw_row(finish_reason="give_up"), raw_row(is_quality_control_question=True)]
    raw = write_jsonl(tmp_path / "raw", [raw_row(), *filtered])
    stats = get_report("data", "stats", raw)
    assert stats["labels"] == {"-1": 2, "0": 2, "1": 3} and stats["solutions"] == 1
    assert stats["left_out"] == {"give_up": 1, "quality_control": 1}
    get_output("data", "convert", raw, "-o", tmp_path / "samples.jsonl.gz")
    assert get_report("data", "stats", tmp_path / "samples.jsonl.gz") == stats | {"left_out": {}}


def test_users_own_fields_are_left_alone(tmp_path):
    row = {
        "problem": "p",
        "steps": ["a"],
        "ground_truth_answer": "1",
        "label": "good",
        "my_score": "A",
    }
    assert list(read_samples(write_jsonl(tmp_path / "s", [row]))) == [row]


def test_trl_and_gsm8k_rows(tmp_path):
    trl = {"prompt": "p", "completions": list("abc"), "labels": [True, False, True]}
    (sample,) = read_samples(write_jsonl(tmp_path / "trl", [trl]))
    assert list_labelled_steps(sample) == [(0, 1), (1, -1)]
    gsm8k = write_jsonl(tmp_path / "gsm8k", [{"question": "q", "answer": "2*3=<<2*3=6>>6\n#### 6"}])
    assert read_problems(gsm8k) == [{"problem": "q", "answer": "6", "solution": "2*3=6\n\n#### 6"}]
    assert [(s["ground_truth_answer"], s["text"]) for s in read_samples(gsm8k)] == [
        ("6", "2*3=6\n\n#### 6")
    ]


def test_real_label_counts():
    stepwise = get_report("data", "stats", find_real_data("prm800k/phase1_train_stepwise.jsonl.gz"))
    assert stepwise["labels"] == {"-1": 19_656, "0": 10_234, "1": 18_782 + 2339}
    assert stepwise["problems"] == 900
    for sample in read_samples(find_real_data("prm800k/phase2_examples.jsonl")):
        assert sample.get("alternative") or sample["answer"] is not None  # Solutions stay whole.


def test_real_pools():
    for row in read_samples(find_real_data("pools/scored_samples_examples.jsonl")):
        from prm.analysis.scoring_rules import compute_log_score

        assert math.exp(compute_log_score(row["rating_probs"])) == pytest.approx(
            row["prm_score"], rel=1e-6
        )
    qwen = get_report(
        "eval", find_real_data("pools/qwen25_math_cot_100x8_rm.jsonl.gz"), "--n", "1,8"
    )
    assert qwen["accuracy"]["orm"] == pytest.approx([0.91, 0.94])
    llama = get_report(
        "eval", find_real_data("pools/llama32_1b_math500_3x256_prm.jsonl"), "--reduce", "last"
    )
    assert llama["problems"] == 3 and llama["n"][-1] == 256


def test_tfds_downloads_checks_and_keeps_the_order(tmp_path, monkeypatch):
    pytest.importorskip("tensorflow_datasets")
    from prm.data import tfds

    problems = [{"problem": f"p{i}", "answer": "1", "level": None} for i in range(20)]
    for name in tfds.SHA256:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        path = write_jsonl(tmp_path / name, problems if "math" in name else [raw_row(labeler=name)])
        monkeypatch.setitem(tfds.SHA256, name, hashlib.sha256(path.read_bytes()).hexdigest())
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(tfds, "URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "built"))
        assert read_problems("tfds:math:test") == problems
        assert get_report("data", "stats", "tfds:prm800k")["solutions"] == 2
        (tmp_path / "data").rename(tmp_path / "mine")  # The server no longer has them.
        get_output("data", "prepare", "prm800k/phase1", "--downloaded", tmp_path / "mine")
        assert list(read_samples("tfds:prm800k/phase1")) == list(
            read_samples(tmp_path / "mine/phase1_train.jsonl")
        )
        write_jsonl(tmp_path / "mine/phase2_train.jsonl", [raw_row()])
        with pytest.raises(UserError, match="checksum"):
            tfds.prepare("prm800k/phase2", tmp_path / "mine")
        server.shutdown()
