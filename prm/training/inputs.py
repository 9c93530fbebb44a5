"""Reads training files, leaving out evaluation problems."""

import collections
from collections.abc import Iterable

from prm.data.formats import ReadOptions, Sources, read_documents, read_samples, report_dropped
from prm.data.jsonl import Record
from prm.data.records import fingerprint_problem, grade


def read_training_data(
    objective: str,
    sources: Sources,
    exclude: Iterable[Record] = (),
    options: ReadOptions = ReadOptions(),
) -> list[Record]:
    dropped: collections.Counter[str] = collections.Counter()
    excluded = {fingerprint_problem(record["problem"]) for record in exclude}
    if objective == "lm":
        records = read_documents(sources, options)
    else:
        records = read_samples(sources, options, dropped=dropped)
    kept = []
    for record in records:
        if excluded and fingerprint_problem(record.get("problem") or "") in excluded:
            dropped["of excluded problems"] += 1
        elif objective != "prm" and record.get("alternative"):
            dropped["that are candidate steps, and not whole solutions"] += 1
        else:
            kept.append(record)
    report_dropped(dropped)
    return list(grade(kept, only_missing=True)) if objective == "orm" else kept
