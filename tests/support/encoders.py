"""Tiny random models with encoders, saved by transformers, and its answers for them."""

import torch
from transformers import AutoConfig, AutoModel, AutoModelForSeq2SeqLM, AutoModelForSpeechSeq2Seq

from tests.support.parity import chosen

VOCAB_SIZE = 320
_T5 = {"d_model": 48, "d_kv": 16, "d_ff": 80, "num_heads": 4, "num_layers": 2}
_T5 |= {"num_decoder_layers": 3, "decoder_start_token_id": 0, "relative_attention_max_distance": 40}
_BART = {"d_model": 48, "encoder_layers": 2, "decoder_layers": 3, "decoder_start_token_id": 2}
_BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 3}
_BART |= {"encoder_ffn_dim": 64, "decoder_ffn_dim": 80, "forced_eos_token_id": None}
_WHISPER = _BART | {"num_mel_bins": 8, "max_source_positions": 25, "pad_token_id": 0}
_WHISPER |= {"bos_token_id": 1, "eos_token_id": 1, "begin_suppress_tokens": None}
_BERT = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3}
_BERT |= {"intermediate_size": 80, "max_position_embeddings": 160}
_XMOD = _BERT | {"languages": ["en_XX", "de_DE", "fr_XX"]}
_MODERNBERT = _BERT | {"num_hidden_layers": 4, "local_attention": 8}
_MODERNBERT |= {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
_BIASES = {f"{name}_bias": True for name in ("norm", "attention", "mlp", "classifier")}
TINY = {
    "t5": ("t5", _T5),
    "flan-t5": ("t5", _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "bart": ("bart", _BART | {"scale_embedding": True}),
    "whisper": ("whisper", _WHISPER),
    "bert": ("bert", _BERT),
    "roberta": ("roberta", _BERT),
    "mpnet": ("mpnet", _BERT),
    "distilbert": ("distilbert", {"dim": 48, "n_layers": 2, "n_heads": 3, "hidden_dim": 80}),
    "modernbert": ("modernbert", _MODERNBERT),
    "modernbert-biased": ("modernbert", _MODERNBERT | _BIASES | {"classifier_pooling": "mean"}),
    "xmod": ("xmod", _XMOD),
    "xmod-pre-norm": (
        "xmod",
        _XMOD | {"pre_norm": True, "adapter_layer_norm": True, "ln_before_adapter": False},
    ),
}
_CLASSES = {
    "t5": AutoModelForSeq2SeqLM,
    "bart": AutoModelForSeq2SeqLM,
    "whisper": AutoModelForSpeechSeq2Seq,
}


def tiny_encoder_model(name, spread=0.2, loader=None, **overrides):
    model_type, values = TINY[name]
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **{"vocab_size": VOCAB_SIZE} | values | overrides)
    model = (loader or _CLASSES.get(model_type, AutoModel)).from_config(config)
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                tensor.normal_(float(tensor.ndim == 1 and key.endswith("weight")), spread)
    return model.eval()


def random_inputs(model, lengths, seed=0):
    """Token ids, or for Whisper as many matrices of [frames, mel bins]."""
    generator, config = torch.Generator().manual_seed(seed), model.config
    if config.model_type == "whisper":
        shape = (len(lengths), 2 * config.max_source_positions, config.num_mel_bins)
        return list(torch.randn(shape, generator=generator).numpy())
    return [
        torch.randint(3, config.vocab_size, (n,), generator=generator).tolist() for n in lengths
    ]


def as_option(source):
    return {"encoder_prompt" if isinstance(source, list | str) else "encoder_features": source}


def as_argument(model, source):
    tensor = torch.as_tensor(source, device=model.device)[None]
    if isinstance(source, list):
        return {"input_ids": tensor}
    return {"input_features": tensor.mT.to(model.dtype)}


@torch.inference_mode()
def decoder_logprobs(model, source, prompt, output, **arguments):
    """Returns each output position's log-probabilities, [output tokens, vocabulary]."""
    ids = torch.tensor([prompt + output[:-1]], device=model.device)
    arguments = arguments if source is None else arguments | as_argument(model, source)
    logits = model(decoder_input_ids=ids, use_cache=False, **arguments).logits[0, -len(output) :]
    return logits.float().log_softmax(dim=-1).cpu()


def assert_decoder_match(model, source, prompt, completion, num_valid_ids=None, **arguments):
    output = completion.token_ids
    expected = decoder_logprobs(model, source, prompt, output, **arguments)
    assert output == expected[:, :num_valid_ids].argmax(dim=-1).tolist()
    assert (torch.tensor(completion.logprobs) - chosen(expected, output)).abs().max() < 1e-3
