"""What each of a labeller's moves does to a label, which is kept in PRM800K's own form."""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass

from prm.data.jsonl import Record
from prm.labels.people.tasks import get_chosen_text

Propose = Callable[[Record, list[str], int], list[str]]
_FINAL_STEP = re.compile(r"^# Answer\b|\\boxed\b", re.MULTILINE)


class IllegalMoveError(ValueError):
    """The move makes no sense at this point of the task."""


@dataclass(frozen=True)
class LabelStateMachine:
    """In phase 1, a position offers up to `candidates` steps: the samples', then proposed ones."""

    candidates: int = 5
    propose: Propose | None = None

    def start(self, task: Record) -> Record:
        label: Record = {"steps": [], "finish_reason": None}
        self._advance(task, label)
        return label

    def apply(self, task: Record, label: Record, move: Record) -> Record:
        """Returns the label after a move, which comes from the page and may be anything."""
        if move.get("do") not in list_allowed_actions(task, label):
            raise IllegalMoveError("That is not possible at this step.")
        label = copy.deepcopy(label)
        step, candidate = label["steps"][-1], get_current_candidate(label)
        ratings = [completion["rating"] for completion in step["completions"]]
        match move:
            case {"do": "rate", "rating": 1 | 0 | -1 as rating} if candidate:
                candidate["rating"] = ratings[ratings.index(None)] = int(rating)
                if "solutions" not in task and rating == -1:
                    label["finish_reason"] = "found_error"
                elif "solutions" not in task:
                    step["chosen_completion"] = 0
                elif None not in ratings and 1 in ratings:
                    step["chosen_completion"] = ratings.index(1)
            case {"do": "flag"}:
                candidate = candidate or step["completions"][-1]
                candidate["flagged"] = not candidate["flagged"]
                return label
            case {"do": "take_neutral"}:
                step["chosen_completion"] = ratings.index(0)
            case {"do": "write", "text": str(text)} if text.strip():
                written = {"text": text.strip(), "rating": None, "flagged": False}
                step["human_completion"] = written | {"source": "human"}
            case {"do": "complete"}:
                return {"steps": label["steps"][:-1], "finish_reason": "solution"}
            case {"do": "give_up" | "bad_problem" as reason}:
                label["finish_reason"] = reason
            case _:
                raise IllegalMoveError("A rating is 1, 0 or -1, and a written step needs text.")
        if get_chosen_text(step) is not None:
            self._advance(task, label)
        return label

    def _advance(self, task: Record, label: Record) -> None:
        """Opens the next position, or ends the solution."""
        path = [get_chosen_text(step) or "" for step in label["steps"]]
        if "solutions" in task:
            ended = bool(path and _FINAL_STEP.search(path[-1]))
            texts = [] if ended else self._candidates(task, path)
        else:
            texts = task["question"]["pre_generated_steps"][len(path) : len(path) + 1]
            ended = not texts
        if ended:
            label["finish_reason"] = "solution"
            return
        completions = [{"text": text, "rating": None, "flagged": False} for text in texts]
        step = {"completions": completions, "human_completion": None, "chosen_completion": None}
        label["steps"].append(step)

    def _candidates(self, task: Record, path: list[str]) -> list[str]:
        depth = len(path)
        texts = [s[depth] for s in task["solutions"] if len(s) > depth and s[:depth] == path]
        if self.propose and (missing := self.candidates - len(set(texts))) > 0:
            texts += filter(str.strip, self.propose(task["question"], path, missing))
        return list(dict.fromkeys(texts))[: self.candidates]


def get_current_candidate(label: Record) -> Record | None:
    unrated = (c for c in label["steps"][-1]["completions"] if c["rating"] is None)
    return None if label["finish_reason"] else next(unrated, None)


def list_allowed_actions(task: Record, label: Record) -> list[str]:
    ratings = [completion["rating"] for completion in label["steps"][-1]["completions"]]
    moves = {"flag": bool(ratings)}
    if not label["finish_reason"]:
        moves |= {
            "rate": None in ratings,
            "write": None not in ratings,
            "take_neutral": None not in ratings and 0 in ratings,
            "complete": "solutions" in task and len(label["steps"]) > 1 and set(ratings) <= {None},
            "give_up": True,
            "bad_problem": True,
        }
    return [move for move, allowed in moves.items() if allowed]
