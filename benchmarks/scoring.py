"""Scoring real best-of-256 pools, against transformers."""

from argparse import Namespace
from pathlib import Path

import numpy as np

from benchmarks.harness import (
    MODEL,
    configure_torch,
    list_peer_settings,
    print_row,
    subsample_evenly,
    time_call,
    time_command,
    time_in_new_process,
)
from prm.data.formats import read_samples
from prm.data.jsonl import Record, write_rows
from prm.data.records import group_by_problem


def _run_prm(directory: Path, samples: list[Record]) -> tuple[float, float, int, list[float]]:
    from prm import runtime

    runtime.configure()
    from prm.inference.score import prepare_batch, score
    from prm.models.store import load_model

    model = load_model(directory)
    (_, cold), (scored, warm) = (time_call(list, score(model, samples)) for _ in range(2))
    return (
        cold,
        warm,
        prepare_batch(model.spec, samples).packed.real_tokens,
        [s["prm_score"] for s in scored],
    )


def _run_transformers(
    directory: Path, samples: list[Record], best: bool
) -> tuple[float, int, list[float]]:
    import torch
    import transformers

    device, dtype = configure_torch()
    model = transformers.AutoModelForTokenClassification.from_pretrained(directory, dtype=dtype).to(
        device
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)

    def run() -> tuple[int, list[float]]:
        separator = tokenizer.encode("\n\n")
        parts = [
            [ids + separator for ids in tokenizer([s["problem"], *s["steps"]])["input_ids"]]
            for s in samples
        ]
        ids = [torch.tensor([token for part in pieces for token in part]) for pieces in parts]
        order = sorted(range(len(ids)), key=lambda i: len(ids[i])) if best else range(len(ids))
        size, scores = (2 if device == "cpu" else 64) if best else 8, [0.0] * len(ids)
        for start in range(0, len(ids), size):
            batch = order[start : start + size]
            # Padding on the right needs no mask, which keeps the fast causal kernel.
            padded = torch.nn.utils.rnn.pad_sequence([ids[i] for i in batch], batch_first=True)
            with torch.inference_mode():
                probs = model(padded.to(device), use_cache=False).logits.double().softmax(-1).cpu()
            for i, own in zip(batch, probs, strict=True):
                scores[i] = float((1 - own[np.cumsum([*map(len, parts[i])])[1:] - 1, 0]).prod())
        return sum(map(len, ids)), scores

    (tokens, scores), seconds = time_call(run)
    return seconds, tokens, scores


def benchmark_scoring(options: Namespace, scratch: Path) -> None:
    pools = group_by_problem(
        read_samples(options.data / "pools/llama32_1b_math500_3x256_prm.jsonl")
    )
    samples = [s for pool in pools.values() for s in pool][: round(256 * options.scale)]
    write_rows([{"problem": "1+1?", "steps": ["2"], "ratings": [1]}], scratch / "one.jsonl")
    time_command(
        "train",
        "prm",
        scratch / "one.jsonl",
        "--model",
        MODEL,
        "-o",
        scratch / "prm",
        "--config.max_steps=0",
    )
    time_command("export", scratch / "prm", "-o", scratch / "exported")
    (cold, warm, tokens, ours), _ = time_in_new_process(_run_prm, scratch / "exported", samples)
    print_row("prm", seconds=warm, with_compilation=cold, tokens=tokens, tokens_per_s=tokens / warm)
    for best in list_peer_settings(options):
        own, wanted = (x if best else subsample_evenly(x, 32) for x in (samples, ours))
        (seconds, theirs, scores), _ = time_in_new_process(
            _run_transformers, scratch / "exported", own, best, tuned=best
        )
        print_row(
            f"transformers, {'sorted' if best else 'unsorted, on a share'}",
            seconds=seconds,
            tokens=theirs,
            tokens_per_s=theirs / seconds,
            largest_difference_ppm=1e6 * np.abs(np.subtract(wanted, scores)).max(),
        )
        if best:
            print_row(
                "  ratio",
                warm=seconds / warm,
                with_compilation=seconds / cold,
                from_fewer_tokens=theirs / tokens,
                from_token_rate=seconds / warm * tokens / theirs,
            )
