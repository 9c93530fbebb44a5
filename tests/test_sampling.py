import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import make_random_model

from prm.inference import decode
from prm.inference.sample import Prefix, Sampling, generate_completions, sample
from prm.models import sharding, store
from prm.models.attention import make_tree_attention
from prm.models.decoder import compute_logits
from prm.models.model import Model
from prm.training.loop import train
from prm.training.recipe import Recipe

PROBLEMS = [{"problem": f"Problem {'x' * i}", "answer": str(i), "level": i} for i in range(12)]


def greedy_without_a_cache(model, prefix, count):
    @jax.jit
    def logits(tokens):
        attend = make_tree_attention(jnp.full((1, 96), 96), model.mesh)
        hidden, _ = model.decoder.compute_hidden_states(
            model.params, tokens[None], jnp.arange(96)[None], attend
        )
        return compute_logits(model.params, hidden[0])

    tokens = list(model.spec.encode([(prefix.problem["problem"], prefix.steps)])[0].tokens)
    for _ in range(count):
        tokens.append(int(logits(np.pad(tokens, (0, 96 - len(tokens))))[len(tokens) - 1].argmax()))
    return model.spec.tokenizer.decode(tokens[-count:])


@pytest.mark.parametrize("prompts, tokens", [(2, 12), (2, 70), (12, 70)])
def test_cached_decoding_equals_uncached(one_device, prompts, tokens):
    model = make_random_model(one_device, end_ids=())
    prefixes = [Prefix(p, ["fine."] * (i % 2)) for i, p in enumerate(PROBLEMS[:prompts])]
    results = list(
        generate_completions(model, prefixes, 2, 0, Sampling(temperature=0, max_tokens=tokens))
    )
    for index in (0, -1):
        want = greedy_without_a_cache(model, prefixes[index], tokens)
        assert [completion.text for completion in results[index]] == [want] * 2


def test_pages_read_in_groups_give_the_samples_of_whole_caches(one_device, monkeypatch):
    model = make_random_model(one_device, end_ids=(1, 2, 3), seed=1)
    prefixes = [Prefix(p, ["xyz"] * 9 * i) for i, p in enumerate(PROBLEMS[:5])]  # 1 to 3 pages.
    monkeypatch.setattr("prm.inference.cache._VALUES_AT_ONCE", 4096)  # Four slots to a group.
    results = []
    for longest_unpaged in (32, 200):
        monkeypatch.setattr("prm.inference.sample._SHORT", longest_unpaged)
        results.append(
            list(generate_completions(model, prefixes, 6, 0, Sampling(max_tokens=200, slots=16)))
        )
    assert results[0] == results[1]
    assert len({completion.tokens // 64 for pool in results[0] for completion in pool}) >= 3


def test_long_samples_do_not_wait_behind_later_problems(one_device, monkeypatch):
    model, prefills, prefill = (
        make_random_model(one_device, end_ids=(1, 2, 3)),
        [],
        decode.prefill_prompt,
    )
    monkeypatch.setattr(
        decode, "prefill_prompt", lambda *inputs: prefills.append(1) or prefill(*inputs)
    )
    prefixes = [Prefix({"problem": str(i)}) for i in range(60)]
    next(generate_completions(model, prefixes, 4, 0, Sampling(max_tokens=200, slots=12)))
    assert len(prefills) < 15


def test_samples_differ_but_do_not_depend_on_batch_mesh_or_order(one_device, tmp_path):
    model = make_random_model(one_device, end_ids=tuple(range(1, 8)))  # Lengths are uneven.
    store.save_model(model, tmp_path)
    settings = Sampling(max_tokens=60)
    whole = list(sample(model, PROBLEMS[:3], 16, 7, settings))
    long = [str(row["steps"]) for row in whole if len(str(row["steps"])) > 15]
    assert len(set(long)) == len(long) > 30
    assert {row["finish_reason"] for row in whole} == {"stop", "length"}
    assert list(sample(model, PROBLEMS[:3], 16, 7, dataclasses.replace(settings, slots=5))) == whole
    assert list(sample(model, PROBLEMS[2:3], 4, 7, settings)) == whole[32:36]
    spread = store.load_model(tmp_path, mesh=sharding.make_mesh(data=4, fsdp=1, tensor=2))
    assert list(sample(spread, PROBLEMS[:3], 16, 7, settings)) == whole
    assert list(sample(model, PROBLEMS[:3], 16, 8, settings)) != whole


@pytest.mark.parametrize("temperature, min_p", [(1.0, 0.0), (0.5, 0.0), (1.0, 0.3)])
def test_tokens_are_drawn_with_their_probabilities(temperature, min_p):
    logits = np.random.default_rng(0).normal(size=11).astype(np.float32)
    keys = jax.random.split(jax.random.key(0), 40_000)
    drawn = decode.sample_tokens(jnp.tile(logits, (len(keys), 1)), keys, temperature, min_p)
    odds = np.exp((logits - logits.max()) / temperature)
    odds[odds < min_p] = 0
    np.testing.assert_allclose(
        np.bincount(drawn, minlength=11) / len(keys), odds / odds.sum(), atol=0.01
    )


@pytest.fixture(scope="module")
def echo(tiny_model, one_device):
    """A generator that boxes its problem's letter, writes two stops, and boxes something else."""
    rows = [{"problem": c, "steps": [f"\\boxed{{{c}}} Q: ; \\boxed{{9}}"]} for c in "abc"]
    directory = tiny_model.parent / "echo"
    train(
        "generator", rows, tiny_model, directory, Recipe(epochs=400, learning_rate=1e-2), one_device
    )
    return store.load_model(directory, mesh=one_device)


@pytest.mark.parametrize("stop", ["Q:", ";"])
def test_each_sample_has_its_own_problem_and_ends_at_a_stop(echo, stop):
    problems = [{"problem": c, "answer": c, "solution": "secret"} for c in "abc"]
    rows = list(sample(echo, problems, 4, 0, Sampling(0, max_tokens=40, stop=(stop,), slots=5)))
    assert [(r["problem"], r["answer"], r["ground_truth_answer"]) for r in rows] == [
        (c, c, c) for c in "abc" for _ in range(4)
    ]
    assert not any(stop in row["steps"][0] or "solution" in row for row in rows)


def test_a_sample_cut_off_after_a_box_has_no_answer(echo):
    (row,) = sample(echo, [{"problem": "a"}], 1, 0, Sampling(0, max_tokens=12))
    assert "\\boxed{a}" in row["steps"][0] and (row["answer"], row["finish_reason"]) == (
        None,
        "length",
    )


def test_sampling_stops_at_the_end_of_the_context(one_device):
    model = make_random_model(one_device, end_ids=())
    spec = dataclasses.replace(model.spec, shape=dataclasses.replace(model.spec.shape, context=20))
    prefixes = [Prefix(PROBLEMS[0]), Prefix(PROBLEMS[5])]
    results = generate_completions(
        Model(spec, model.params, one_device), prefixes, 1, 0, Sampling()
    )
    prompts = [len(e.tokens) for e in spec.encode((p.problem["problem"], []) for p in prefixes)]
    assert [r[0].tokens + size for r, size in zip(results, prompts, strict=True)] == [20, 20]
