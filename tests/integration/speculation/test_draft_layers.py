"""MTP and EAGLE-3 on two ranks, with an adapter and a grammar, through the loss of the worker."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from octavo import Client
from tests.support.adapters import save_peft
from tests.support.checkpoints import tiny_model
from tests.support.draft_layers import MTP_MODELS, Eagle3, Mtp
from tests.support.drafters import (
    FEW_TOKENS,
    PROMPTS,
    assert_same,
    byte_tokenizer,
    num_accepted,
    without_drafts,
)
from tests.support.forked import forked_scheduler, forked_worker
from tests.support.programs import free_port
from tests.support.serving import wait_for

SIZES = {"dtype": "float32", "max_batch_size": 8, "max_batch_tokens": 64, "kv_blocks": 64}
SHORT = {"max_tokens": 12, "logprobs": True, "metrics": True}
HOT = SHORT | {"temperature": 4.0, "seed": 1, "ignore_eos": True}


def with_mtp(folder):
    return Mtp(MTP_MODELS["qwen3_5_moe_text"](), folder).model, {"speculation": "mtp"}


def with_eagle3(folder):
    model = tiny_model(num_hidden_layers=8)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    head = Eagle3(model, "speculators").save(folder / "head")
    return model, {"speculation": "eagle", "draft_model": str(head), "max_draft_tokens": 7}


@pytest.mark.parametrize("save", [with_mtp, with_eagle3])
def test_drafts_change_no_answer_on_two_ranks_or_after_failover(tmp_path, save):
    folder, fuse = tmp_path / "model", tmp_path / "fuse"
    model, settings = save(folder)
    save_peft(tmp_path / "lora", model, target_modules=["q_proj", "v_proj", "o_proj"])
    few = {"logit_bias": FEW_TOKENS}
    options = [SHORT | few, HOT, HOT | few | {"adapter": "lora"}, SHORT | {"regex": "(xyz|xzy){9}"}]
    requests = list(zip(PROMPTS, options, strict=False))
    settings |= SIZES | {"port": free_port()}
    with (
        forked_worker(folder, settings | {"tp": 2}, fuse) as worker_address,
        forked_scheduler(worker_address, {"adaptive_speculation": False}) as address,
        Client(address) as client,
        ThreadPoolExecutor(len(requests)) as pool,
    ):

        def start(requests):
            return [pool.submit(client.generate, prompt, **own) for prompt, own in requests]

        client.add_adapter("lora", tmp_path / "lora")
        plain = [it.result() for it in start(without_drafts(requests))]
        drafted = [it.result() for it in start(requests)]
        assert num_accepted(*drafted) > 3
        fuse.touch()
        interrupted = start(requests)
        wait_for(lambda: not client.status().workers[0].is_live, "the worker to be killed")
        with forked_worker(folder, settings):
            resumed = [it.result() for it in interrupted]
    for ours, theirs in zip(drafted + resumed, plain + plain, strict=True):
        assert_same(ours, theirs)
