"""Who gets which task, and the saving of their moves."""

import json
import random
import secrets
import time
from dataclasses import dataclass, field

from prm.data.jsonl import Record
from prm.labels.people.database import Database
from prm.labels.people.moves import IllegalMoveError, LabelStateMachine
from prm.labels.people.tasks import matches_gold

PASS_MARK = 0.75
_LONGEST_PAUSE = 300  # Seconds. A longer gap between two moves is a break, not work.
_ELIGIBLE = "SELECT count(*) FROM labellers WHERE invited AND passed IS NOT 0"
_TAKEN = "SELECT count(*) FROM assignments WHERE task = t.id AND state != 'released'"


class StaleMoveError(Exception):
    """The move was saved before, or its task has moved on since the page last heard."""


@dataclass(frozen=True)
class TaskScheduler:
    database: Database
    rules: LabelStateMachine = field(default_factory=LabelStateMachine)
    quality_share: float = 0.05
    lease_seconds: float = 1800

    def labeller(self, token: str) -> str | None:
        for row in self.database.run("SELECT name, token FROM labellers WHERE invited"):
            if secrets.compare_digest(row["token"].encode(), token.encode()):
                return row["name"]
        return None

    def has_failed(self, name: str) -> bool:
        return self.database.value("SELECT passed FROM labellers WHERE name = ?", name) == 0

    def eligible(self) -> int:
        return self.database.value(_ELIGIBLE)

    def remaining(self) -> int:
        """Tasks that still need a label. One person alone is not asked for a second opinion."""
        return self.database.value(
            "SELECT count(*) FROM tasks t WHERE kind = 'work' AND copies"
            f" AND ({_TAKEN} AND state = 'submitted') < min(copies, max(1, ({_ELIGIBLE})))"
        )

    def current(self, name: str) -> Record | None:
        """The labeller's open assignment, a new one if need be, or None when there is none."""
        with self.database.transaction():
            if not self._open(name) and (task := self._next_task(name)):
                self.database.run(
                    "INSERT INTO assignments (task, labeller, kind, touched)"
                    " SELECT id, ?2, kind, ?3 FROM tasks WHERE id = ?1"
                    " ON CONFLICT (task, labeller) DO UPDATE SET state = 'open', touched = ?3",
                    *(task, name, time.time()),
                )
            assignment = self._open(name)
        if assignment and not assignment["label"]:
            label = json.dumps(self.rules.start(assignment["body"]))
            sql = "UPDATE assignments SET label = coalesce(label, ?) WHERE id = ?"
            self.database.run(sql, label, assignment["id"])
            return self.current(name)
        return assignment

    def move(self, name: str, move: Record) -> None:
        """Saves a move. It is on disk when this returns."""
        assignment = self._addressed(name, move)
        label = None
        if move.get("do") not in ("undo", "submit"):
            # Outside the transaction, since a generator may be asked for steps.
            label = json.dumps(self.rules.apply(assignment["body"], assignment["label"], move))
        run, number = self.database.run, assignment["id"]
        with self.database.transaction():
            self._addressed(name, move)
            if label:
                run("INSERT INTO undo SELECT NULL, id, label FROM assignments WHERE id = ?", number)
            elif move["do"] == "submit" and assignment["label"]["finish_reason"]:
                self._submit(number)
            elif move["do"] == "undo" and (last := self.last_undo(number)):
                label = self.database.value("DELETE FROM undo WHERE id = ? RETURNING label", last)
            else:
                raise IllegalMoveError("That is not possible at this step.")
            run(
                "UPDATE assignments SET label = coalesce(?1, label), version = version + 1,"
                " seconds = seconds + max(0, min(?2 - touched, ?3)), touched = ?2 WHERE id = ?4",
                *(label, time.time(), _LONGEST_PAUSE, number),
            )

    def last_undo(self, assignment: int) -> int | None:
        return self.database.value("SELECT max(id) FROM undo WHERE assignment = ?", assignment)

    def release_withdrawn(self) -> None:
        """Takes back the open tasks that are no longer on offer, or whose holder has left."""
        self._release("NOT t.copies OR labeller IN (SELECT name FROM labellers WHERE NOT invited)")

    def _open(self, name: str) -> Record | None:
        found = self.database.assignments("labeller = ? AND state = 'open'", name)
        return found[0] if found else None

    def _addressed(self, name: str, move: Record) -> Record:
        held = self._open(name)
        if not (held and held["label"] and move.get("at") == [held["id"], held["version"]]):
            raise StaleMoveError
        return held

    def _submit(self, assignment: int) -> None:
        self.database.run("UPDATE assignments SET state = 'submitted' WHERE id = ?", assignment)
        self.database.run("DELETE FROM undo WHERE assignment = ?", assignment)

    def _release(self, condition: str, *values: float) -> None:
        for held in self.database.assignments(f"state = 'open' AND ({condition})", *values):
            if held["label"] and held["label"]["finish_reason"]:
                self._submit(held["id"])
            else:
                sql = "UPDATE assignments SET state = 'released' WHERE id = ?"
                self.database.run(sql, held["id"])

    def _next_task(self, name: str) -> int | None:
        if self.database.value("SELECT passed IS NULL FROM labellers WHERE name = ?", name):
            if task := self._unseen(name, "screening"):
                return task
            self._judge_screening(name)
        if self.has_failed(name):
            return None
        if not (task := self._unseen(name, "work")):
            # Only someone with nothing else to do takes over from someone who has gone quiet.
            self._release("a.kind = 'work' AND touched < ?", time.time() - self.lease_seconds)
            task = self._unseen(name, "work")
        if task and random.random() < self.quality_share:
            return self._unseen(name, "quality") or task
        return task

    def _unseen(self, name: str, kind: str) -> int | None:
        return self.database.value(
            "SELECT id FROM tasks t WHERE kind = ?2 AND copies"
            f" AND (kind != 'work' OR ({_TAKEN}) < copies) AND NOT ({_TAKEN} AND labeller = ?1)"
            " ORDER BY id LIMIT 1",
            *(name, kind),
        )

    def _judge_screening(self, name: str) -> None:
        condition = "labeller = ? AND state = 'submitted' AND a.kind = 'screening'"
        answers = self.database.assignments(condition, name)
        if answers:
            agreed = sum(matches_gold(answer["body"], answer["label"]) for answer in answers)
            passed = agreed >= PASS_MARK * len(answers)
            self.database.run("UPDATE labellers SET passed = ? WHERE name = ?", passed, name)
