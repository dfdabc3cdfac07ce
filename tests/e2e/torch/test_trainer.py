"""Training small random models with attn_implementation="rowmax"."""

import copy

import pytest
import torch
import transformers as hf

import rowmax.torch  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error:this model reads its attention mask")

SIZES = {"vocab_size": 97, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
DECODER = {
    **SIZES,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,
}
T5 = {**SIZES, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4, "dropout_rate": 0.0}
MODELS = {
    "llama": (DECODER, "q_proj"),
    "gemma2": ({**DECODER, "sliding_window": 6, "attn_logit_softcapping": 2.0}, "q_proj"),
    "gpt_oss": ({**DECODER, "sliding_window": 6, "num_local_experts": 2, "num_experts_per_tok": 1}, "sinks"),
    "t5": ({**T5, "decoder_start_token_id": 0}, "relative_attention_bias"),
}
"""Each one's configuration, and a parameter whose gradient comes through the attention."""


def model_of(kind, implementation="rowmax", **changes):
    torch.manual_seed(0)
    auto = hf.AutoModelForSeq2SeqLM if kind == "t5" else hf.AutoModelForCausalLM
    config = hf.AutoConfig.for_model(kind, **MODELS[kind][0], **changes)
    return auto.from_config(config, attn_implementation=implementation).train()


def examples():
    """They are padded on the right, each by another amount."""
    ids = torch.randint(2, 97, (4, 12), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(12) < torch.tensor([[11], [9], [5], [2]])
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def train(model, folder, **options):
    """The loss at each step."""
    arguments = hf.TrainingArguments(
        folder,
        max_steps=8,
        per_device_train_batch_size=4,
        learning_rate=0.01,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        disable_tqdm=True,
        **options,
    )
    rows = [{name: x[row] for name, x in examples().items()} for row in range(4)]
    trainer = hf.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.full
def test_trainer_with_dropout_padding_and_checkpointing(tmp_path):
    first = model_of("llama", attention_dropout=0.2)
    plain, checkpointed, reseeded = (copy.deepcopy(first) for _ in range(3))
    losses = train(plain, tmp_path)
    assert losses[-1] < 0.7 * losses[0]
    assert not any(map(torch.equal, plain.parameters(), first.parameters()))

    # A layer that runs again drops the same weights, and another seed drops others.
    assert train(checkpointed, tmp_path, activation_checkpointing=True) == pytest.approx(losses, rel=1e-5)
    assert checkpointed.is_activation_checkpointing
    torch.testing.assert_close(checkpointed.state_dict(), plain.state_dict())
    assert train(reseeded, tmp_path, seed=1)[0] != pytest.approx(losses[0], rel=1e-4)


@pytest.mark.full
def test_trainer_follows_eager_attention(tmp_path):
    ours, eager = (model_of("llama", name) for name in ("rowmax", "eager"))
    expected = train(eager, tmp_path)
    assert train(ours, tmp_path, activation_checkpointing=True) == pytest.approx(expected, rel=1e-3)


@pytest.mark.full
@pytest.mark.parametrize("is_alone", [False, True], ids=["all", "one"])
@pytest.mark.parametrize("kind", MODELS)
def test_gradients_are_those_of_eager_attention(kind, is_alone):
    """With all other parameters frozen, the first layer's q, k and v need no gradient."""
    gradients = []
    for name in ("rowmax", "eager"):
        model = model_of(kind, name)
        for key, parameter in model.named_parameters():
            parameter.requires_grad_(not is_alone or MODELS[kind][1] in key)
        model(**examples(), use_cache=False).loss.backward()
        gradients.append({key: x.grad for key, x in model.named_parameters() if x.requires_grad})
    chosen = [gradient for key, gradient in gradients[0].items() if MODELS[kind][1] in key]
    assert chosen and all(gradient.any() for gradient in chosen)
    torch.testing.assert_close(*gradients, rtol=2e-4, atol=2e-5)


@pytest.mark.full
def test_a_learned_scale_gets_its_gradient():
    gradients = []
    for name in ("rowmax", "eager"):
        model, scale = model_of("llama", name), torch.nn.Parameter(torch.tensor(0.3))
        model.model.layers[0].self_attn.scaling = scale
        gradients += torch.autograd.grad(model(**examples(), use_cache=False).loss, scale)
    torch.testing.assert_close(*gradients, rtol=2e-4, atol=2e-5)
