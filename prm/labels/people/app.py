"""The web application: who may ask, and exactly what the page is told."""

from urllib.parse import urlsplit

from flask import Flask, Response, abort, request

from prm.data.jsonl import Record
from prm.labels.people.desk import StaleMoveError, TaskScheduler
from prm.labels.people.moves import IllegalMoveError, get_current_candidate, list_allowed_actions
from prm.labels.people.typeset import typeset_text

INSTRUCTIONS = """\
Read the problem, then rate each step in the light of the steps before it.

+1  The step is correct, follows from what came before, is easy to check, and makes progress.

0  The step is correct, fitting and easy to check, but it brings the answer no closer.

-1  Anything else: a false claim, a leap too big to check, a dead end, or going in circles.

The reference answer tells you where a solution should end. A right answer can still be \
reached by a wrong step, so check them all.

Flag a step that deserves a second look. Give up if you cannot judge the solution. \
Choose "bad problem" if the problem or its reference answer is faulty."""

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def create_app(desk: TaskScheduler, instructions: str, hostnames: set[str] | None) -> Flask:
    """`hostnames` are those under which the server may be reached; None allows any."""
    app = Flask(__name__)

    @app.before_request
    def refuse_other_origins() -> None:
        own = request.host_url.rstrip("/")
        rebound = hostnames is not None and urlsplit(own).hostname not in hostnames
        if rebound or request.headers.get("Origin", own) != own:
            abort(403, "Requests from other sites are refused.")

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    @app.route("/label/<token>", methods=["GET", "POST"])
    def label(token: str) -> Response | tuple[Record, int]:
        """GET is the page. POST saves a move, if there is one, and answers with what to show."""
        name = desk.labeller(token) or abort(403, "This link is not valid. Ask for your own.")
        if request.method != "POST":
            return app.send_static_file("page.html")
        move, error, status = request.get_json(), None, 200
        if not isinstance(move, dict):
            abort(400, "Expected a JSON object.")
        try:
            if move:
                desk.move(name, move)
        except StaleMoveError:
            error, status = "The page was out of date. This is what is saved.", 409
        except IllegalMoveError as illegal:
            error, status = str(illegal), 400
        return _make_view(desk, name) | {
            "instructions": _render_text(instructions),
            "error": error,
        }, status

    return app


def _make_view(desk: TaskScheduler, name: str) -> Record:
    """Built field by field, so that no score, gold label or quality-control mark gets out."""
    held = desk.current(name)
    screening = bool(held and held["kind"] == "screening")
    done = desk.database.value(
        "SELECT count(*) FROM assignments"
        " WHERE labeller = ? AND state = 'submitted' AND (kind = 'screening') = ?",
        *(name, screening),
    )
    view = {"labeller": name, "done": done, "screening": None}
    if not held:
        status = "failed" if desk.has_failed(name) else "waiting" if desk.remaining() else "done"
        return view | {"status": status}
    if screening:
        sql = "SELECT count(*) FROM tasks WHERE kind = 'screening' AND copies"
        view["screening"] = desk.database.value(sql)
    task, label = held["body"], held["label"]
    question, current = task["question"], get_current_candidate(label)
    moves = list_allowed_actions(task, label)
    moves += ["undo"] * bool(desk.last_undo(held["id"])) + ["submit"] * bool(label["finish_reason"])
    upcoming = question.get("pre_generated_steps", [])[len(label["steps"]) :]
    return view | {
        "status": "task",
        "at": [held["id"], held["version"]],
        "phase": 1 if "solutions" in task else 2,
        "problem": _render_text(question["problem"]),
        "answer": _render_answer(question["ground_truth_answer"]),
        "steps": [_render_candidates(step, current) for step in label["steps"]]
        + [[_render_text(text) | {"upcoming": True}] for text in upcoming],
        "finish_reason": label["finish_reason"],
        "moves": moves,
    }


def _render_candidates(step: Record, current: Record | None) -> list[Record]:
    shown = [
        _render_text(candidate["text"])
        | {"rating": candidate["rating"], "flagged": candidate["flagged"]}
        | {"current": candidate is current, "taken": index == step["chosen_completion"]}
        for index, candidate in enumerate(step["completions"])
    ]
    if written := step["human_completion"]:
        shown.append(_render_text(written["text"]) | {"written": True, "taken": True})
    return shown


def _render_text(text: str) -> Record:
    return {"source": text, "nodes": typeset_text(text)}


def _render_answer(answer: object) -> Record:
    text = "None given" if answer is None else str(answer)
    # Answers are LaTeX without delimiters, but maths mode would run a phrase's words together.
    is_latex = any(mark in text for mark in "\\^_") and "$" not in text.replace(r"\$", "")
    return {"source": text, "nodes": typeset_text(rf"\({text}\)" if is_latex else text)}
