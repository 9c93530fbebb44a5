"""The one title of each series and baseline, for legends, tables and sentences."""

TITLES = {
    "process_active": "PRM with active learning",
    "process": "PRM with uniform labels",
    "outcome_teacher": "ORM with teacher labels",
    "outcome_answer": "ORM with final-answer labels",
    "process_shuffled": "PRM with shuffled labels",
    "one_sample": "One sample",
    "majority": "Majority voting",
    "no_labels": "Untrained base",
    "oracle": "Oracle ceiling",
    "prm": "PRM",
    "orm": "ORM",
}


def get_title(name: str) -> str:
    return TITLES.get(name) or name.removeprefix("process_").replace("_", " ")
