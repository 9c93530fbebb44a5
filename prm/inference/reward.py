"""A reward model as a function of text: for one solution, or for reinforcement learning."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from prm.analysis.scoring_rules import compute_step_scores
from prm.data.columns import list_turns
from prm.data.jsonl import Record
from prm.errors import UserError
from prm.inference.score import score
from prm.models.model import Model

Text = str | list[Record]  # Plain text, or chat messages.


class SolutionScore(NamedTuple):
    solution_score: float
    step_scores: list[float]  # Each step's P(not negative). An ORM has none.


def score_solution(model: Model, problem: str, solution: str | Sequence[str]) -> SolutionScore:
    """`solution` is text, which is split as `prm score` splits it, or a list of steps."""
    fields = {"text": solution} if isinstance(solution, str) else {"steps": list(solution)}
    (row,) = score(model, [{"problem": problem} | fields], name="prm")
    return SolutionScore(row["prm_score"], compute_step_scores(row.get("rating_probs") or ()))


def _get_text(value: Text, role: str) -> str:
    """Returns the text itself, or the last turn of `role` in a conversation."""
    if isinstance(value, str):
        return value
    if not (turns := list_turns(value, role)):
        raise UserError(f"a conversation has no {role} turn: {value!r:.80}")
    return turns[-1]


def make_reward_function(model: Model) -> Callable[..., list[float]]:
    """Returns a function of `prompts` and `completions`, as TRL's `GRPOTrainer` calls it."""

    def compute_rewards(
        prompts: Sequence[Text], completions: Sequence[Text], **_other_columns: object
    ) -> list[float]:
        rows = [
            {"problem": _get_text(prompt, "user"), "text": _get_text(completion, "assistant")}
            for prompt, completion in zip(prompts, completions, strict=True)
        ]
        return [row["reward_score"] for row in score(model, rows, name="reward")]

    return compute_rewards
