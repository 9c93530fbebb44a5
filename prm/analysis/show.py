"""A solution for the terminal, with each step beside its score and its rating."""

import itertools

from prm.analysis.scoring_rules import compute_step_scores, get_probs_field
from prm.data.jsonl import Record
from prm.data.records import get_steps
from prm.terminal import make_printable

_GREEN, _YELLOW, _RED = 32, 33, 31
_RATINGS = {1: "+1", 0: " 0", -1: "-1", None: "  "}


def render_solution(sample: Record, model: str = "prm", coloured: bool = True) -> str:
    """Steps are coloured by the model's score, or by their rating if there is none."""
    facts = ("unique_id", "answer", "ground_truth_answer", "is_correct", f"{model}_score")
    summary = ", ".join(f"{key}: {sample[key]}" for key in facts if key in sample)
    lines = [make_printable(f"{sample.get('problem', '')}\n[{summary}]")]
    scores = compute_step_scores(sample.get(get_probs_field(model)) or ())
    own_steps = sample.get(f"{model}_steps")
    ratings = () if own_steps else sample.get("ratings") or ()
    for step, score, rating in itertools.zip_longest(
        own_steps or get_steps(sample), scores, ratings
    ):
        margin = f"  {'    ' if score is None else f'{score:.2f}'} {_RATINGS[rating]}  "
        line = margin + make_printable(step or "").replace("\n", "\n" + " " * len(margin))
        good = rating >= 0 if score is None and rating is not None else score
        if coloured and good is not None:
            line = (
                f"\x1b[{_GREEN if good >= 0.8 else _YELLOW if good >= 0.5 else _RED}m{line}\x1b[0m"
            )
        lines.append(line)
    return "\n".join(lines)
