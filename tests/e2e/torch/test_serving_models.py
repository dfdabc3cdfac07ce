"""Small random models as a server runs them: in continuous batches, and after a warm-up."""

import pytest
import torch
import transformers as hf
from support.decoders import batch, decoders

import rowmax.torch
from rowmax import RowmaxError
from rowmax.api import call
from rowmax.torch import model_batches


def generate_batch(model, prompts, count=6, **options):
    config = hf.ContinuousBatchingConfig(
        **{"page_size": 16, "num_blocks": 32, "max_batch_tokens": 16} | options
    )
    greedy = hf.GenerationConfig(max_new_tokens=count, do_sample=False, eos_token_id=-1)
    results = model.generate_batch(prompts, greedy, continuous_batching_config=config, progress_bar=False)
    return [result.generated_tokens for result in results.values()]


def one_by_one(model, prompts, count=6):
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    return [model.generate(torch.tensor([x]), **options)[0, len(x) :].tolist() for x in prompts]


def prompts():
    """Some are longer than a step and than a page, and the last two start alike."""
    drawn = [torch.randint(2, 97, (length,)).tolist() for length in (3, 14, 1, 37)]
    return [*drawn, [*drawn[-1][:34], 5, 6]]


@pytest.mark.quick("llama")
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_generate_batch_gives_the_tokens_of_generate(kind, monkeypatch):
    used, find = set(), model_batches.on_torch_threads
    monkeypatch.setattr(model_batches, "on_torch_threads", lambda name: used.add(name) or find(name))
    (ours, eager), given = decoders(kind), prompts()
    assert generate_batch(ours, given) == one_by_one(eager, given)
    assert used == {"varlen_attention", *(["append_kv", "paged_attention"] if kind == "llama" else [])}
    assert ours.config._attn_implementation == "rowmax"


@pytest.mark.full
def test_generate_batch_with_a_compiled_model_whose_steps_are_padded():
    (ours, eager), given = decoders("llama"), prompts()
    compiling = hf.CompileConfig(backend="eager", mode=None, dynamic=True)
    tokens = generate_batch(ours, given, varlen_compile_config=compiling, decode_compile_config=compiling)
    assert tokens == one_by_one(eager, given)


@pytest.mark.full
def test_generate_batch_on_a_pretrained_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = hf.AutoModelForCausalLM.from_pretrained(name, attn_implementation="rowmax", dtype=torch.float32)
    texts = ["The capital of France is", "One, two, three, four, five, six, seven, eight, nine,", "Water"]
    given = hf.AutoTokenizer.from_pretrained(name)(texts).input_ids
    tokens = generate_batch(model, given)
    model.set_attn_implementation("sdpa")
    assert tokens == one_by_one(model, given)


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "batches"), [("llama", True), ("gemma2", True), ("mistral", False), ("llama4_text", False)]
)
def test_no_request_needs_a_new_kernel_after_a_warm_up(kind, batches):
    """A kernel that another test left on disk would hide from a count of compiles, so lookups are counted."""
    model = decoders(kind)[0].train()
    call._compiled.cache_clear()
    rowmax.torch.warm_up(model, batching=batches and hf.ContinuousBatchingConfig(page_size=16))
    assert model.training
    before, compiles = call._compiled.cache_info().misses, rowmax.toolchain.compile_count()
    model.eval()
    for padding, length, cache in [
        (None, 1, None),
        (None, 70, "static"),
        ("left", 9, None),
        ("left", 40, "static"),
    ]:
        for options in ({}, {"prefill_chunk_size": 7}):
            model.generate(**batch(padding, length), max_new_tokens=9, cache_implementation=cache, **options)
    with torch.no_grad():
        model(**batch("right"))
        model(batch(None, 20)["input_ids"], position_ids=(torch.arange(20) % 9)[None], use_cache=False)
    if batches:
        assert len(generate_batch(model, prompts())) == 5
    assert (call._compiled.cache_info().misses, rowmax.toolchain.compile_count()) == (before, compiles)


def test_a_warm_up_that_would_do_nothing_is_an_error():
    with pytest.raises(RowmaxError, match="does not run on rowmax"):
        rowmax.torch.warm_up(decoders("llama")[1])
