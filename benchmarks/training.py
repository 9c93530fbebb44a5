"""One PRM epoch over every label of some raw PRM800K rows, against TRL's PRMTrainer."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from benchmarks.harness import (
    MODEL,
    configure_torch,
    list_peer_settings,
    print_row,
    subsample_evenly,
    time_call,
    time_in_new_process,
)
from prm.data import prm800k
from prm.data.formats import read_samples
from prm.data.jsonl import read_rows, write_rows
from prm.data.records import list_labelled_steps


def _run_prm(path: Path, scratch: Path) -> tuple[float, int]:
    """Trains twice. The second time is without imports and compilation."""
    from prm.cli.main import main

    arguments = ["train", "prm", str(path), "--model", MODEL, "--config.epochs=1", "-o"]
    assert main([*arguments, str(scratch / "first")]) == 0
    _, seconds = time_call(main, [*arguments, str(scratch / "second")])
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(scratch / "second/tensorboard")).Reload()
    return seconds, round(sum(event.value for event in events.Scalars("train/tokens")))


def _run_trl(path: Path, scratch: Path, best: bool) -> tuple[float, int]:
    import datasets
    import transformers
    from trl.experimental.prm import PRMConfig, PRMTrainer

    leaves = []
    for sample in read_samples(path):
        if labels := list_labelled_steps(sample):
            count = labels[-1][0] + 1
            good = [rating != -1 for rating in sample["ratings"][:count]]
            leaves.append(
                {
                    "prompt": sample["problem"],
                    "completions": sample["steps"][:count],
                    "labels": good,
                }
            )
    device, dtype = configure_torch()
    settings: dict[str, Any] = {"use_cpu": device == "cpu", "bf16": dtype.itemsize == 2}
    if best:  # On a CPU, batches of one row have no padding.
        rows = 1 if device == "cpu" else 16
        settings |= {"per_device_train_batch_size": rows, "gradient_accumulation_steps": 64 // rows}
        settings |= {"gradient_checkpointing": False}
    config = PRMConfig(
        str(scratch / "trl"),
        num_train_epochs=1,
        max_length=None,
        report_to=[],
        save_strategy="no",
        step_separator="\n\n",
        disable_tqdm=True,
        **settings,
    )
    trainer = PRMTrainer(
        transformers.AutoModelForTokenClassification.from_pretrained(MODEL, dtype="float32"),
        config,
        train_dataset=datasets.Dataset.from_list(leaves if best else subsample_evenly(leaves, 32)),
        processing_class=transformers.AutoTokenizer.from_pretrained(MODEL),
    )
    _, seconds = time_call(trainer.train)
    trainer.save_model()
    return seconds, sum(map(len, trainer.train_dataset["input_ids"]))


def _compare_trainers(source: Path, count: int, options: Namespace, scratch: Path) -> None:
    rows = [raw for raw in read_rows(source) if not prm800k.get_drop_reason(raw)]
    write_rows(rows[: max(1, round(count * options.scale))], path := scratch / "rows.jsonl")
    (warm, tokens), both = time_in_new_process(_run_prm, path, scratch)
    print_row(
        "prm", seconds=warm, whole_command=both - warm, tokens=tokens, tokens_per_s=tokens / warm
    )
    for best in list_peer_settings(options):
        (seconds, theirs), whole = time_in_new_process(_run_trl, path, scratch, best, tuned=best)
        print_row(
            f"TRL, {'best settings' if best else 'defaults, on a share'}",
            seconds=seconds,
            whole_command=whole,
            tokens=theirs,
            tokens_per_s=theirs / seconds,
        )
        if best:
            print_row(
                "  ratio",
                warm=seconds / warm,
                whole_command=whole / (both - warm),
                from_fewer_tokens=theirs / tokens,
                from_token_rate=seconds / warm * tokens / theirs,
            )


def benchmark_phase1(options: Namespace, scratch: Path) -> None:
    _compare_trainers(options.data / "prm800k/phase1_test.jsonl", 8, options, scratch)


def benchmark_phase2(options: Namespace, scratch: Path) -> None:
    _compare_trainers(options.data / "prm800k/phase2_examples.jsonl", 13, options, scratch)
