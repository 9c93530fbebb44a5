import collections
import dataclasses
import signal

import jax
import numpy as np
import optax
import pytest
from support import (
    SMOLLM,
    assert_usage_error,
    find_real_data,
    get_output,
    make_random_model,
    make_solutions,
    read_logged_metric,
    require_hub_model,
    run_command,
    start_process,
    wait_for_exit,
    wait_for_path,
    write_jsonl,
)

from prm import hosts
from prm.data.formats import read_samples
from prm.errors import PreemptedError, UserError
from prm.inference.score import score
from prm.models import sharding, store
from prm.training import batches, objectives
from prm.training.batches import MicrobatchConfig, make_example_groups
from prm.training.loop import make_step, train
from prm.training.objectives import CLASSES, Example, compute_loss_totals, derive_metadata
from prm.training.recipe import Recipe

RECIPE = Recipe(epochs=3, batch_size=4, learning_rate=1e-3, row_length=32)


def weights(directory, mesh):
    return np.hstack(
        [np.ravel(w) for _, w in sorted(store.load_model(directory, mesh=mesh).params.items())]
    )


def gradient(model, layout, units):
    def loss(params, batch):
        return compute_loss_totals(model.decoder, params, batch)[0]

    step = jax.jit(jax.value_and_grad(loss))
    parts = [step(model.params, b) for group in units for b in layout.make_microbatches(group)[0]]
    return np.sum(
        [np.hstack([np.ravel(leaf) for leaf in jax.tree.leaves(p)]) for p in parts], axis=0
    )


@pytest.mark.parametrize("objective", CLASSES)
def test_tree_packed_gradients_equal_one_by_one_gradients(one_device, objective, monkeypatch):
    model = make_random_model(one_device, CLASSES[objective])
    spec = dataclasses.replace(model.spec, objective=objective)
    units, classes = (
        make_example_groups(spec, make_solutions(30), Recipe()),
        max(1, spec.shape.classes),
    )
    alone = gradient(model, MicrobatchConfig(1, 32, classes), [[unit] for unit in units])
    monkeypatch.setattr(objectives, "LOGITS_AT_ONCE", 288 * 64)  # The packed loss goes in slices.
    np.testing.assert_allclose(
        gradient(model, MicrobatchConfig(1, 256, classes), [units]), alone, atol=2e-3, rtol=2e-4
    )


@pytest.mark.parametrize("seed", range(20))
def test_microbatches_of_any_layout_hold_each_label_once_on_its_own_token(one_device, seed):
    rng, spec = np.random.default_rng(seed), make_random_model(one_device, classes=3).spec
    units = make_example_groups(
        spec, make_solutions(int(rng.integers(1, 60)), seed, problems=20), Recipe()
    )
    shards, length, grain = (int(rng.choice(c)) for c in ([1, 2, 4], [8, 16, 64], [4, 16, 128]))
    layout = MicrobatchConfig(shards * int(rng.integers(1, 5)), length, 3, shards, grain)
    found = collections.Counter()
    for rows, weights in layout.make_microbatches(units)[0]:
        assert len(weights) % shards == 0 and weights.shape[:2] == rows.tokens.shape
        for row, query, label in np.argwhere(weights):
            path = rows.tokens[row, : query + 1][rows.ends[row, : query + 1] > query]
            found[tuple(path), label] += weights[row, query, label]
    assert found == collections.Counter(
        (e.tokens[: target + 1], label)
        for (e,) in units
        for target, label in zip(e.targets, e.classes, strict=True)
    )


def test_every_device_gets_rows_of_real_tokens():
    units = [[Example((i,) * 2048, [2047], [0], {})] for i in range(8)]
    (batch,), _, tokens = MicrobatchConfig.choose(
        units, Recipe(), 0, sharding.make_mesh()
    ).make_microbatches(units)
    assert batch.rows.tokens.size == tokens == 8 * 2048


def test_real_trees_are_packed_with_under_five_percent_of_padding(one_device):
    spec = derive_metadata(store.load_spec(require_hub_model(SMOLLM)), "prm", None)
    units = make_example_groups(
        spec, list(read_samples(find_real_data("prm800k/phase1_test.jsonl"))), Recipe()
    )
    layout = MicrobatchConfig.choose(units, Recipe(), 3, one_device)
    steps = [
        layout.make_microbatches(units[start : start + 8]) for start in range(0, len(units), 8)
    ]
    computed = sum(batch.rows.tokens.size for microbatches, _, _ in steps for batch in microbatches)
    assert sum(tokens for _, _, tokens in steps) > 0.95 * computed


def test_weights_equal_the_ratings_class_by_class(one_device):
    rows = [{"problem": "p", "steps": list("abcde"), "ratings": r}
            for r in ([1, 0, None, -1, 1], [1, -1, None, None, None], [None] * 5)]  # fmt: skip
    units = make_example_groups(make_random_model(one_device, classes=3).spec, rows, Recipe())
    (batch,), weight, _ = MicrobatchConfig(1, 32, 3).make_microbatches(units)
    assert batch.weights.sum((0, 1)).tolist() == [2, 1, 2] and weight == 5
    assert sorted(batch.weights[batch.weights.any(-1)].tolist()) == [
        [0, 0, 2],
        [1, 0, 0],
        [1, 1, 0],
    ]


def test_an_orm_labels_every_token_of_the_solution_and_none_of_the_problem(one_device):
    spec = make_random_model(one_device, classes=2).spec
    ((example,),) = make_example_groups(
        spec, [{"problem": "p", "steps": ["xy"], "is_correct": True}], Recipe()
    )
    assert spec.tokenizer.decode([example.tokens[i] for i in example.targets]) == "xy\n\n"
    assert set(example.classes) == {1}


def test_each_token_of_a_long_document_is_predicted_once(one_device):
    spec = make_random_model(one_device).spec
    units = make_example_groups(spec, [{"text": "abcdxyz" * 9}], Recipe(row_length=16))
    predicted = [example.tokens[i] for (example,) in units for i in example.targets]
    assert spec.tokenizer.decode(predicted) == ("abcdxyz" * 9)[1:] and predicted[-1] == 1


@pytest.mark.parametrize("objective", ["prm", "generator"])
def test_accumulated_and_sharded_training_equal_the_whole_batch(
    tiny_model, one_device, tmp_path, objective
):
    recipe = dataclasses.replace(RECIPE, batch_size=24, epochs=2)
    runs = {
        "whole": (dataclasses.replace(recipe, microbatch_rows=24), one_device),
        "accumulated": (dataclasses.replace(recipe, microbatch_rows=1, recompute=True), one_device),
        "sharded": (recipe, sharding.make_mesh(data=2, fsdp=2, tensor=2)),
    }
    for name, (recipe, mesh) in runs.items():
        train(objective, make_solutions(48), tiny_model, tmp_path / name, recipe, mesh)
        for tag in ("train/loss", "train/gradient_norm"):
            assert read_logged_metric(tmp_path / name, tag) == pytest.approx(
                read_logged_metric(tmp_path / "whole", tag), rel=1e-4
            )
        np.testing.assert_allclose(
            *(weights(tmp_path / n, one_device) for n in (name, "whole")), atol=1e-4
        )


def test_epochs_draw_every_example_once_each():
    drawn = batches.sample_indices(10, 0, 0, 30)
    assert [sorted(drawn[at : at + 10]) for at in (0, 10, 20)] == [list(range(10))] * 3
    assert drawn[:10] != drawn[10:20] and batches.sample_indices(10, 0, 8, 12) == drawn[8:12]


def test_stopping_at_every_step_changes_nothing(tiny_model, one_device, tmp_path):
    recipe = dataclasses.replace(RECIPE, optimizer="muon")
    train("prm", make_solutions(10), tiny_model, tmp_path / "unbroken", recipe, one_device)
    for step in range(1, 8):
        with hosts.request_stop(), pytest.raises(PreemptedError, match=f"saved step {step}$"):
            train("prm", make_solutions(10), tiny_model, tmp_path / "broken", recipe, one_device)
        half_written = tmp_path / "broken" / "checkpoints" / str(step + 1) / "state"
        half_written.mkdir(parents=True)
        (half_written / "junk").write_text("cut off")
    train("prm", make_solutions(10), tiny_model, tmp_path / "broken", recipe, one_device)
    np.testing.assert_array_equal(
        *(weights(tmp_path / n, one_device) for n in ("broken", "unbroken"))
    )
    assert read_logged_metric(tmp_path / "broken", "train/loss") == read_logged_metric(
        tmp_path / "unbroken", "train/loss"
    )


def test_a_checkpoint_resumes_on_another_mesh(tiny_model, one_device, tmp_path):
    train("prm", make_solutions(10), tiny_model, tmp_path / "one", RECIPE, one_device)
    with hosts.request_stop(), pytest.raises(PreemptedError):
        train(
            "prm",
            make_solutions(10),
            tiny_model,
            tmp_path / "moved",
            RECIPE,
            sharding.make_mesh(tensor=2),
        )
    train("prm", make_solutions(10), tiny_model, tmp_path / "moved", RECIPE, one_device)
    np.testing.assert_allclose(
        *(weights(tmp_path / n, one_device) for n in ("one", "moved")), atol=1e-4
    )


def test_a_trained_prm_finds_wrong_steps_in_a_new_process(tiny_prm, tmp_path, one_device):
    rows = make_solutions(20, seed=1)
    wait_for_exit(
        start_process(
            "score", tiny_prm, write_jsonl(tmp_path / "s.jsonl", rows), "-o", tmp_path / "out.jsonl"
        )
    )
    here = score(store.load_model(tiny_prm, mesh=one_device), rows)
    for row, line in zip(here, (tmp_path / "out.jsonl").read_text().splitlines(), strict=True):
        assert (row["prm_score"] > 0.5) == row["is_correct"] and f"{row['prm_score']!r:.6}" in line


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_lora_learns_with_a_low_rank_change_that_is_merged(tiny_model, one_device, tmp_path, dtype):
    recipe = Recipe(epochs=12, learning_rate=2e-2, batch_size=16, lora_rank=2, dtype=dtype)
    validation = make_solutions(30, seed=1, name="Problem 1")
    train("prm", make_solutions(64), tiny_model, tmp_path, recipe, one_device, validation)
    base, tuned = (
        store.load_model(directory, mesh=one_device) for directory in (tiny_model, tmp_path)
    )
    start = {k: v.astype(dtype).astype("float32") for k, v in base.params.items()}
    np.testing.assert_array_equal(tuned.params["embedding"], start["embedding"])
    assert (
        np.linalg.matrix_rank(tuned.params["layers/up"][0] - start["layers/up"][0], tol=1e-4) == 2
    )
    for metric in ("accuracy", "auc", "negative_recall"):
        assert read_logged_metric(tmp_path, f"validation/{metric}")[48] > 0.9
    assert all(
        (r["prm_score"] > 0.5) == r["is_correct"] for r in score(tuned, make_solutions(30, seed=1))
    )


def test_a_loss_that_is_not_finite_stops_training(tiny_model, one_device, tmp_path):
    recipe = dataclasses.replace(RECIPE, learning_rate=1e38, checkpoint_steps=1)
    with pytest.raises(UserError, match="not finite at step"):
        train("prm", make_solutions(10), tiny_model, tmp_path, recipe, one_device)
    assert not store.is_saved(tmp_path)


def test_long_and_excluded_solutions_are_left_out_and_counted(tiny_model, tmp_path):
    long = {"problem": "long", "steps": ["x" * 99], "ratings": [1]}
    data = write_jsonl(
        tmp_path / "data.jsonl",
        [*make_solutions(8, problems=1), long, *make_solutions(3, 0, 1, "Exam")],
    )
    exam = write_jsonl(tmp_path / "exam.jsonl", [{"problem": "Exam  0\n", "answer": "2"}])
    status, _, err = run_command("train", "prm", data, "--model", tiny_model, "-o", tmp_path / "m",
                             "--exclude", exam, "--config.max_length=40")  # fmt: skip
    assert status == 0 and "1 of 9 solutions are too long" in err and "data.jsonl:9" in err
    assert "3 of excluded problems" in err and len(store.load_spec(tmp_path / "m").seen) == 1


def test_a_folder_that_holds_anything_else_is_refused(tiny_model, tiny_prm, tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", make_solutions(4))
    arguments = ("train", "prm", data, "--model", tiny_model, "-o")
    assert "holds a run with another" in assert_usage_error(*arguments, tiny_prm)
    assert "is not empty" in assert_usage_error(*arguments, tmp_path)
    assert "is not empty" in assert_usage_error(*arguments, tiny_model)
    assert "did you mean epochs?" in assert_usage_error(
        *arguments, tmp_path / "m", "--config.epoch=1"
    )
    assert "multiple of 8" in assert_usage_error(
        *arguments, tmp_path / "m", "--config.microbatch_rows=3"
    )
    assert not (tmp_path / "m").exists()


def test_a_reward_model_keeps_its_own_head_but_no_other(tiny_prm, one_device, tmp_path):
    spec = store.load_spec(tiny_prm)
    assert derive_metadata(spec, "orm", None).shape.classes == 2
    train("prm", make_solutions(4), tiny_prm, tmp_path, Recipe(max_steps=0), one_device)
    np.testing.assert_array_equal(weights(tmp_path, one_device), weights(tiny_prm, one_device))


def test_sigterm_saves_and_the_same_command_resumes(tiny_model, tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", make_solutions(16))
    arguments = (
        "train",
        "prm",
        data,
        "--model",
        tiny_model,
        "-o",
        tmp_path / "m",
        "--config.epochs=40",
    )
    running = start_process(*arguments)
    wait_for_path(tmp_path / "m" / "tensorboard", running)
    running.send_signal(signal.SIGTERM)
    assert "saved step" in wait_for_exit(running, status=75)
    assert "resuming at step" in wait_for_exit(start_process(*arguments))
    assert sorted(read_logged_metric(tmp_path / "m", "train/loss")) == list(range(1, 81))
    assert get_output(*arguments) == ""


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_muon_updates_equal_those_of_optax(one_device, lora_rank):
    shape = make_random_model(one_device, classes=3).spec.shape
    recipe = Recipe(optimizer="muon", lora_rank=lora_rank, clip_norm=1e9)
    step = make_step(shape, recipe, one_device, np.float32)
    suffixes = ("_lora_a", "_lora_b") if lora_rank else ("",)
    names = [f"layers/{matrix}{suffix}" for matrix in ("up", "down") for suffix in suffixes]
    rng, sizes = np.random.default_rng(0), step.decoder.shape.sizes()
    gradients = {name: rng.normal(size=sizes[name]).astype(np.float32) for name in names}
    updates, _ = step.transform.update(gradients, step.transform.init(gradients), gradients)
    last_layer = {name: gradient[-1] for name, gradient in gradients.items()}
    reference = optax.contrib.muon(learning_rate=1.0)
    expected, _ = reference.update(last_layer, reference.init(last_layer), last_layer)
    for name in names:
        np.testing.assert_allclose(updates[name][-1], -expected[name], atol=1e-4)


@pytest.mark.parametrize(
    "settings, expected",
    [
        ({}, [2, 1, 0]),
        ({"neutral_label": "negative"}, [2, 0]),
        ({"train_after_first_error": True}, [2, 1, 0, 2]),
        ({"neutral_label": "negative", "train_after_first_error": True}, [2, 0, 0, 2]),
    ],
)
def test_the_recipe_chooses_which_ratings_are_trained(one_device, settings, expected):
    row = {"problem": "p", "steps": list("abcde"), "ratings": [1, 0, None, -1, 1]}
    ((example,),) = make_example_groups(
        make_random_model(one_device, classes=3).spec, [row], Recipe(**settings)
    )
    assert example.classes == expected


@pytest.mark.parametrize(
    "schedule, decay",
    [
        ("cosine", optax.cosine_decay_schedule(2.0, 16)),
        ("linear", optax.linear_schedule(2.0, 0.0, 16)),
        ("constant", optax.constant_schedule(2.0)),
    ],
)
def test_learning_rates_warm_up_and_then_follow_optax(schedule, decay):
    recipe = Recipe(learning_rate=2.0, warmup=0.2, schedule=schedule)
    expected = [0.5, 1.0, 1.5, 2.0, *(float(decay(step)) for step in range(16))]
    rates = [recipe.get_learning_rate(step, 20) for step in range(20)]
    assert rates == pytest.approx(expected, abs=1e-6)


def test_gradients_are_clipped_before_the_optimizer(one_device):
    shape = make_random_model(one_device).spec.shape
    transform = make_step(shape, Recipe(clip_norm=0.5), one_device, np.float32).transform
    gradients = {"final_norm": np.array([3.0, 4.0], np.float32)}
    _, state = transform.update(gradients, transform.init(gradients), gradients)
    first_moment = state[1].inner_states["adam"].inner_state.mu["final_norm"]
    np.testing.assert_allclose(first_moment, 0.1 * np.array([0.3, 0.4]), rtol=1e-5)
