"""Step ratings from people, through a web page and a SQLite database."""

from prm.labels.people.reports import agreement, export_prm800k, format_agreement, read_ratings
from prm.labels.people.serve import label_by_people

__all__ = ["agreement", "export_prm800k", "format_agreement", "label_by_people", "read_ratings"]
