"""The labelling server, driven over HTTP by simulated labellers."""

import argparse
import contextlib
import http.client
import json
import re
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from queue import Queue
from threading import Thread
from urllib.parse import urlsplit

import pytest

from prm.cli import people as cli
from prm.data.formats import read_samples
from prm.data.jsonl import make_row, read_rows, write_rows
from prm.errors import UserError
from prm.labels.people import agreement, export_prm800k, label_by_people, serve
from prm.labels.people.tasks import read_gold_tasks
from prm.labels.people.typeset import typeset_text


def solution(number, **fields):
    """Steps say what they are worth. Three solutions in four have a wrong step."""
    steps = [f"{kind} step of {number}" for kind in ("good", "neutral", "good")]
    if number % 4 < 3:
        steps[number % 4] = f"wrong step of {number}"
    return {"problem": f"Problem {number}", "steps": steps, "ground_truth_answer": "1"} | fields


def worth(step):
    return {"good": 1, "neutral": 0, "wrong": -1}[step.split()[0]]


def true_ratings(sample):
    ratings = [worth(step) for step in sample["steps"]]
    return [None if -1 in ratings[:index] else rating for index, rating in enumerate(ratings)]


def gold_file(directory, count):
    rows = [solution(1000 + number) for number in range(count)]
    write_rows([row | {"ratings": true_ratings(row)} for row in rows], directory / "gold.jsonl")
    return directory / "gold.jsonl"


class Labeller:
    def __init__(self, link):
        self.link, self.view, self.seen = urlsplit(link), {}, []

    def request(self, body, path=None, **headers):
        headers = {"Content-Type": "application/json"} | headers
        with contextlib.closing(http.client.HTTPConnection(self.link.netloc)) as connection:
            connection.request("POST", path or self.link.path, json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def do(self, move=None, expect=200, **fields):
        status, text = self.request({"do": move, "at": self.view["at"]} | fields if move else {})
        assert status == expect, text
        self.view = json.loads(text)
        self.seen.append(self.view)
        return self.view

    def rate_all(self, judge=worth):
        while "rate" in self.view["moves"]:
            (current,) = [c for step in self.view["steps"] for c in step if c.get("current")]
            self.do("rate", rating=judge(current["source"]))

    def work(self, judge=worth, tasks=1000):
        """Labels until no task is offered, and returns the problems that it was given."""
        problems = []
        self.do()
        while self.view["status"] == "task" and len(problems) < tasks:
            problems.append(self.view["problem"]["source"])
            self.rate_all(judge)
            self.do("submit")
        return problems


@pytest.fixture
def database(tmp_path):
    return tmp_path / "labels.sqlite"


@pytest.fixture
def start(database, monkeypatch):
    """Starts a server. Gives its labellers, and a function that waits for its result."""
    said = Queue()
    monkeypatch.setattr(serve, "log_message", said.put)

    def start(samples, people=1, **settings):
        outcome = Queue()

        def call():
            try:
                arguments = {"labellers": people, "port": 0} | settings
                outcome.put(label_by_people(samples, database, **arguments))
            except Exception as error:
                outcome.put(error)

        Thread(target=call, daemon=True).start()
        links = []
        while len(links) < people:
            links += re.findall(r"http://\S+", said.get(timeout=30))
        return [Labeller(link) for link in links], lambda: outcome.get(timeout=30)

    return start


def test_twenty_labellers_at_once_lose_and_repeat_nothing(start, database):
    samples = [solution(number, note=number) for number in range(120)]
    people, result = start(samples, 20, overlap=0.25)
    with ThreadPoolExecutor(20) as pool:
        given = list(pool.map(Labeller.work, people))

    assert result() == [sample | {"ratings": true_ratings(sample)} for sample in samples]
    assert all(given) and all(len(set(problems)) == len(problems) for problems in given)
    copies = Counter(problem for problems in given for problem in problems)
    assert Counter(copies.values()) == {1: 90, 2: 30}
    saved = [(row["labeler"], row["question"]["problem"]) for row in export_prm800k(database)]
    assert sorted(saved) == sorted(
        (f"labeller-{n + 1}", problem) for n, problems in enumerate(given) for problem in problems
    )
    assert [sum(row["peers"][i] for row in agreement(database)) for i in (0, 1)] == [60, 60]


def test_screening_needs_23_of_30_and_outlasts_a_generation(start, database, tmp_path):
    (good, bad), result = start([solution(0)], 2, gold=gold_file(tmp_path, 30))
    for person, mistakes in (bad, 8), (good, 7):
        person.do()
        for _ in range(mistakes):
            person.do("give_up")
            person.do("submit")
        person.work()
    assert (good.view["status"], bad.view["status"]) == ("done", "failed")
    assert result()[0]["ratings"] == [-1, None, None]

    (good_again, bad_again), result = start([solution(1, generation=1)], 2, labellers=None)
    assert good_again.link.path == good.link.path != bad.link.path
    assert (bad_again.work(), good_again.work()) == ([], ["Problem 1"])
    assert result()[0]["ratings"] == [1, -1, None]
    report = [(row["passed"], row["screening"], row["completed"]) for row in agreement(database)]
    assert report == [(True, [23, 30], 2), (False, [22, 30], 0)]
    assert Counter(row["generation"] for row in export_prm800k(database)) == {-1: 60, 0: 1, 1: 1}


def test_stops_when_everyone_has_failed_screening(start, tmp_path):
    (person,), result = start([solution(0)], gold=gold_file(tmp_path, 4))
    assert len(person.work(lambda step: 1)) == 4
    assert "failed screening" in str(result())


def test_quality_control_is_hidden_and_left_out_of_training(start, database, tmp_path):
    samples = [solution(number, prm_score=0.987654, ratings=[0, 0, 0]) for number in range(2)]
    (person,), result = start(samples, gold=gold_file(tmp_path, 2), screening=0, quality_share=1)
    assert person.work() == ["Problem 1000", "Problem 1001", "Problem 0", "Problem 1"]
    assert [row["ratings"] for row in result()] == [true_ratings(row) for row in samples]

    def first_sight(number):
        view = next(v for v in person.seen if v["problem"]["source"] == f"Problem {number}")
        return re.sub(r"\d+", "N", json.dumps(view))

    assert first_sight(1000) == first_sight(0)
    assert "987654" not in json.dumps(person.seen)
    assert agreement(database)[0]["quality"] == [2, 2]
    write_rows(export_prm800k(database), tmp_path / "raw.jsonl")
    trained_on = [(row["steps"], row["ratings"]) for row in read_samples(tmp_path / "raw.jsonl")]
    assert trained_on == [(row["steps"], true_ratings(row)) for row in samples]


def test_undo_flag_give_up_and_bad_problem(start, database):
    (person,), result = start([solution(3), solution(7), solution(11), solution(3)])
    fresh = person.do()
    for illegal in "undo", "submit", "write", "complete", "nonsense", ["rate"]:
        person.do(illegal, expect=400, text="x")
    person.do("rate", expect=400, rating=2)
    assert person.do("rate", rating=-1)["moves"] == ["flag", "undo", "submit"]
    assert person.do("undo")["steps"] == fresh["steps"]
    person.do("flag")
    at = person.view["at"]
    saved = person.do("rate", rating=1)
    assert person.do("rate", expect=409, rating=1, at=at)["steps"] == saved["steps"]
    person.work(tasks=1)
    for reason in "give_up", "bad_problem":
        person.do("rate", rating=1)
        person.do(reason)
        person.do("submit")

    assert [row["ratings"] for row in result()] == [[1, 0, 1], [None] * 3, [None] * 3, [1, 0, 1]]
    labels = [row["label"] for row in export_prm800k(database)]
    assert [label["finish_reason"] for label in labels] == ["solution", "give_up", "bad_problem"]
    assert [s["completions"][0]["flagged"] for s in labels[0]["steps"]] == [True, False, False]


def test_an_export_serves_as_gold_without_its_skipped_tasks(start, database, tmp_path):
    (person,), result = start([{"problem": "P", "text": "good a\n\nwrong b"}, solution(0)])
    person.work(tasks=1)
    person.do("bad_problem")
    person.do("submit")
    assert result()[0]["steps"] == ["good a", "wrong b"]
    rows = export_prm800k(database)
    rows[0]["is_initial_screening_question"] = True
    rows[1]["label"]["steps"][0]["completions"][0]["rating"] = -1
    write_rows(rows, tmp_path / "raw.jsonl")
    assert [task["first_error"] for task in read_gold_tasks(tmp_path / "raw.jsonl").values()] == [1]


def test_refuses_other_links_and_origins(start, database):
    (person,), result = start([solution(0)])
    assert person.link.hostname == "127.0.0.1"
    assert database.stat().st_mode & 0o077 == 0
    move = {"do": "give_up", "at": person.do()["at"]}
    assert person.request(move, path=person.link.path[:-1])[0] == 403
    assert person.request(move, Origin="http://localhost:1")[0] == 403
    assert person.request(move, Origin="null")[0] == 403
    assert person.request(move, Host="other.invalid")[0] == 403
    assert person.request(move, **{"Content-Type": "text/plain"})[0] == 415
    assert person.request([move])[0] == 400
    assert person.request({}, Origin=f"http://{person.link.netloc}")[0] == 200
    with pytest.raises(UserError, match="served by another command"):
        label_by_people([solution(1)], database, port=0)
    assert person.work() == ["Problem 0"]
    assert result()[0]["ratings"] == [-1, None, None]


def test_an_abandoned_task_is_handed_over(start, database):
    (absent, present), result = start([solution(3)], 2, lease_minutes=0.02)
    absent.do()
    absent.do("rate", rating=0)
    assert present.do()["status"] == "waiting"
    time.sleep(1.3)
    assert present.do()["status"] == "task"
    assert absent.do("rate", expect=409, rating=1)["status"] == "waiting"
    present.work()
    assert result()[0]["ratings"] == [1, 0, 1]
    assert [row["labeler"] for row in export_prm800k(database)] == ["labeller-2"]


def test_peers_disagree_about_a_wrong_step_but_not_a_neutral_one(start, database):
    (strict, lenient), result = start([solution(1), solution(3)], 2, overlap=1)
    strict.work()
    lenient.work(lambda step: 1)
    assert [row["ratings"] for row in result()] == [[1, -1, None], [1, 0, 1]]
    assert [row["peers"] for row in agreement(database)] == [[1, 2], [1, 2]]


def test_phase_1_rates_candidates_and_takes_written_steps(start, database, tmp_path):
    paths = [["wrong a", "good x"], ["good b", "wrong c"], ["good b", "neutral d", "wrong e"]]
    samples = [{"problem": "P", "ground_truth_answer": 7, "steps": steps} for steps in paths]
    ending = "good end\n\n# Answer\n\n7"

    def propose(problem, steps, k):
        if steps == ["good b"]:
            raise RuntimeError("out of memory")
        return [ending, "wrong f"] if (problem["problem"], steps[-1:]) == ("P", ["mine"]) else []

    (person,), result = start(samples, phase=1, propose=propose)
    assert [candidate["source"] for candidate in person.do()["steps"][0]] == ["wrong a", "good b"]
    person.rate_all()
    person.do("take_neutral")
    person.rate_all()
    person.do("take_neutral", expect=400)
    person.do("write", expect=400, text=" ")
    person.do("write", text="mine")
    person.work()

    assert [row["ratings"] for row in result()] == [[-1, None], [1, -1], [1, 0, -1]]
    write_rows(export_prm800k(database), tmp_path / "raw.jsonl")
    trunk, *others = read_samples(tmp_path / "raw.jsonl")
    assert trunk["steps"] == ["good b", "neutral d", "mine", ending]
    assert trunk["ratings"] == [1, 0, 1, 1]
    assert sorted(row["steps"][-1] for row in others) == [f"wrong {letter}" for letter in "acef"]

    # New samples of a problem that was done before are a new task.
    (person,), result = start([samples[0] | {"steps": ["good g"]}], phase=1)
    person.do()
    person.rate_all()
    person.do("complete")
    person.do("submit")
    assert result()[0]["ratings"] == [1]


def test_reports_and_exports_while_another_command_serves(start, database, tmp_path, capsys):
    samples = [solution(1), solution(2)]
    (person,), result = start(samples)
    person.work(tasks=1)
    parser = argparse.ArgumentParser()
    parser.set_defaults(samples="-", output=None)
    cli.add_arguments(parser)
    flags = ["--no-serve", f"--database={database}"]

    rows = cli.run_labelling(parser.parse_args([*flags, f"--export={tmp_path}/raw.jsonl"]), samples)
    assert [row["ratings"] for row in rows] == [[1, -1, None], [None] * 3]
    assert len(list(read_rows(tmp_path / "raw.jsonl"))) == 1
    assert re.search(r"labeller-1 +1 ", capsys.readouterr().err)
    with pytest.raises(UserError, match="would overwrite"):
        cli.run_labelling(parser.parse_args([*flags, f"--export={database}"]), samples)
    person.work()
    assert result() == label_by_people(samples, database, port=0)


def test_mistakes_are_named(database, tmp_path):
    def refused(message, samples=(), path=database, **settings):
        with pytest.raises(UserError, match=message):
            label_by_people(samples, path, **{"port": 0} | settings)

    refused("a.jsonl:3: `problem`", [make_row({"steps": ["x"]}, "a.jsonl:3")])
    refused("between 0 and 1", overlap=2)
    refused("count or names", labellers=0)
    write_rows([solution(0)], tmp_path / "unrated.jsonl")
    refused("unrated.jsonl:1: a gold solution needs", gold=tmp_path / "unrated.jsonl")
    refused("not a usable labelling database", path=tmp_path / "unrated.jsonl")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused("cannot listen", port=taken.getsockname()[1])
    with pytest.raises(UserError, match="no such labelling database"):
        export_prm800k(database)


@pytest.mark.parametrize(
    ("text", "formulas"),
    [
        (r"$\frac{1}{2}$, \(x\), $$y$$ and \[z\]", 4),
        (r"\begin{align*} a &= b \\ &= c \end{align*}", 1),
        ("It costs $5 * 3 = $15, or $2 each, so $x$ is 3.", 1),
        (r"\$5 and \$6", 0),
        (r"$x^$ $\def\a{\a\a}\a$", 0),
        ('[asy] label("$A$"); [/asy]', 0),
    ],
)
def test_finds_formulas(text, formulas):
    assert sum(isinstance(node, dict) for node in typeset_text(text)) == formulas


def test_formulas_carry_no_markup_and_keep_their_text():
    latex = r"$\href{link}{x} \style{display:none}{y} \color{white} \text{<b>} 5% + 77$"
    tree = json.dumps(typeset_text(latex))
    assert '["<b>"]' in tree and '["77"]' in tree
    assert not re.search("href|link|display:none|white", tree)
