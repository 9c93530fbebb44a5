"""Text to token ids, by the one construction that sampling, training and scoring share."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from prm.data.records import DEFAULT_SEPARATOR

Tokens = tuple[int, ...]
PROBLEM = "{problem}"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model")


class Tokenizer:
    """A `tokenizer.json` or a SentencePiece model. `files` is all that travels with a model."""

    def __init__(self, files: dict[str, bytes]) -> None:
        self.files = files
        self._name = next(name for name in TOKENIZER_FILES if name in files)
        self._is_json = self._name == "tokenizer.json"

    def _load(self, markup: bool) -> Any:
        if not self._is_json:
            import sentencepiece

            return sentencepiece.SentencePieceProcessor(model_proto=self.files[self._name])
        import tokenizers

        backend = tokenizers.Tokenizer.from_str(self.files[self._name].decode())
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = not markup
        return backend

    @functools.cached_property
    def _plain(self) -> Any:
        return self._load(markup=False)

    @functools.cached_property
    def _markup(self) -> Any:
        return self._load(markup=True)

    @functools.cached_property
    def special_tokens(self) -> dict[str, int]:
        if self._is_json:
            added = self._plain.get_added_tokens_decoder()
            return {token.content: index for index, token in added.items() if token.special}
        control = filter(self._plain.is_control, range(self.size))
        return {self._plain.id_to_piece(index): index for index in control}

    @property
    def size(self) -> int:
        return self._plain.get_vocab_size() if self._is_json else self._plain.vocab_size()

    @property
    def start_id(self) -> int | None:
        """The token that this tokenizer puts before every text, if any."""
        if not self._is_json:
            return self._plain.bos_id() if self._plain.bos_id() >= 0 else None
        encoding = self._plain.encode("a")
        return encoding.ids[0] if encoding.special_tokens_mask[0] else None

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        """Text that spells a special token stays text."""
        texts = [text.encode(errors="replace").decode() for text in texts]  # Lone surrogates.
        if not self._is_json:
            return [tuple(self._plain.encode(text)) for text in texts]
        encodings = self._plain.encode_batch_fast(texts, add_special_tokens=False)
        return [tuple(encoding.ids) for encoding in encodings]

    def encode_markup(self, text: str) -> Tokens:
        """Encodes a template, in which special tokens are meant."""
        special = [token for token in self.special_tokens if token in text]
        if not special:
            return self.encode([text])[0]
        if self._is_json:
            text = text.encode(errors="replace").decode()
            return tuple(self._markup.encode(text, add_special_tokens=False).ids)
        before, token, after = text.partition(special[0])
        return (*self.encode_markup(before), self.special_tokens[token], *self.encode_markup(after))

    def decode(self, tokens: Sequence[int]) -> str:
        if self._is_json:
            return self._plain.decode(tokens)
        size = self.size  # Embedding tables are often padded beyond it.
        return self._plain.decode([token for token in tokens if token < size])


@dataclasses.dataclass(frozen=True)
class TextFormat:
    """How a model lays out a problem and its steps."""

    prompt: str = PROBLEM
    separator: str = DEFAULT_SEPARATOR
    separator_after_prompt: bool = True
    start_id: int | None = None
    end_ids: Tokens = ()


class Encoded(NamedTuple):
    tokens: Tokens
    prompt_length: int
    step_ends: Tokens  # The index of each step's last token.


def _encode_prompt(tokenizer: Tokenizer, layout: TextFormat, problem: str) -> Tokens:
    before, _, after = layout.prompt.partition(PROBLEM)
    if any(token in problem for token in tokenizer.special_tokens):
        plain = tokenizer.encode([problem])[0]
        tokens = tokenizer.encode_markup(before) + plain + tokenizer.encode_markup(after)
    else:
        tokens = tokenizer.encode_markup(before + problem + after)
    if layout.start_id is not None and tokens[:1] != (layout.start_id,):
        tokens = (layout.start_id, *tokens)
    return tokens


def encode_solutions(
    tokenizer: Tokenizer, layout: TextFormat, solutions: Iterable[tuple[str, Sequence[str]]]
) -> list[Encoded]:
    """Encodes (problem, steps) pairs: each step by itself, followed by the separator's ids."""
    keys = [(problem, tuple(steps)) for problem, steps in solutions]
    distinct = dict.fromkeys(keys)
    separator = tokenizer.encode_markup(layout.separator)
    texts = list({step for _, steps in distinct for step in steps})
    step_tokens = {
        t: ids + separator for t, ids in zip(texts, tokenizer.encode(texts), strict=True)
    }
    after_prompt = separator if layout.separator_after_prompt else ()
    prompts = {
        problem: _encode_prompt(tokenizer, layout, problem) + after_prompt
        for problem in {problem for problem, _ in distinct}
    }
    encoded = {}
    for problem, steps in distinct:
        parts = [prompts[problem], *(step_tokens[step] for step in steps)]
        ends = tuple(itertools.accumulate(map(len, parts), initial=-1))[2:]
        encoded[problem, steps] = Encoded(tuple(itertools.chain(*parts)), len(parts[0]), ends)
    return [encoded[key] for key in keys]
