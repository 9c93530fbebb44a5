import numpy as np
import pytest
from support import SMOLLM, make_random_model, require_hub_model

from prm.data.packing import pack_sequences
from prm.data.records import split_steps
from prm.data.tokenizer import TextFormat, Tokenizer, encode_solutions
from prm.inference.score import prepare_batch
from prm.models import store
from prm.training.objectives import make_examples
from prm.training.recipe import Recipe


@pytest.mark.parametrize("seed", range(30))
def test_each_token_sees_exactly_its_own_prefix(seed):
    rng = np.random.default_rng(seed)
    sequences = [tuple(rng.integers(1, 4, rng.integers(1, 12)).tolist()) for _ in range(40)]
    length = int(rng.integers(4, 60))  # Some sequences may need longer rows.
    blocks, marks, _ = pack_sequences(sequences, [range(len(s)) for s in sequences], length)
    places = [(rows, *place) for rows in blocks for place in np.ndindex(rows.tokens.shape)]
    prefixes = [s[: i + 1] for s in sequences for i in range(len(s))]
    for prefix, mark in zip(prefixes, marks, strict=True):
        rows, row, query = places[mark]
        visible = [k for k in range(query + 1) if query < rows.ends[row, k]]
        assert tuple(rows.tokens[row, visible]) == prefix
        assert rows.positions[row, query] == len(prefix) - 1
        assert len(prefix) == 1 or rows.parents[row, query] == visible[-2]


def test_a_shared_prefix_is_stored_once():
    assert pack_sequences([(1, 2, 3), (1, 2, 4), (1, 2, 3), (1, 2)], [()] * 4, 8).real_tokens == 4


def test_one_long_sequence_lengthens_only_its_own_row():
    sequences = [(0,) * 100, *((i,) * 16 for i in range(1, 12))]
    blocks = pack_sequences(sequences, [()] * 12, 32).blocks
    assert [block.tokens.shape for block in blocks] == [(1, 128), (5, 32)]


@pytest.mark.parametrize("source", ["tiny", SMOLLM])
def test_every_step_has_one_position_whatever_its_text(source, tiny_model):
    spec = store.load_spec(tiny_model if source == "tiny" else require_hub_model(source))
    steps = [
        "ends in space ",
        "newline\n",
        "digit 2",
        "$x$",
        "has \n\n inside",
        "</s><|im_end|>",
        "",
    ]
    (encoded,) = spec.encode([("Problem", steps)])
    starts = [encoded.prompt_length, *(end + 1 for end in encoded.step_ends)]
    pieces = [encoded.tokens[a:b] for a, b in zip(starts, starts[1:], strict=False)]  # noqa: RUF007
    assert [spec.tokenizer.decode(piece) for piece in pieces] == [s + "\n\n" for s in steps]


def test_training_and_scoring_see_the_same_ids(one_device):
    spec = make_random_model(one_device, classes=3).spec
    sample = {"problem": "Problem 1$", "steps": ["fine.", "oops ", "So 2\n"], "ratings": [1, 0, 1]}
    (example,) = make_examples(spec, [sample], Recipe(), 99)
    (rows,), marks, size = prepare_batch(spec, [sample]).packed
    assert tuple(rows.tokens[0, :size]) == example.tokens and list(marks) == example.targets


@pytest.mark.parametrize("prompt", ["{problem}", "<s>user: {problem}"])
def test_the_start_token_comes_once(one_device, prompt):
    tokenizer = make_random_model(one_device).spec.tokenizer
    (encoded,) = encode_solutions(tokenizer, TextFormat(prompt, start_id=0), [("<s>Why?", ["<s>"])])
    assert encoded.tokens[0] == 0 and encoded.tokens.count(0) == 1


def test_a_real_sentencepiece_model_that_drops_newlines_still_marks_each_step():
    hub = pytest.importorskip("huggingface_hub")
    require_hub_model(SMOLLM)
    with open(hub.hf_hub_download("google-t5/t5-small", "spiece.model"), "rb") as stream:
        tokenizer = Tokenizer({"spiece.model": stream.read()})
    (encoded,) = encode_solutions(tokenizer, TextFormat(), [("Why?", ["one", "two"])])
    assert [tokenizer.decode([encoded.tokens[end]]) for end in encoded.step_ends] == ["one", "two"]


@pytest.mark.parametrize(
    "steps",
    [
        ["a", "b\n\n# Answer\n\n4"],
        ["a $$x\n\ny$$ b", "c"],
        ["\\[\n\nx\n\n\\]", "\\begin{align*}a\n\nb\\end{align*}", "end"],
        ["costs $$ and", "more \\[ text", "end"],
    ],
)
def test_text_is_not_cut_inside_display_maths_or_before_the_answer(steps):
    assert split_steps("\n\n".join(steps)) == steps
    assert split_steps("\n\n\n\n".join(steps).replace("\n", "\r\n") + "\n\n") == steps
