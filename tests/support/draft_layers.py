"""MTP layers and EAGLE-3 heads in their published layouts, made of transformers' own layers.

Their `logits` take `tokens` as a drafter meets them, with the root of the tree last, and then a
path of drafts. Row i of a layer's input joins token i + 1 to the model's states at token i.
"""

import copy
import json
from functools import partial

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama

from tests.support import families
from tests.support.checkpoints import TINY
from tests.support.deepseek import randomize_choice_biases, tiny_deepseek
from tests.support.draft_modules import eagle_config
from tests.support.drafters import FEW_TOKENS, byte_tokenizer

_QWEN = {
    "vocab_size": TINY["vocab_size"],
    "layer_types": ["linear_attention", "full_attention", "full_attention"],
}
_QWEN_NAMES = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
_DEEPSEEK_NAMES = ("enorm", "hnorm", "eh_proj", "shared_head.norm")


def _glm4_moe():
    sizes = {"hidden_size": 48, "intermediate_size": 80, "moe_intermediate_size": 24}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    experts = {"n_routed_experts": 8, "num_experts_per_tok": 2, "routed_scaling_factor": 2.5}
    values = {"num_hidden_layers": 3, "attention_bias": True, "use_qk_norm": True}
    model = families.random_model(
        "glm4_moe", vocab_size=TINY["vocab_size"], **sizes | heads | experts | values
    )
    randomize_choice_biases(model)
    return model


# Each makes a model with one layer too many, which becomes its MTP layer.
MTP_MODELS = {
    "qwen3_5": partial(families.qwen3_5, "qwen3_5", **_QWEN),
    "qwen3_5_moe_text": partial(families.qwen3_5, "qwen3_5_moe_text", **_QWEN),
    "qwen3_next": partial(families.qwen3_next, **_QWEN),
    "deepseek_v3": partial(tiny_deepseek, "v3"),
    # Every key is then selected, as the drafter assumes.
    "deepseek_v32": partial(tiny_deepseek, "v3.2", index_topk=128),
    "glm4_moe": _glm4_moe,
}


def _randomize(module):
    for tensor in module.parameters():
        if tensor.ndim == 1:
            tensor.data.add_(torch.randn_like(tensor), alpha=0.2)
        else:
            tensor.data.normal_(0, 1.4 * tensor.shape[-1] ** -0.5)
    return module.requires_grad_(False)


def _causal_mask(length):
    return torch.full((length, length), -torch.inf).triu(1)[None, None]


class Mtp:
    """Saves `longer` as a model that has its last layer for an MTP layer."""

    def __init__(self, longer, folder):
        decoder, is_qwen = longer.get_decoder(), "qwen" in longer.config.model_type
        number = len(decoder.layers) - 1
        width = len(decoder.norm.weight)
        parts = [copy.deepcopy(decoder.norm) for _ in range(3)]
        parts.insert(2, nn.Linear(2 * width, width, bias=False))
        self._parts = _randomize(nn.ModuleList(parts))

        longer.save_pretrained(folder)
        # A server picks no id that the tokenizer lacks, so a larger model goes without one.
        if longer.config.get_text_config().vocab_size == len(tokenizer := byte_tokenizer()):
            tokenizer.save_pretrained(folder)
        tensors, last = load_file(folder / "model.safetensors"), f"layers.{number}."
        prefix, names = ("mtp.", _QWEN_NAMES) if is_qwen else (f"model.{last}", _DEEPSEEK_NAMES)
        for name in [name for name in tensors if is_qwen and last in name]:
            tensors["mtp.layers.0." + name.partition(last)[2]] = tensors.pop(name)
        for name, part in zip(names, self._parts, strict=True):
            tensors[f"{prefix}{name}.weight"] = part.weight.to(longer.dtype)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        config = json.loads((folder / "config.json").read_text())
        text = config.get("text_config", config)
        text["num_hidden_layers"] = number
        for key in text.keys() & {"layer_types", "mlp_layer_types"}:
            text[key] = text[key][:number]
        (folder / "config.json").write_text(json.dumps(config))
        self.folder, self.model = folder, type(longer).from_pretrained(folder).eval()
        # The longer model, cut down to its last layer, makes that layer's positions and mask.
        decoder.layers, decoder.norm, self._layer = decoder.layers[-1:], nn.Identity(), decoder
        if kinds := getattr(decoder.config, "layer_types", None):
            decoder.config.layer_types = kinds[::-1]

    @torch.no_grad()
    def logits(self, tokens, path=()):
        decoder = self.model.get_decoder()
        states = decoder(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        embeddings = decoder.embed_tokens(torch.tensor([[*tokens[1:], *path]]))
        embedding_norm, hidden_norm, mix, norm = self._parts
        for _ in range(len(path) + 1):
            length = states.shape[1]
            rows = mix(torch.cat((embedding_norm(embeddings[:, :length]), hidden_norm(states)), -1))
            rows = self._layer(inputs_embeds=rows, use_cache=False).last_hidden_state
            states = torch.cat((states, norm(rows[:, -1:])), dim=1)
        return self.model.lm_head(states[0, -1])


_TAPS = "eagle_aux_hidden_state_layer_ids"
# For each layout: the layer's name, config.json's own values, and the layers whose inputs a model
# of eight layers gives.
EAGLE3_LAYOUTS = {
    "authors": ("midlayer", {}, [2, 4, 5]),
    "specforge": ("midlayer", {"eagle_config": {_TAPS: [0, 3, 6]}}, [1, 4, 7]),
    "speculators": ("layers.0", {_TAPS: [0, 3, 6], "norm_before_residual": True}, [0, 3, 6]),
    "more norms": (
        "layers.0",
        dict.fromkeys(("norm_before_fc", "fc_norm", "norm_output"), True),
        [2, 4, 5],
    ),
}


class Eagle3(nn.Module):
    """A random head for `base`. Its few tokens include those that FEW_TOKENS favours."""

    def __init__(self, base, layout, token_ids=(7, *FEW_TOKENS, 90, 300)):
        super().__init__()
        self._name, self._options, self._taps = EAGLE3_LAYOUTS[layout]
        self._values, self._bases = eagle_config(base), [base]
        config = LlamaConfig(**self._values, attn_implementation="eager")
        width = config.hidden_size
        norm = partial(modeling_llama.LlamaRMSNorm, eps=config.rms_norm_eps)
        self.layer = layer = modeling_llama.LlamaDecoderLayer(config, 0)
        layer.hidden_norm = norm(width)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, nn.Linear(2 * width, outputs, bias=False))
        self.fc, self.norm = nn.Linear(3 * width, width, bias=False), norm(width)
        self.lm_head = nn.Linear(width, len(token_ids), bias=False)
        if self._name == "layers.0":
            self.embed_tokens = nn.Embedding(config.vocab_size, width)
        if self._options.get("fc_norm"):
            self.input_norm = norm(3 * width)
            self.fc_norm = nn.ModuleList(norm(width) for _ in range(3))
        self._rotary, ids = modeling_llama.LlamaRotaryEmbedding(config), torch.tensor(token_ids)
        self.register_buffer("d2t", ids - torch.arange(len(ids)))
        self.register_buffer("t2d", torch.isin(torch.arange(config.vocab_size), ids))
        _randomize(self)

    def save(self, folder):
        folder.mkdir()
        state = self.state_dict().items()
        tensors = {name.replace("layer.", f"{self._name}."): it for name, it in state}
        config = {"draft_vocab_size": len(self.d2t)} | self._options
        if self._name == "midlayer":
            config |= self._values
            torch.save(tensors, folder / "pytorch_model.bin")
        else:
            config |= {"speculators_model_type": "eagle3", "transformer_layer_config": self._values}
            save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    @torch.no_grad()
    def logits(self, tokens, path=()):
        """Returns a logit for each of the model's tokens, which is -inf where the head has none."""
        (base,), layer = self._bases, self.layer
        inputs = base(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        states = torch.cat([inputs[index] for index in self._taps], dim=-1)
        if self._options.get("fc_norm"):
            parts = zip(self.fc_norm, self.input_norm(states).chunk(3, dim=-1), strict=True)
            states = torch.cat([norm(part) for norm, part in parts], dim=-1)
        states = self.fc(states)
        embed = getattr(self, "embed_tokens", base.get_input_embeddings())
        embeddings = layer.input_layernorm(embed(torch.tensor([[*tokens[1:], *path]])))
        for _ in range(len(path) + 1):
            length, normed = states.shape[1], layer.hidden_norm(states)
            angles = self._rotary(states, torch.arange(length)[None])
            pairs = torch.cat((embeddings[:, :length], normed), dim=-1)
            rows = normed if self._options.get("norm_before_residual") else states
            rows = rows + layer.self_attn(pairs, angles, _causal_mask(length))[0]
            last = (rows + layer.mlp(layer.post_attention_layernorm(rows)))[:, -1:]
            fed = self.norm(last) if self._options.get("norm_output") else last
            states = torch.cat((states, fed), dim=1)
        logits = torch.full(self.t2d.shape, -torch.inf)
        return logits.masked_scatter(self.t2d, self.lm_head(self.norm(last[0, 0])))
