"""From a folder to a replica on the CPU: damaged files, limits and dtypes."""

import json
import logging
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from gpu_worker.batch.errors import BadStepError
from gpu_worker.loading.files import ModelFiles
from gpu_worker.startup.replica import start_replica
from octavo_api.runtime.process import StartupError
from octavo_api.settings.core import WorkerSettings
from octavo_api.v1 import worker_pb2
from octavo_api.v1.request_pb2 import Prompt
from octavo_api.wire.columns import pack_ints, unpack_floats, unpack_ints
from scheduler_service.model.tokenizer import Tokenizer
from tests.scheduler_service.model.chat_styles import STYLES, WEATHER, as_proto, said
from tests.scheduler_service.model.tokenizer_pairs import byte_fallback
from tests.support import parity
from tests.support.checkpoints import tiny_model
from tests.support.in_process import Engine

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
PICKLE = "pytorch_model.bin"
NORM = "model.norm.weight"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 548105171\n"
PROMPT = list(range(5, 25))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root, model = tmp_path_factory.mktemp("saved"), tiny_model()
    model.save_pretrained(root / "single")
    model.save_pretrained(root / "sharded", max_shard_size="60KB")
    return root


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved / "single", tmp_path / "model")


@pytest.fixture
def sharded(saved, tmp_path):
    return shutil.copytree(saved / "sharded", tmp_path / "model")


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "gpu_worker")
    return caplog


def start(folder, **settings):
    settings = {"device": "cpu", "kv_blocks": 4, "max_batch_size": 2} | settings
    return start_replica(str(folder), WorkerSettings(**settings))


def edit_tensors(path, changes):
    """None removes a tensor."""
    tensors = {name: t.clone() for name, t in load_file(path).items()} | changes
    save_file({name: t for name, t in tensors.items() if t is not None}, path)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def first_step(num_tokens):
    step = worker_pb2.StepRequest(
        step_number=1, slots=pack_ints([0]), num_tokens=pack_ints([num_tokens])
    )
    step.new_sequences.add(slot=0, token_ids=pack_ints(PROMPT), top_p=1)
    pair = pack_ints([0, 1])
    step.block_appends.add(slots=pack_ints([0, 0]), indices=pair, block_ids=pair)
    return step


def next_step(number):
    step = worker_pb2.StepRequest(
        step_number=number, slots=pack_ints([0]), num_tokens=pack_ints([1])
    )
    step.block_appends.add()
    return step


def continue_prompt(replica):
    steps = [first_step(len(PROMPT)), *map(next_step, range(2, 13))]
    results = [replica.runner.launch(step).result() for step in steps]
    return (
        [int(unpack_ints(result.token_ids)[0]) for result in results],
        torch.tensor([unpack_floats(result.logprobs)[0] for result in results]),
    )


def assert_matches(replica, model):
    token_ids, logprobs = continue_prompt(replica)
    expected = parity.teacher_forced(model, PROMPT, token_ids)
    assert token_ids == expected.argmax(dim=1).tolist()
    torch.testing.assert_close(logprobs, parity.chosen(expected, token_ids), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("tensor", "named"),
    [
        (None, f"no tensor {NORM}"),
        (torch.ones(47), rf"{NORM} has shape \[47\], and config.json calls for \[48\]"),
        (torch.ones(6, dtype=torch.int32), f"{NORM} has the unsupported type I32"),
    ],
)
def test_a_missing_or_wrong_tensor_is_named(folder, tensor, named):
    edit_tensors(folder / WEIGHTS, {NORM: tensor})
    with pytest.raises(StartupError, match=named):
        start(folder)


def test_an_untied_model_needs_its_head(folder):
    edit_tensors(folder / WEIGHTS, {"lm_head.weight": None})
    with pytest.raises(StartupError, match=r"no tensor lm_head\.weight"):
        start(folder)


@pytest.mark.parametrize("num_bytes", [0, 5, 100, -1])
@pytest.mark.parametrize("name", [WEIGHTS, "config.json"])
def test_a_file_that_was_cut_short_is_named(folder, name, num_bytes):
    (folder / name).write_bytes((folder / name).read_bytes().rstrip()[:num_bytes])
    with pytest.raises(StartupError, match=f"cannot read .*{name}"):
        start(folder)


@pytest.mark.parametrize("name", [WEIGHTS, "config.json", "tokenizer.json"])
def test_a_git_lfs_pointer_is_recognised(folder, name):
    (folder / name).write_text(LFS_POINTER)
    with pytest.raises(StartupError, match=f"{name} is a Git LFS pointer"):
        start(folder)


@pytest.mark.parametrize("is_archive", [True, False])
def test_pickled_weights_give_the_same_answer(folder, is_archive):
    expected = Engine(folder).generate(PROMPT, max_tokens=3)
    tensors = load_file(folder / WEIGHTS)
    torch.save(tensors, folder / PICKLE, _use_new_zipfile_serialization=is_archive)
    (folder / WEIGHTS).unlink()
    assert Engine(folder).generate(PROMPT, max_tokens=3).logprobs == expected.logprobs


def test_sharded_pickles_give_the_same_answer(sharded):
    expected = Engine(sharded).generate(PROMPT, max_tokens=3)
    for path in sharded.glob("*.safetensors"):
        torch.save(load_file(path), path.with_suffix(".bin"))
        path.unlink()
    index = (sharded / INDEX).rename(sharded / f"{PICKLE}.index.json")
    index.write_text(index.read_text().replace(".safetensors", ".bin"))
    assert Engine(sharded).generate(PROMPT, max_tokens=3).logprobs == expected.logprobs


def test_a_pickle_is_read_as_tensors_only(folder):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "made"),)

    torch.save(load_file(folder / WEIGHTS) | {"extra": MakesAFolder()}, folder / PICKLE)
    start(folder)  # Safetensors come first.
    (folder / WEIGHTS).unlink()
    with pytest.raises(StartupError, match=f"{PICKLE} as plain tensors"):
        start(folder)
    assert not (folder / "made").exists()


def test_a_path_that_is_no_model_is_named(folder):
    with pytest.raises(StartupError, match="absent is not a folder"):
        start(folder / "absent")
    with pytest.raises(StartupError, match="--revision is for models on the hub"):
        start(folder, revision="main")
    with pytest.raises(StartupError, match=r"config\.json: No such file"):
        start(folder.parent)


def test_a_missing_shard_is_named(sharded):
    shard = max(sharded.glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(StartupError, match=f"{shard.name}: No such file"):
        start(sharded)


def test_a_tensor_in_two_shards_is_refused(sharded):
    for shard in sharded.glob("*.safetensors"):
        edit_tensors(shard, {NORM: torch.ones(48)})
    with pytest.raises(StartupError, match=f"{NORM} is in both"):
        start(sharded)


@pytest.mark.parametrize("weight_map", [None, {}, [], {NORM: 1}, {NORM: ["a"]}])
def test_an_index_that_lists_no_files_is_refused(sharded, weight_map):
    (sharded / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(StartupError, match=f"{INDEX} has no weight_map"):
        start(sharded)


def test_tokenizer_settings_without_a_vocabulary_are_refused(folder):
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    files = {path.name: path.read_bytes() for path in start(folder).tokenizer_paths}
    with pytest.raises(StartupError, match=r"tokenizer_config\.json hold no vocabulary"):
        Tokenizer(files)


@pytest.mark.parametrize("save_jinja_files", [True, False])
@pytest.mark.parametrize("names", [None, ("default", "tool_use", "rag"), ("tool_use",)])
def test_chat_templates_are_found_however_transformers_saved_them(folder, save_jinja_files, names):
    sources = {name: name + STYLES["whole"] for name in names or ()}
    reference = byte_fallback()
    reference.chat_template = sources or STYLES["whole"]
    reference.save_pretrained(folder, save_jinja_files=save_jinja_files)
    reference = AutoTokenizer.from_pretrained(folder)
    paths = ModelFiles(str(folder), None).tokenizer_paths()
    ours, messages = Tokenizer({it.name: it.read_bytes() for it in paths}), [said("user", "Hi")]
    for tools in ([WEATHER], None)[: 1 if names == ("tool_use",) else 2]:
        expected = reference.apply_chat_template(messages, tools, add_generation_prompt=True)
        token_ids = ours.encode_prompt(Prompt(chat=as_proto(messages, tools)))
        assert token_ids.tolist() == expected["input_ids"]


def test_tensors_that_the_config_leaves_out_are_warned_of(folder, log):
    edit_config(folder, num_hidden_layers=1)
    start(folder)
    (warning,) = [record.message for record in log.records if record.levelname == "WARNING"]
    assert "9 of the checkpoint's tensors" in warning
    assert "model.layers.1.input_layernorm.weight" in warning


@pytest.mark.parametrize(
    ("model_type", "buffer"),
    [("llama", "model.layers.0.self_attn.rotary_emb.inv_freq"), ("gpt2", "h.0.attn.bias")],
)
def test_the_buffers_of_old_checkpoints_draw_no_warning(tmp_path, log, model_type, buffer):
    tiny_model(model_type).save_pretrained(tmp_path)
    edit_tensors(tmp_path / WEIGHTS, {buffer: torch.ones(8)})
    start(tmp_path)
    assert {r.levelname for r in log.records if r.name.startswith("gpu_worker")} == {"INFO"}


@pytest.mark.parametrize(
    ("model_type", "name"),
    [("llama", "model.embed_tokens.weight"), ("gpt2", "transformer.wte.weight")],
)
def test_a_tied_embedding_may_be_stored_as_the_head(tmp_path, model_type, name):
    model = tiny_model(model_type, tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    edit_tensors(tmp_path / WEIGHTS, {name: None, "lm_head.weight": model.lm_head.weight.data})
    assert_matches(start(tmp_path), model)


def test_heads_of_an_unusual_size_match(tmp_path):
    model = tiny_model("qwen3", head_dim=10, num_attention_heads=3, num_key_value_heads=1)
    model.save_pretrained(tmp_path)
    assert_matches(start(tmp_path), model)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_half_precision_on_the_cpu_is_as_accurate_as_transformers(tmp_path, model_type, dtype):
    model = tiny_model(model_type)
    model.save_pretrained(tmp_path)
    replica = start(tmp_path, dtype=dtype)
    assert replica.runner.groups[0].pool.dtype == getattr(torch, dtype)
    token_ids, logprobs = continue_prompt(replica)
    exact = parity.chosen(parity.teacher_forced(model, PROMPT, token_ids), token_ids)
    rounded = parity.teacher_forced(model.to(getattr(torch, dtype)), PROMPT, token_ids)
    their_error = (parity.chosen(rounded, token_ids) - exact).abs().mean()
    assert (logprobs - exact).abs().mean() <= 2 * their_error


@pytest.mark.parametrize(
    ("settings", "limit", "source"),
    [
        ({"kv_blocks": 128}, 2048, "the model's own"),
        ({"kv_blocks": None}, 2048, "the model's own"),
        ({"kv_blocks": 127}, 2032, "what fits the KV pool; the model's own is 2048"),
        ({"kv_blocks": 4, "max_model_len": 64}, 64, "set by --max-model-len"),
    ],
)
def test_the_context_limit_says_where_it_comes_from(folder, log, settings, limit, source):
    assert start(folder, **settings).info.max_model_len == limit
    assert f"context limit: {limit} tokens ({source})" in log.messages


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"max_model_len": 2049}, "--max-model-len 2049 exceeds the model's 2048"),
        ({"max_model_len": 65}, "--max-model-len 65 exceeds the KV pool's 64 tokens"),
        ({"kv_blocks": 1, "tokens_per_block": 1}, "too few for any request"),
        ({"kv_blocks": 1 << 30}, "the KV pool does not fit"),
    ],
)
def test_limits_that_cannot_be_met_are_refused(folder, settings, named):
    with pytest.raises(StartupError, match=named):
        start(folder, **settings)


def test_steps_queued_behind_a_bad_one_never_reach_the_device(folder):
    replica = start(folder)
    with pytest.raises(BadStepError, match="exceeds a sequence's tokens"):
        replica.runner.launch(first_step(len(PROMPT) + 1))
    with pytest.raises(BadStepError, match="an earlier step was bad"):
        replica.runner.launch(next_step(2))
    replica.reset(replica.info.vocab_size)
    assert_matches(replica, tiny_model())
