import os
import subprocess
import sys
from array import array

import numpy as np
import pytest

from octavo_api.block_hash import block_hashes, root_hash, salt_hash

TOKEN_IDS = list(range(64))
PRINT_CHAIN = """
from octavo_api.block_hash import block_hashes, root_hash, salt_hash
parent = salt_hash(root_hash(b"weights", "float32", 16), "tenant")
print(*(digest.hex() for digest in block_hashes(parent, range(64), 16)))
"""


def chain(token_ids=TOKEN_IDS, weights=b"weights", dtype="float32", size=16, salt="tenant"):
    return block_hashes(salt_hash(root_hash(weights, dtype, size), salt), token_ids, size)


@pytest.mark.parametrize("seed", ["0", "1", "4242"])
def test_every_process_computes_the_same_chain(seed):
    environment = os.environ | {"PYTHONHASHSEED": seed}
    output = subprocess.check_output([sys.executable, "-c", PRINT_CHAIN], env=environment)
    assert output.decode().split() == [digest.hex() for digest in chain()]


def test_each_full_block_has_a_hash_of_128_bits():
    assert [len(digest) for digest in chain()] == [16] * 4
    assert chain(TOKEN_IDS[:63]) == chain()[:3]
    assert chain(TOKEN_IDS[:15]) == chain([]) == []


def test_salt_dtype_block_size_and_weights_each_change_every_hash():
    chains = [
        chain(),
        chain(salt=""),
        chain(salt="tenant "),
        chain(salt="ténant"),
        chain(dtype="bfloat16"),
        chain(size=32),
        chain(weights=b"weightz"),
    ]
    assert len(set().union(*chains)) == sum(map(len, chains)) == 26


def test_the_root_covers_the_block_size_and_keeps_its_fields_apart():
    roots = [(b"6w", "float32", 1), (b"w", "float32", 16), (b"w", "float32", 32)]
    assert len({root_hash(*root) for root in roots}) == 3


def test_a_token_changes_its_block_and_all_that_follow():
    changed = chain([*TOKEN_IDS[:20], 20 + 2**16, *TOKEN_IDS[21:]])
    assert [a == b for a, b in zip(chain(), changed, strict=True)] == [True, False, False, False]


def test_a_chain_continues_from_any_block():
    assert block_hashes(chain()[1], TOKEN_IDS[32:], 16) == chain()[2:]


def test_a_salt_cannot_pass_for_a_block_of_tokens():
    root = root_hash(b"weights", "float32", 1)
    assert [salt_hash(root, "abcd")] != block_hashes(root, [int.from_bytes(b"abcd", "little")], 1)


@pytest.mark.parametrize("ids", [array("i", TOKEN_IDS), np.array(TOKEN_IDS, np.int64)])
def test_the_container_of_the_ids_makes_no_difference(ids):
    assert chain(ids) == chain()
