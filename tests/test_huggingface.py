import json
import re

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from support import SMOLLM, get_output, make_solutions, require_hub_model, train_byte_pair_tokenizer

from prm.errors import UserError
from prm.inference.score import score
from prm.models import sharding, store
from prm.models.attention import make_tree_attention
from prm.models.decoder import compute_logits

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 288,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 500.0}
LLAMA3 = ORIGINAL | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = [
    ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3}),
    (
        "llama",
        {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    ),
    ("mistral", {"head_dim": 16, "rope_theta": 1e6}),
    ("qwen2", {"rope_parameters": ORIGINAL | {"rope_type": "yarn"}}),
    ("qwen3", {"tie_word_embeddings": True, "head_dim": 16, "attention_bias": True}),
]
CHAT = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def save_reference(directory, family, settings, kind=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(family, **SIZES, **settings)).eval()
    for weight in model.parameters():  # Zero biases and unit norms would hide faults.
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(directory, max_shard_size="40KB")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_buffer(train_byte_pair_tokenizer()),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=CHAT,
    )
    tokenizer.save_pretrained(directory)
    return model, tokenizer


def our_logits(model, ids):
    attend = make_tree_attention(jnp.full((1, len(ids)), len(ids)), model.mesh)
    hidden, _ = model.decoder.compute_hidden_states(
        model.params, np.array([ids]), np.arange(len(ids))[None], attend
    )
    return np.asarray(compute_logits(model.params, hidden[0]))


def their_logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([list(ids)])).logits[0].numpy()


def check_both_ways(source, reference, ids, mesh, exported, rtol=0):
    want = their_logits(reference, ids)
    np.testing.assert_allclose(
        our_logits(store.load_model(source, mesh=mesh), ids), want, atol=1e-4, rtol=rtol
    )
    get_output("export", source, "-o", exported)
    again = transformers.AutoModelForCausalLM.from_pretrained(exported)
    np.testing.assert_allclose(their_logits(again, ids), want, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family, settings", FAMILIES)
def test_logits_match_after_import_and_export(tmp_path, family, settings):
    reference, _ = save_reference(tmp_path / "in", family, settings)
    ids = np.random.default_rng(0).integers(288, size=64).tolist()
    check_both_ways(tmp_path / "in", reference, ids, sharding.make_mesh(tensor=2), tmp_path / "out")


def test_smollm_matches_with_its_chat_template(tmp_path, one_device):
    spec = store.load_spec(require_hub_model(SMOLLM))
    problem = "What is $\\frac{3}{4}$ of 28?"
    ids = spec.encode([(problem, [])])[0].tokens
    chat = transformers.AutoTokenizer.from_pretrained(SMOLLM).apply_chat_template(
        [{"role": "user", "content": problem}], add_generation_prompt=True
    )
    assert list(ids) == chat["input_ids"]
    reference = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    # Its logits reach 30, where two float32 routes through 30 layers can differ by 1e-4.
    check_both_ways(SMOLLM, reference, ids, one_device, tmp_path, rtol=1e-5)


def test_an_exported_prm_scores_alike_by_its_card_and_when_read_back(
    tiny_prm, tmp_path, monkeypatch
):
    get_output("export", tiny_prm, "-o", tmp_path)
    monkeypatch.chdir(tmp_path)
    card = {}
    exec(re.search(r"```python\n(.*)```", (tmp_path / "README.md").read_text(), re.S)[1], card)
    rows = [{"problem": card["problem"], "steps": card["steps"]}, *make_solutions(3)]
    ours, again = (list(score(store.load_model(source), rows)) for source in (tiny_prm, tmp_path))
    assert ours == again and again[1]["seen_in_training"]
    assert float(card["score"]) == pytest.approx(ours[0]["prm_score"], abs=1e-5)
    assert card["model"].config.id2label == {0: "negative", 1: "neutral", 2: "positive"}


def test_a_trl_prm_is_scored_as_trl_lays_it_out(tmp_path):
    kind = transformers.AutoModelForTokenClassification
    reference, tokenizer = save_reference(tmp_path, "qwen2", {}, kind)
    ids = [0, *(i for text in ("Why?", "fine.", "\n") for i in tokenizer.encode(text))]
    (row,) = score(store.load_model(tmp_path), [{"problem": "Why?", "steps": ["fine."]}])
    want = torch.tensor(their_logits(reference, ids)[-1]).softmax(-1)[1]
    assert row["prm_score"] == pytest.approx(float(want), abs=1e-5)


def edit(directory, tensors=lambda found: found, **settings):
    shards = list(directory.glob("model*.safetensors"))
    found = {k: v for shard in shards for k, v in safetensors.numpy.load_file(shard).items()}
    safetensors.numpy.save_file(tensors(found), directory / "model.safetensors")
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | settings))


def test_qwen_math_prm_uses_its_own_head_and_template(tmp_path):
    reference, tokenizer = save_reference(tmp_path, "qwen2", {})
    head = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    extra = {f"score.{name}": value.numpy() for name, value in head.state_dict().items()}
    edit(tmp_path, lambda found: found | extra, architectures=["Qwen2ForProcessRewardModel"])
    system = "Please reason step by step, and put your final answer within \\boxed{}."
    turns = [("system", system), ("user", "Why?"), ("assistant", "xy<extra_0>z<extra_0>")]
    ids = tokenizer.apply_chat_template([{"role": r, "content": c} for r, c in turns])["input_ids"]
    with torch.no_grad():
        probs = head(reference.model(torch.tensor([ids])).last_hidden_state[0]).softmax(-1)
    (row,) = score(
        store.load_model(tmp_path), [{"problem": "Why?", "steps": ["xy", "z"]}], max_length=256
    )
    want = probs[torch.tensor(ids) == 2, 1].tolist()
    assert [step["1"] for step in row["rating_probs"]] == pytest.approx(want, abs=1e-5)


@pytest.mark.parametrize(
    "change, named",
    [
        ({"model_type": "gemma", "architectures": ["GemmaForCausalLM"]}, "GemmaForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"tie_word_embeddings": True}, "lm_head.weight"),
        ({"intermediate_size": 64}, "gate_proj"),
        ({"tensors": lambda found: found | {"extra.bias": np.ones(3, "f4")}}, "extra.bias"),
        ({"architectures": ["LlamaForTokenClassification"]}, "score.weight is missing"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, change, named):
    save_reference(tmp_path, "llama", {})
    edit(tmp_path, **change)
    with pytest.raises(UserError, match=named):
        store.load_model(tmp_path)


def test_a_sliding_window_ends_the_context(tmp_path):
    save_reference(tmp_path, "mistral", {"sliding_window": 16})
    assert store.load_shape(tmp_path).context == 16
