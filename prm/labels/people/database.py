"""The SQLite file: opening it, and putting labellers and tasks into it."""

import contextlib
import json
import secrets
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from prm import files
from prm.data.jsonl import Record
from prm.errors import UserError

_APPLICATION_ID = 0x50524D31  # "PRM1" marks the file as ours, with this schema.


def get_local_path(path: files.PathLike, create: bool) -> Path:
    if files.is_remote(path):
        raise UserError(f"{path}: the labelling database must be a local file")
    file = Path(path).expanduser()
    if create and not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(0o600)  # It holds the links and the gold labels.
    if not file.is_file():
        raise UserError(f"{path}: no such labelling database")
    return file


class Database:
    """One connection, which threads take in turns."""

    def __init__(self, path: files.PathLike, create: bool = False) -> None:
        file = get_local_path(path, create)
        self._turn = threading.RLock()
        self._connection = sqlite3.connect(
            file, timeout=60, isolation_level=None, check_same_thread=False
        )
        self._connection.row_factory = sqlite3.Row
        try:
            self.run("PRAGMA synchronous = EXTRA")  # A commit outlives a power cut.
            if create and not self.value("SELECT count(*) FROM sqlite_master"):
                schema = Path(__file__).with_name("schema.sql").read_text()
                mark = f"PRAGMA application_id = {_APPLICATION_ID}"
                self._connection.executescript(f"BEGIN; {schema} {mark}; COMMIT")
            if self.value("PRAGMA application_id") != _APPLICATION_ID:
                raise sqlite3.DatabaseError("it was not made by `prm label`")
        except sqlite3.DatabaseError as error:
            self.close()
            raise UserError(f"{path}: not a usable labelling database: {error}") from None

    def close(self) -> None:
        with self._turn:
            self._connection.close()

    def run(self, sql: str, *values: Any) -> list[sqlite3.Row]:
        with self._turn:
            return self._connection.execute(sql, values).fetchall()

    def value(self, sql: str, *values: Any) -> Any:
        rows = self.run(sql, *values)
        return rows[0][0] if rows else None

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        with self._turn, self._connection:
            self.run("BEGIN IMMEDIATE")
            yield

    def invite(self, names: Sequence[str]) -> None:
        """Only these people's links work. A name keeps its link and screening result for good."""
        self.run("UPDATE labellers SET invited = 0")
        for name in names:
            self.run(
                "INSERT INTO labellers (name, token) VALUES (?, ?)"
                " ON CONFLICT (name) DO UPDATE SET invited = 1",
                name,
                secrets.token_urlsafe(24),
            )

    def offer(self, kind: str, tasks: dict[str, Record], overlap: float = 0) -> None:
        """Makes these the only tasks of their kind on offer. No label is ever removed."""
        self.run("UPDATE tasks SET copies = 0 WHERE kind = ?", kind)
        twice = set(sorted(tasks)[: round(overlap * len(tasks))])  # Keys are hashes.
        for key, task in tasks.items():
            self.run(
                "INSERT INTO tasks (key, kind, copies, body) VALUES (?1, ?2, ?3, ?4)"
                " ON CONFLICT (key) DO UPDATE SET kind = ?2, copies = ?3,"
                # What was found for an earlier generation keeps that generation.
                " body = iif(?2 = 'work' AND id IN (SELECT task FROM assignments), body, ?4)",
                key,
                kind,
                1 + (key in twice),
                json.dumps(task),
            )

    def assignments(self, condition: str, *values: Any) -> list[Record]:
        """Assignments with their tasks, oldest first."""
        rows = self.run(
            "SELECT a.*, t.key, t.body FROM assignments a JOIN tasks t ON t.id = a.task"
            f" WHERE {condition} ORDER BY a.id",
            *values,
        )
        return [
            dict(row, body=json.loads(row["body"]), label=json.loads(row["label"] or "null"))
            for row in rows
        ]
