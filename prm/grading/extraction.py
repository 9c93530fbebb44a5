"""Finds the final answer in a solution's text."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_HEADING = re.compile(r"^#{1,3} ?(?:Final )?Answer(?::|[ \t]*\r?\n)\s*", re.MULTILINE)
_LINE_MARKER = re.compile(r"(?:(?<!#)####(?!#)|^A:)[ \t]*", re.MULTILINE)
_PHRASE = re.compile(
    r"(?:\banswer is\b(?! (?:correct|reasonable|consistent|valid|right)\b)"
    r"|\bfinal answer\**:|^\**answer\**:)[\s:*]*",
    re.I | re.M,
)
_SENTENCE_END = re.compile(r"(?<![ap]\.m)\.(?:\s|$)|\n")
_DISPLAY = re.compile(r"\$\$(.{1,2000}?)\$\$|\\\[(.{1,2000}?)\\\]", re.DOTALL)


def find_closing_brace(text: str, opening: int) -> int | None:
    """The index of the brace that closes the one at `opening`."""
    depth = 0
    for match in _BRACE.finditer(text, opening):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if depth == 0:
            return match.start()
    return None


def _get_text_after_last(marker: re.Pattern[str], text: str) -> str | None:
    ends = [match.end() for match in marker.finditer(text)]
    return text[ends[-1] :] if ends else None


def _find_boxed_answer(text: str) -> str | None:
    rest = _get_text_after_last(_BOX, text)
    if rest is None:
        return None
    if not rest.startswith("{"):
        return re.split(r"[\s$]", rest, maxsplit=1)[0].rstrip(".")
    end = find_closing_brace(rest, 0)
    if not end:
        return ""
    # Boxes joined by "and" or "or" are one answer, and a hedge must not pass for its last part.
    before = text[max(0, len(text) - len(rest) - 300) : len(text) - len(rest)]
    joined = re.search(r"\}[$ ]*(?:,|(?:\\text\{ ?)?(?:and|or)(?: ?\})?)[$ ]*\\boxed\s*$", before)
    earlier = _find_boxed_answer(before[: joined.start() + 1]) if joined else None
    return f"{earlier}, {rest[1:end]}" if earlier and earlier != rest[1:end] else rest[1:end]


def _get_leading_answer(text: str, end: re.Pattern[str]) -> str:
    if display := _DISPLAY.match(text):
        return display[1] or display[2]
    return end.split(text, maxsplit=1)[0]


def _find_marked_answer(text: str) -> str | None:
    if (rest := _get_text_after_last(_HEADING, text)) is not None and not _PHRASE.search(rest):
        return _find_boxed_answer(rest) or _get_leading_answer(rest, re.compile(r"\n\s*\n"))
    # `####` also opens Markdown headings and `A:` names options, so they count on the last line.
    rest = _get_text_after_last(_LINE_MARKER, text.rstrip().rpartition("\n")[2])
    if rest is not None and not _PHRASE.search(rest) and not re.match(r"[*\s]*[A-Z][a-z]{3}", rest):
        return _find_boxed_answer(rest) or rest
    if (boxed := _find_boxed_answer(text)) is not None:
        return boxed
    if (rest := _get_text_after_last(_PHRASE, text)) is not None:
        return _get_leading_answer(rest, _SENTENCE_END).rstrip("* ")
    number = re.search(r"^#### *(-?\$?[\d,./]*\d)\s*$", text, re.MULTILINE)
    return number[1] if number else None


def extract_answer(text: str) -> str | None:
    """The answer after `# Answer`, `####`, `A:` or "the answer is", or in the last box."""
    answer = (_find_marked_answer(text) or "").strip()
    if answer.count("$") == 2 and answer[0] == answer[-1] == "$":
        answer = answer[1:-1].strip()
    return answer or None
