import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    assert_usage_error,
    make_random_model,
    make_solutions,
    read_jsonl,
    run_command,
    write_jsonl,
)

from prm.data.packing import pack_sequences
from prm.errors import UserError
from prm.inference.score import compute_log_scores, compute_step_log_probs, prepare_batch, score
from prm.models import sharding, store
from prm.models.attention import KERNELS, compute_plain_attention
from prm.models.decoder import apply_rms_norm
from prm.models.model import Model


@pytest.mark.parametrize("kernel, width", [("blocked", 16), ("splash", 128)])
def test_attention_kernels_match_the_plain_one_and_its_gradients(kernel, width):
    rng = np.random.default_rng(0)
    trunk = rng.integers(9, size=230).tolist()
    sequences = [
        (*trunk[: rng.integers(230)], *rng.integers(9, size=40).tolist()) for _ in range(12)
    ]
    ends = pack_sequences(sequences, [()] * 12, 384).blocks[0].ends[:2]
    inputs = [rng.normal(size=(2, 384, heads, width)).astype(np.float32) for heads in (4, 2, 2, 4)]
    fast = functools.partial(KERNELS[kernel], **({"interpret": True} if kernel == "splash" else {}))

    @functools.partial(jax.jit, static_argnums=0)
    def results(attention, query, key, value, direction, ends):
        out, backward = jax.vjp(lambda *qkv: attention(*qkv, ends), query, key, value)
        return out, *backward(direction)

    for got, want in zip(
        *(results(f, *inputs, ends) for f in (fast, compute_plain_attention)), strict=True
    ):
        np.testing.assert_allclose(got, want, atol=5e-5)


def step_probs(model, samples):
    return [[s["1"] for s in row["rating_probs"]] for row in score(model, samples)]


def test_tree_packed_scores_equal_one_by_one_scores_beside_a_long_neighbour(one_device):
    model = make_random_model(one_device, classes=3)
    samples = [*make_solutions(12), {"problem": "</s>", "steps": ["x" * 150, "y" * 90]}]
    for sample, packed in zip(samples, step_probs(model, samples), strict=True):
        np.testing.assert_allclose(packed, step_probs(model, [sample])[0], atol=1e-5)


def test_a_solution_in_a_longer_row_of_its_own_changes_no_score(one_device, monkeypatch):
    model = make_random_model(one_device, classes=3)
    samples = [*make_solutions(20), {"problem": "long", "steps": ["x" * 40, "y" * 40]}]
    together = np.hstack(step_probs(model, samples))
    monkeypatch.setattr("prm.data.packing.LONG_ROW", 32)
    assert len(prepare_batch(model.spec, samples).packed.blocks) == 2
    np.testing.assert_allclose(np.hstack(step_probs(model, samples)), together, atol=1e-5)


def test_the_norms_written_out_gradient_is_the_automatic_one():
    def plain(x, scale, epsilon):
        return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * scale

    x = jax.random.normal(jax.random.key(0), (2, 5, 3, 8))
    got, want = (
        jax.grad(lambda *inputs, f=f: jnp.sin(f(*inputs, 1e-5)).sum(), (0, 1))(x, x[0, 0, 0])
        for f in (apply_rms_norm, plain)
    )
    np.testing.assert_allclose(*(np.hstack([*map(np.ravel, g)]) for g in (got, want)), atol=1e-5)


def test_eight_devices_score_like_one(tiny_prm, one_device):
    samples = [*make_solutions(40), {"problem": "long", "steps": ["x" * 200]}]
    meshes = one_device, sharding.make_mesh(data=2, fsdp=2, tensor=2)
    one, eight = (
        np.hstack(step_probs(store.load_model(tiny_prm, mesh=m), samples)) for m in meshes
    )
    np.testing.assert_allclose(one, eight, atol=1e-5)


def test_the_padding_id_in_a_prompt_is_an_ordinary_token(one_device):
    model = make_random_model(
        one_device, classes=3, prompt="<s>{problem}<s>"
    )  # <s> is 0, as padding is.
    moved = dataclasses.replace(model.spec.layout, prompt="</s>{problem}</s>")
    embedding = model.params["embedding"]
    params = model.params | {"embedding": embedding.at[1].set(embedding[0]).at[0].set(7.0)}
    other = Model(dataclasses.replace(model.spec, layout=moved), params, one_device)
    got, want = (np.hstack(step_probs(m, make_solutions(5))) for m in (model, other))
    np.testing.assert_allclose(got, want, atol=1e-6)


@pytest.mark.parametrize("logits", [(8, 9), (50, 51)])
def test_a_bfloat16_model_keeps_confident_scores_apart(one_device, logits):
    model = make_random_model(one_device, classes=2)
    scores = []
    for logit in logits:
        params = {k: v.astype(jnp.bfloat16) for k, v in model.params.items()}
        params |= {"head": jnp.zeros((32, 2)), "head_bias": jnp.array([0.0, logit])}
        prepared = prepare_batch(model.spec, make_solutions(1))
        log_probs = compute_step_log_probs(Model(model.spec, params, one_device), prepared)
        scores.append(compute_log_scores("orm", log_probs, prepared.bounds)[0])
    assert scores[0] < scores[1] < 0


def test_the_score_counts_neutral_as_good_and_other_fields_are_kept(one_device):
    (row,) = score(
        make_random_model(one_device, classes=3), [{"problem": "p", "text": "a\n\nb", "x": [1]}]
    )
    assert row["prm_score"] == pytest.approx(
        np.prod([p["1"] + p["0"] for p in row["rating_probs"]])
    )
    assert row["steps"] == ["a", "b"] and row["x"] == [1]


def test_a_long_solution_is_refused_rather_than_ranked_on_its_prefix(tiny_prm, tmp_path):
    path = write_jsonl(
        tmp_path / "s.jsonl", [*make_solutions(1), {"problem": "p", "steps": ["x" * 9000]}]
    )
    assert "s.jsonl:2: too long" in assert_usage_error(
        "score", tiny_prm, path, "-o", tmp_path / "out"
    )
    assert not (tmp_path / "out").exists()


def test_two_models_share_a_file_and_seen_problems_are_marked(tiny_prm, tmp_path):
    rows = [{"problem": p, "steps": ["fine."], "answer": "1", "is_correct": True}
            for p in ("Problem\n  1 ", "A new problem")]  # fmt: skip
    path = write_jsonl(tmp_path / "s.jsonl", rows)
    assert "8 devices" in run_command("score", tiny_prm, path, "-o", path)[2]
    run_command("score", tiny_prm, path, "--as", "b", "-o", path)
    assert [
        (r["b_score"] == r["prm_score"], r.get("seen_in_training")) for r in read_jsonl(path)
    ] == [
        (True, True),
        (True, None),
    ]
    assert "1 problems (1 rows) were seen in training, first 'Problem" in assert_usage_error(
        "eval", path
    )
    assert '"problems": 1' in run_command("eval", path, "--seen", "drop", "--json")[1]
    assert '"problems": 2' in run_command("eval", path, "--seen", "allow", "--json")[1]


def test_a_checkpoint_without_its_head_does_not_load(one_device, tmp_path):
    model = make_random_model(one_device, classes=3)
    headless = {name: array for name, array in model.params.items() if name != "head"}
    store.save_model(Model(model.spec, headless, one_device), tmp_path)
    with pytest.raises(UserError, match="missing or damaged"):
        store.load_model(tmp_path)
