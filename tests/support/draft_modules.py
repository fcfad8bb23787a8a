"""Medusa and EAGLE as their checkpoints are published, with nothing of Octavo's in them.

Both references take `tokens` as a drafter meets them: the prompt and the output so far. The base
model has picked the last token, the root of the tree, but has not read it yet.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding

MEDUSA_FILES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt")
EAGLE_FILES = ("pytorch_model.bin", "model.safetensors")


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, states):
        return states + nn.functional.silu(self.linear(states))


class Medusa(nn.ModuleList):
    """From the state that picked token i, head h (from 0) guesses token i + 1 + h.

    The keys are `{h}.{l}.linear.weight`, `{h}.{l}.linear.bias` and `{h}.{L}.weight`. Heads
    without the last of these go through the base model's projection.
    """

    def __init__(self, config, base, own_projection):
        super().__init__()
        self.config = config
        self.own_projection = own_projection
        vocabulary, width = base.get_output_embeddings().weight.shape
        for _ in range(config["medusa_num_heads"]):
            head = nn.Sequential(*(Residual(width) for _ in range(config["medusa_num_layers"])))
            if own_projection:
                head.append(nn.Linear(width, vocabulary, bias=False))
            self.append(head)

    def forward(self, states, base):
        """[..., hidden] -> [heads, ..., vocabulary]."""
        outputs = torch.stack([head(states) for head in self])
        return outputs if self.own_projection else base.get_output_embeddings()(outputs)


class Eagle(nn.Module):
    """Row i, at position i, joins token i + 1 to the state at token i, to guess the next state.

    There is no norm before the first layer's attention, and none after the last layer.
    """

    def __init__(self, config):
        super().__init__()
        self.config = config
        # The library's own `attention_bias` would give o_proj a bias too, which EAGLE's lacks.
        llama = LlamaConfig(**config, attn_implementation="sdpa")
        width = llama.hidden_size
        self.embed_tokens = nn.Embedding(llama.vocab_size, width).requires_grad_(False)
        self.fc = nn.Linear(2 * width, width, bias=config.get("bias", True))
        self.layers = nn.ModuleList(
            LlamaDecoderLayer(llama, index) for index in range(llama.num_hidden_layers)
        )
        self.layers[0].input_layernorm = nn.Identity()
        self.rotary = LlamaRotaryEmbedding(llama)
        if config.get("qkv_bias"):
            for attention in (layer.self_attn for layer in self.layers):
                for linear in (attention.q_proj, attention.k_proj, attention.v_proj):
                    linear.bias = nn.Parameter(0.1 * torch.randn(linear.out_features))

    def forward(self, next_tokens, states):
        """[batch, rows] and [batch, rows, hidden] -> [batch, rows, hidden], under a causal mask."""
        rows = self.fc(torch.cat([self.embed_tokens(next_tokens), states], dim=-1))
        angles = self.rotary(rows, torch.arange(rows.shape[1])[None])
        for layer in self.layers:
            rows = layer(rows, position_embeddings=angles)
        return rows


def eagle_config(base, **overrides):
    """Spelled as in the published files, which are older than `rope_parameters`."""
    shared = (
        "vocab_size",
        "hidden_size",
        "intermediate_size",
        "num_attention_heads",
        "num_key_value_heads",
        "max_position_embeddings",
        "rms_norm_eps",
    )
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_act": "silu",
        "tie_word_embeddings": False,
        "rope_theta": base.config.rope_parameters["rope_theta"],
    } | {key: getattr(base.config, key) for key in shared}
    # Published files leave the head size to be derived, which would be wrong for our tiny models.
    head_dim = getattr(base.config, "head_dim", None)
    if head_dim and head_dim * config["num_attention_heads"] != config["hidden_size"]:
        config["head_dim"] = head_dim
    return config | overrides


def load_base(folder_or_id):
    model = AutoModelForCausalLM.from_pretrained(folder_or_id, dtype=torch.float32)
    return model.eval().requires_grad_(False)


def save(module, folder, file):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(module.config, indent=2) + "\n")
    write = save_file if file.endswith(".safetensors") else torch.save
    write(module.state_dict(), folder / file)


def _read(folder, files):
    folder = Path(folder)
    config = json.loads((folder / "config.json").read_text())
    for path in (folder / file for file in files):
        if path.exists():
            return config, load_file(path) if path.suffix == ".safetensors" else torch.load(path)
    raise FileNotFoundError(f"{folder} holds none of {files}")


def load_medusa(folder, base):
    config, tensors = _read(folder, MEDUSA_FILES)
    medusa = Medusa(config, base, f"0.{config['medusa_num_layers']}.weight" in tensors)
    medusa.load_state_dict(tensors)
    return medusa.eval()


def load_eagle(folder):
    config, tensors = _read(folder, EAGLE_FILES)
    eagle = Eagle(config)
    eagle.load_state_dict(tensors)
    return eagle.eval()


def _final_states(base, tokens):
    """[1, tokens, hidden], after the final norm: what the base model's own projection reads."""
    return base.base_model(torch.tensor([tokens]), use_cache=False).last_hidden_state


@torch.no_grad()
def medusa_logits(base, medusa, tokens):
    """[heads, vocabulary]. Row 0 is for the token just after `tokens`, row 1 for the next."""
    return medusa(_final_states(base, tokens[:-1])[0, -1], base)


@torch.no_grad()
def eagle_logits(base, eagle, tokens, path=()):
    """[vocabulary], for the token after `tokens` and then the drafts in `path`."""
    states = _final_states(base, tokens[:-1])
    next_tokens = torch.tensor([[*tokens[1:], *path]])
    # The base model has read neither the root nor a draft, so EAGLE's guesses stand in for it.
    for _ in range(len(path) + 1):
        guess = eagle(next_tokens[:, : states.shape[1]], states)[:, -1:]
        states = torch.cat([states, guess], dim=1)
    return base.get_output_embeddings()(states[0, -1])
