"""Launch lines that were written for vLLM, and sizes with units."""

import shlex

import pytest
from typer.testing import CliRunner

from octavo.cli.main import app
from octavo.cli.vllm.launch_line import read_launch_line
from octavo.cli.vllm.translation import translate
from octavo_api.settings.core import SettingsError, gather

PORTS = {"http_port": 8000, "port": 0}


def translated(line, **environ):
    return translate(read_launch_line(shlex.split(line)), environ)


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("-tp 2 --pipeline_parallel_size=2 -dp 4", {"tp": 2, "pp": 2, "workers": 4}),
        ("--tensor-parallel 4 -O3 -cc.mode 3 --trust-remote-code", {"tp": 4}),
        ("--structured-outputs-config.backend xgrammar", {}),
        ("--port 9000 --port 9001", {"http_port": 9001}),
        ("--max-model-len 32K", {"max_model_len": 32768}),
        ("--max-model-len -1 --max-num-batched-tokens 25.6k", {"max_batch_tokens": 25600}),
        ("--served-model-name a 7", {"served_model_name": ["a", "7"]}),
        ("--dtype half --kv-cache-dtype fp8_e4m3", {"dtype": "float16", "kv_dtype": "fp8"}),
        (
            "--no-enable-prefix-caching --enforce-eager",
            {"block_reuse": False, "cuda_graphs": False},
        ),
        ("--disable-prefix-caching --disable-log-requests", {"block_reuse": False}),
        ("-q awq_marlin --load-format dummy", {"random_weights": True}),
        ("--kv-offloading-size 1.5", {"kv_host_bytes": 3 << 29}),
        ("--limit-mm-per-prompt.image 0", {"language_model_only": True}),
        ("--limit-mm-per-prompt image=0,video=0", {"language_model_only": True}),
        ("""--allowed-origins '["https://a.test"]'""", {"allowed_origin": ["https://a.test"]}),
        ("""--lora-modules a=x '{"name": "b", "path": "y"}'""", {"add_adapter": ["a=x", "b=y"]}),
        (
            """--speculative-config '{"method": "ngram", "num_speculative_tokens": 3}'""",
            {"speculation": "ngram", "max_draft_tokens": 3},
        ),
        (
            "--speculative_config.model small --spec-tokens=2",
            {"speculation": "draft-model", "draft_model": "small", "max_draft_tokens": 2},
        ),
        ("--device cpu --no-restart-workers", {"device": "cpu", "restart_workers": False}),
    ],
)
def test_a_line_becomes_our_settings_and_the_printed_command_takes_them(
    flags, settings, monkeypatch
):
    translation, served = translated(f"org/model {flags}"), []
    assert translation.settings == PORTS | settings
    monkeypatch.setattr("octavo.cli.services._serve", lambda *arguments: served.append(arguments))
    monkeypatch.setattr("octavo.cli.services.start_logging", lambda *arguments: None)
    CliRunner().invoke(app, shlex.split(str(translation))[1:], catch_exceptions=False)
    ((model, values),) = served
    assert model == "org/model"
    assert translation.settings.items() <= values.items()


def test_flags_beat_the_yaml_file(tmp_path):
    config = tmp_path / "vllm.yaml"
    config.write_bytes(
        b"\xef\xbb\xbfmodel: org/model\r\nport: 1234\r\ntensor_parallel_size: 2\r\n"
        b"enable-prefix-caching: false\r\nserved-model-name: [a, b]\r\nrevision:\r\n"
        b"speculative-config:\r\n  method: ngram\r\n"
    )
    translation = translated(f"--config {config} -tp 4")
    assert translation.model == "org/model"
    assert translation.settings == {
        "http_port": 1234,
        "port": 0,
        "tp": 4,
        "block_reuse": False,
        "served_model_name": ["a", "b"],
        "speculation": "ngram",
    }
    assert translated(f"other --config={config}").model == "other"


def test_a_yaml_file_that_expands_without_bound_is_refused(tmp_path):
    lines = [f"k{i}: &k{i} [{', '.join([f'*k{i - 1}' if i else 'x'] * 9)}]" for i in range(12)]
    (config := tmp_path / "vllm.yaml").write_text("\n".join(lines))
    with pytest.raises(SettingsError, match="its values exceed"):
        translated(f"m --config {config}")


def test_one_error_names_every_flag_that_cannot_be_honoured():
    line = """m --hf-overrides '{"a": 1}' --kv-cache-dtype fp8_e5m2 --nnodes 2 --max-modl-len 8 \
        --block-size 3 --revision --enforce-eager yes --speculative-config '{' \
        --structured-outputs-config '{"disable_any_whitespace": true}' --seed 1"""
    with pytest.raises(SettingsError) as refusal:
        translated(line)
    named = [problem.split()[0] for problem in str(refusal.value).split("\nerror: ")]
    assert named == [word for word in line.split() if word.startswith("--")][:-1]
    assert "did you mean --max-model-len?" in str(refusal.value)


def test_what_is_passed_over_is_named():
    notes = " ".join(translated("m --seed 1 --enable-expert-parallel -sc.method dflash").notes)
    for flag in ("--seed", "--enable-expert-parallel", "--speculative-config"):
        assert f"Passing over {flag}" in notes


def test_keys_are_used_and_never_printed():
    translation = translated("m --host 0.0.0.0 --hf-token hf_secret", VLLM_API_KEY="the-secret")
    assert translation.settings == PORTS | {"http_host": "0.0.0.0", "api_key": ["the-secret"]}
    assert translation.variables == {"HF_TOKEN": "hf_secret"}
    assert "secret" not in str(translation)
    assert translated("m --api-key a b", VLLM_API_KEY="c").settings["api_key"] == ["a", "b"]
    with pytest.raises(SettingsError, match="--api-key must be text that is not empty"):
        translated("m --host 0.0.0.0 --api-key ''")


def test_an_open_host_opens_http_and_never_grpc():
    opened = PORTS | {"http_host": "0.0.0.0"}
    assert translated("m --host 0.0.0.0").settings == opened | {"allow_unauthenticated": True}
    assert translated("m --host 0.0.0.0", OCTAVO_HOST="0.0.0.0").settings == opened


@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("--tensor-parallel-size=2", "use --tp"),
        ("--max_num_seqs", "use --max-batch-size"),
        ("--enforce-eager", "use --no-cuda-graphs"),
        ("--speculative-config.method", "use --speculation"),
        ("--trust-remote-code", "leave it out"),
    ],
)
def test_plain_serve_answers_a_vllm_flag_with_ours(flag, advice):
    with pytest.raises(SettingsError, match=f"is vLLM's flag: {advice}"):
        CliRunner().invoke(app, ["serve", "m", flag], catch_exceptions=False)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        *(("32k", 32_000), ("32K", 32_768), ("1.5M", 3 << 19), ("4GiB", 4 << 30)),
        *(("4 gib", 4 << 30), ("4Gi", 4 << 30), ("4GB", 4 * 10**9), ("512B", 512)),
    ],
)
def test_a_size_means_the_same_from_every_source(text, size, tmp_path):
    (config := tmp_path / "octavo.toml").write_text(f'kv_host_bytes = "{text}"')
    expected = {"kv_host_bytes": size}
    assert gather({"kv_host_bytes": text}, {}, None) == expected
    assert gather({}, {"OCTAVO_KV_HOST_BYTES": text}, None) == expected
    assert gather({}, {}, config) == expected


@pytest.mark.parametrize("text", ["4GG", "-1k", "k", "1,5k", "8.000", "99999T"])
def test_a_bad_size_is_refused(text):
    with pytest.raises(SettingsError, match="OCTAVO_KV_HOST_BYTES must be"):
        gather({}, {"OCTAVO_KV_HOST_BYTES": text}, None)
