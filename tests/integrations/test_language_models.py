"""Hugging Face's models, trainers and adapters, with a fused last layer beside the stock one."""

import copy
import logging
import pickle
from functools import partial

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
import trl
from torch.testing import assert_close

from xploss.torch import fuse_head

pytestmark = [pytest.mark.second_tier, pytest.mark.filterwarnings("default")]  # of those libraries

CLASSES = 200
IDS = torch.randint(3, CLASSES, (2, 12), generator=torch.Generator().manual_seed(0))
SMALL = {"vocab_size": CLASSES, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
SMALL |= {"initializer_range": 0.3, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
USUAL = {"intermediate_size": 64, "num_key_value_heads": 4}
CAUSAL = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "phi", "phi3", "olmo2"], USUAL),
    **dict.fromkeys(["gemma", "gemma2", "gemma3_text", "cohere", "gpt_neox", "starcoder2"], USUAL),
    **{name: {} for name in ("gpt2", "bloom", "falcon", "mamba")},
    "stablelm": USUAL,
    "granite": USUAL | {"logits_scaling": 8.0},
    "mixtral": USUAL | {"output_router_logits": True},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32},
    "gptj": {"rotary_dim": 4},
}
OTHERS = {
    "bart": (transformers.AutoModelForSeq2SeqLM, {"decoder_layers": 1, "decoder_ffn_dim": 64}),
    "bert": (transformers.AutoModelForMaskedLM, {"intermediate_size": 64}),
    "t5": (
        transformers.AutoModelForSeq2SeqLM,
        {"d_ff": 64, "d_kv": 8, "decoder_start_token_id": 0},
    ),
}
assert_alike = partial(assert_close, rtol=1e-4, atol=1e-5)


@pytest.fixture
def outcomes(caplog):
    """A function that says which of "fused" and "made" were logged since its last call."""
    caplog.set_level(logging.INFO, "xploss")

    def read():
        messages = [x.getMessage() for x in caplog.records if x.name == "xploss"]
        caplog.clear()
        return {"fused" if "are not made" in x else "made" for x in messages}

    return read


def stock_model(name="llama", **changes):
    torch.manual_seed(0)
    kind, settings = OTHERS.get(name) or (transformers.AutoModelForCausalLM, CAUSAL[name])
    config = transformers.AutoConfig.for_model(name, **SMALL | settings | changes)
    return kind.from_config(config).eval()


def both(name="llama", **changes):
    return (stock := stock_model(name, **changes)), fuse_head(copy.deepcopy(stock))


def step(model, **keywords):
    loss = model(input_ids=IDS, labels=IDS, **keywords).loss
    trained = [p for p in model.parameters() if p.requires_grad]
    return loss, torch.autograd.grad(loss, trained, materialize_grads=True)


@pytest.mark.parametrize("name", [*CAUSAL, *OTHERS])
def test_it_is_fused_and_has_the_stock_loss_and_gradients(name, outcomes):
    stock, ours = both(name)
    assert_alike(step(ours), step(stock))
    assert outcomes() == {"fused"}


def test_generation_with_left_padding():
    ids = IDS.clone()
    ids[0, :7] = 0
    stock, ours = (
        x.generate(ids, attention_mask=(ids > 0).long(), max_new_tokens=6) for x in both()
    )
    assert ours.tolist() == stock.tolist()


def test_what_is_stored_is_the_stock_models(tmp_path, outcomes):
    stock, ours = both(tie_word_embeddings=True)
    assert_close(ours.state_dict(), stock.state_dict())
    ours.save_pretrained(tmp_path)
    assert_close(step(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), step(stock))
    for copied in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert copied.lm_head.weight is copied.get_input_embeddings().weight
        assert copied.lm_head.weight is not ours.lm_head.weight
        assert_alike(step(copied), step(stock))
        assert outcomes() == {"fused"}


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize(
    ("settings", "outcome"),
    [
        ({}, "fused"),
        ({"modules_to_save": ["lm_head"]}, "fused"),
        ({"target_modules": ["lm_head"]}, "made"),
    ],
)
def test_peft(order, settings, outcome, outcomes):
    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(
            **{"target_modules": ["q_proj"], **settings}, init_lora_weights=False
        )
        return peft.get_peft_model(model, config).eval()

    ours = (
        adapted(fuse_head(stock_model()))
        if order == "before"
        else fuse_head(adapted(stock_model()))
    )
    assert_alike(step(ours), step(adapted(stock_model())))
    assert outcomes() == {outcome}


def test_a_compiled_model(outcomes):
    stock, ours = both("gemma2")
    assert_alike(step(fuse_head(torch.compile(ours, backend="aot_eager"))), step(stock))
    assert outcomes() == {"fused"}


def texts():
    """Of unequal lengths, so that accumulated batches differ in their numbers of tokens."""
    ids = torch.randint(3, CLASSES, (16, 300), generator=torch.Generator().manual_seed(0))
    return [row[: 100 + 12 * index].tolist() for index, row in enumerate(ids)]


def arguments(kind, folder, **settings):
    quiet = {"save_strategy": "no", "disable_tqdm": True, "report_to": [], "use_cpu": True}
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2}
    learning = {"optim": "sgd", "learning_rate": 0.1, "logging_steps": 1, "bf16": False}
    return kind(str(folder), **quiet | sizes | learning | settings)


def trained(trainer):
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, trainer.model.state_dict()


@pytest.mark.parametrize(
    "settings", [{}, {"gradient_checkpointing": True}, {"bf16": True}], ids=str
)
def test_the_trainer_with_accumulation_packing_and_evaluation(settings, tmp_path, outcomes):
    data = [{"input_ids": ids, "labels": ids} for ids in texts()]

    def run(model):
        trainer = transformers.Trainer(
            model,
            arguments(transformers.TrainingArguments, tmp_path, **settings),
            transformers.DataCollatorWithFlattening(),
            data,
        )
        found = trained(trainer), trainer.evaluate(data[:8])["eval_loss"]
        assert outcomes() <= {"fused"}
        trainer.compute_metrics = lambda found: {"largest": float(found.predictions.max())}
        return found, trainer.evaluate(data[:8])["eval_largest"]

    stock, ours = map(run, both(use_cache=False))
    assert_close(ours, stock, rtol=1e-4, atol=0.05 if "bf16" in settings else 1e-4)
    assert outcomes() == {"fused", "made"}  # the metric reads the logits


def tokenizer():
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({str(i): i for i in range(CLASSES)}, "0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="2"
    )


def sft(model, folder):
    data = datasets.Dataset.from_dict({"input_ids": texts()})
    return trl.SFTTrainer(
        model, arguments(trl.SFTConfig, folder), None, data, processing_class=tokenizer()
    )


def dpo(model, folder):
    rows = [
        [" ".join(map(str, ids[start : start + 9])) + " " for ids in texts()]
        for start in (0, 9, 18)
    ]
    data = datasets.Dataset.from_dict(
        dict(zip(("prompt", "chosen", "rejected"), rows, strict=True))
    )
    config, reference = arguments(trl.DPOConfig, folder), copy.deepcopy(model)
    return trl.DPOTrainer(
        model, reference, config, train_dataset=data, processing_class=tokenizer()
    )


@pytest.mark.parametrize("trainer", [sft, dpo])
def test_trls_trainers_give_what_they_did(trainer, tmp_path):
    stock, ours = (trained(trainer(model, tmp_path)) for model in both())
    assert_alike(ours, stock)
