"""Many samples of each MATH problem, at their natural lengths, against `generate`."""

from argparse import Namespace
from pathlib import Path

from benchmarks.harness import (
    MODEL,
    configure_torch,
    list_peer_settings,
    print_row,
    time_call,
    time_in_new_process,
)
from prm.data.formats import read_problems
from prm.data.jsonl import Record

MAX_TOKENS = 512


def _run_prm(problems: list[Record], n: int) -> tuple[float, float, int]:
    from prm import runtime

    runtime.configure()
    from prm.inference.sample import Prefix, Sampling, generate_completions
    from prm.models.store import load_model

    model, prefixes = load_model(MODEL), [Prefix(problem) for problem in problems]
    settings = Sampling(max_tokens=MAX_TOKENS)
    (_, cold), (pools, warm) = (
        time_call(list, generate_completions(model, prefixes, n, 0, settings)) for _ in range(2)
    )
    return cold, warm, sum(completion.tokens for pool in pools for completion in pool)


def _run_generate(problems: list[Record], n: int, best: bool) -> tuple[float, int]:
    import torch
    import transformers

    device, dtype = configure_torch()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    torch.manual_seed(0)
    # The fastest of 8 to 64 on a CPU. A static cache is not copied at every token.
    size = (512 if device == "cuda" else 64) if best else n
    settings = {"cache_implementation": "static"} if best else {}
    chats = [[{"role": "user", "content": p["problem"]}] for p in problems for _ in range(n)]

    def run() -> int:
        written = 0
        for start in range(0, len(chats), size):
            inputs = tokenizer.apply_chat_template(
                chats[start : start + size],
                add_generation_prompt=True,
                padding=True,
                return_tensors="pt",
            ).to(device)
            new = model.generate(
                **inputs, do_sample=True, top_k=0, max_new_tokens=MAX_TOKENS, **settings
            )[:, inputs["input_ids"].shape[1] :]
            written += int(((new != tokenizer.eos_token_id).sum(1) + 1).clamp(max=MAX_TOKENS).sum())
        return written

    if best and device == "cuda":
        run()  # There, a static cache compiles the model.
    tokens, seconds = time_call(run)
    return seconds, tokens


def benchmark_sampling(options: Namespace, scratch: Path) -> None:
    problems = read_problems(options.data / "math/math500_test.jsonl")
    problems = problems[: max(1, round(2 * options.scale))]
    (cold, warm, tokens), _ = time_in_new_process(_run_prm, problems, options.samples)
    print_row("prm", seconds=warm, with_compilation=cold, tokens=tokens, tokens_per_s=tokens / warm)
    for best in list_peer_settings(options):
        own = problems if best else problems[:1]
        (seconds, theirs), _ = time_in_new_process(
            _run_generate, own, options.samples, best, tuned=best
        )
        rate = theirs / seconds
        name = "static cache" if best else "defaults, on one problem"
        print_row(f"generate, {name}", seconds=seconds, tokens=theirs, tokens_per_s=rate)
        print_row(
            "  ratio of token rates",
            warm=tokens / warm / rate,
            with_compilation=tokens / cold / rate,
        )
