"""Chains of small arithmetic operations, and the exact checker of their steps."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from prm.data.jsonl import Record, copy_with_fields
from prm.data.records import get_steps, make_ratings

NUMBERS = range(16)
OPERANDS = range(2, 8)
SEPARATOR = "\n"
PHRASINGS = ("=", " is ")
_VERBS = {"+": "Add", "-": "Subtract", "*": "Multiply by"}
_SIGNS = {verb: sign for sign, verb in _VERBS.items()}
_INSTRUCTION = re.compile(rf"({'|'.join(_SIGNS)}) (\d)\.")


class Operation(NamedTuple):
    sign: str
    operand: int

    def compute_result(self, value: int) -> int:
        operand = self.operand
        return {"+": value + operand, "-": value - operand, "*": value * operand}[self.sign]

    def format_instruction(self) -> str:
        return f" {_VERBS[self.sign]} {self.operand}."

    def format_step(self, value: int, result: int, phrasing: str) -> str:
        return f"{value}{self.sign}{self.operand}{phrasing}{result}"


OPERATIONS = [Operation(sign, operand) for sign in _VERBS for operand in OPERANDS]
VALID_OPERATIONS = {
    value: [operation for operation in OPERATIONS if operation.compute_result(value) in NUMBERS]
    for value in NUMBERS
}


def format_start(value: int) -> str:
    return f"Start with {value}."


def format_answer(value: int) -> str:
    return f" #### {value}"


def format_problem(start: int, operations: Sequence[Operation]) -> str:
    return format_start(start) + "".join(operation.format_instruction() for operation in operations)


def sample_problem(rng: np.random.Generator, operation_count: int) -> Record:
    start = value = int(rng.integers(len(NUMBERS)))
    operations = []
    for _ in range(operation_count):
        choices = VALID_OPERATIONS[value]
        operations.append(choices[rng.integers(len(choices))])
        value = operations[-1].compute_result(value)
    return {"problem": format_problem(start, operations), "answer": str(value)}


def list_correct_steps(problem: str) -> list[set[str]]:
    """Returns the correct texts of each step: one for each phrasing."""
    value = int(problem.split(".")[0].split()[-1])
    operations = [Operation(_SIGNS[verb], int(n)) for verb, n in _INSTRUCTION.findall(problem)]
    correct_steps = []
    for index, operation in enumerate(operations):
        result = operation.compute_result(value)
        answer = format_answer(result) if index == len(operations) - 1 else ""
        correct_steps.append({operation.format_step(value, result, p) + answer for p in PHRASINGS})
        value = result
    return correct_steps


def find_first_error(correct_steps: Sequence[set[str]], steps: Sequence[str]) -> int | None:
    """Returns the index of the first incorrect step. Too few or too many steps are an error."""
    for index, (step, correct_texts) in enumerate(zip(steps, correct_steps, strict=False)):
        if step not in correct_texts:
            return index
    return None if len(steps) == len(correct_steps) else min(len(steps) - 1, len(correct_steps))


def check_steps(samples: Iterable[Record]) -> Iterator[Record]:
    """Sets exact `ratings`, up to the first incorrect step."""
    problem, correct_steps = None, []
    for sample in samples:
        if sample["problem"] != problem:
            problem, correct_steps = sample["problem"], list_correct_steps(sample["problem"])
        steps = get_steps(sample, SEPARATOR)
        ratings = make_ratings(find_first_error(correct_steps, steps), len(steps)) if steps else []
        yield copy_with_fields(sample, ratings=ratings)
