import codecs
import dataclasses
import subprocess
import sys

import pytest

from octavo_api.settings.core import (
    FIELDS,
    GROUPS,
    SchedulerSettings,
    SettingsError,
    WorkerSettings,
    gather,
    select,
)

FILE = '# For the café\nmax_batch_size = 8\nserved_model_name = ["café", "語"]\n'


@pytest.fixture
def config(tmp_path):
    def write(contents):
        path = tmp_path / "octavo.toml"
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return path

    return write


def refusal(flags=None, environ=None, path=None):
    with pytest.raises(SettingsError) as caught:
        gather(flags or {}, environ or {}, path)
    return str(caught.value)


def test_a_flag_beats_a_variable_which_beats_the_file(config):
    path = config("port = 1\nkv_blocks = 1\nworkers = 1\n")
    environ = {"OCTAVO_PORT": "2", "OCTAVO_KV_BLOCKS": "2"}
    assert gather({"port": 3}, environ, path) == {"port": 3, "kv_blocks": 2, "workers": 1}


def test_zero_and_false_override_and_absent_values_do_not(config):
    path = config("port = 1\ncuda_graphs = true\nworkers = 2\n")
    values = gather(
        {"port": 0, "cuda_graphs": False, "workers": None}, {"OCTAVO_WORKERS": ""}, path
    )
    assert values == {"port": 0, "cuda_graphs": False, "workers": 2}


@pytest.mark.parametrize(
    ("name", "value", "variable", "toml"),
    [
        ("max_batch_size", 8, "8", "8"),
        ("kv_memory_fraction", 1.0, "1", "1"),
        ("cuda_graphs", False, "False", "false"),
        ("random_weights", True, "1", "true"),
        ("random_weights", True, "true \r", "true"),
        ("random_weights", True, "yes", "true"),
        ("tokens_per_block", 32, "32", "32"),
        ("device", "cuda:1", "cuda:1", '"cuda:1"'),
        ("device", "cpu", " cpu\r", '"cpu"'),
        ("revision", "123", "123", '"123"'),
        ("served_model_name", ["a", "b"], "a, b", '["a", "b"]'),
        ("served_model_name", ["a"], "a", '"a"'),
    ],
)
def test_the_three_sources_spell_a_setting_alike(config, name, value, variable, toml):
    for values in (
        gather({name: value}, {}, None),
        gather({}, {f"OCTAVO_{name.upper()}": variable}, None),
        gather({}, {}, config(f"{name} = {toml}")),
        gather({}, {}, config(f"{name.replace('_', '-')} = {toml}")),
    ):
        assert values == {name: value}
        assert type(values[name]) is type(value)


def test_each_group_takes_its_own_settings_and_defaults_the_rest():
    values = gather({"served_model_name": ["a"], "kv_blocks": 8}, {}, None)
    assert select(SchedulerSettings, values) == SchedulerSettings(served_model_name=("a",))
    assert select(WorkerSettings, values) == WorkerSettings(kv_blocks=8)


def test_names_are_unique_and_every_default_passes_its_own_check():
    # Two groups may inherit one field.
    assert all(FIELDS[it.name] is it for group in GROUPS for it in dataclasses.fields(group))
    values = gather({name: field.default for name, field in FIELDS.items()}, {}, None)
    assert [select(group, values) for group in GROUPS] == [group() for group in GROUPS]


def test_an_unknown_name_is_refused_with_a_suggestion(config):
    hint, path = "is not a setting; did you mean kv_blocks?", config("kv_block = 8")
    assert refusal({"kv_block": 8}) == f"--kv-block {hint}"
    assert refusal(environ={"OCTAVO_KV_BLOCK": "8"}) == f"OCTAVO_KV_BLOCK {hint}"
    assert refusal(path=path) == f"kv_block in {path} {hint}"


def test_a_path_that_is_not_utf8_is_kept():
    path = b"caf\xe9".decode(errors="surrogateescape")
    assert gather({"state_dir": path}, {}, None) == {"state_dir": path}
    assert gather({}, {"OCTAVO_STATE_DIR": path}, None) == {"state_dir": path}


def test_a_process_with_nothing_to_check_does_not_import_pydantic():
    program = (
        "import sys; from octavo_api.settings.core import WorkerSettings, gather, select; "
        "select(WorkerSettings, gather({}, {}, None)); sys.exit('pydantic' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_other_variables_are_left_alone():
    environ = {"PORT": "x", "OCTAVO_SERVER": "x", "OCTAVO_CONFIG": "x", "OCTAVOS": "x"}
    assert gather({}, environ, None) == {}


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ('port = "80"', "must be a whole number, not '80'"),
        ("port = true", "must be a whole number"),
        ("port = 80.5", "must be a whole number"),
        ("port = 65536", "must be from 0 to 65535"),
        ("kv_memory_fraction = true", "must be a number"),
        ("cuda_graphs = 1", "must be true or false"),
        ("revision = 123", "must be text"),
        ("served_model_name = [1]", "must be a list of text"),
        ("tokens_per_block = 12", "must be one of 1, 2, 4, 8, 16"),
        ('device = "cuda:x"', "must be one of auto, cpu, cuda, cuda:N"),
        ("kv_memory_fraction = nan", "must be from 0.001 to 1.0, not nan"),
        ("kv_memory_fraction = inf", "must be from 0.001 to 1.0, not inf"),
        pytest.param("kv_memory_fraction = 1" + "0" * 400, "must be from 0.001", id="huge"),
        ('host = ""', "must not be empty"),
        ('worker_address = ["a:1", " "]', "must not be empty"),
        ("kv_blocks = 1\nkv-blocks = 2", "is set twice"),
        ("[worker]\nkv_blocks = 1", "settings go at the top level"),
    ],
)
def test_a_bad_value_in_the_file_is_refused_by_name(config, line, problem):
    path = config(line)
    message = refusal(path=path)
    assert problem in message
    assert f" in {path} " in message


@pytest.mark.parametrize(
    ("variable", "text", "problem"),
    [
        ("OCTAVO_PORT", "eighty", "must be a whole number"),
        ("OCTAVO_MAX_BATCH_TOKENS", "8.000", "must be a whole number"),
        ("OCTAVO_CUDA_GRAPHS", "maybe", "must be true or false"),
        ("OCTAVO_KV_MEMORY_FRACTION", "0,5", "must be a number"),
        ("OCTAVO_KV_MEMORY_FRACTION", "NaN", "must be from"),
        ("OCTAVO_WORKER_ADDRESS", "a:1,,b:2", "must not be empty"),
    ],
)
def test_a_bad_variable_is_refused_by_name(variable, text, problem):
    assert refusal(environ={variable: text}).startswith(f"{variable} {problem}")


def test_a_bad_flag_is_refused_by_name():
    assert refusal({"kv_memory_fraction": float("nan")}).startswith("--kv-memory-fraction must be")


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_a_file_reads_the_same_however_an_editor_saved_it(config, newline, mark, encoding):
    path = config(mark + FILE.replace("\n", newline).encode(encoding))
    assert gather({}, {}, path) == {"max_batch_size": 8, "served_model_name": ["café", "語"]}


@pytest.mark.parametrize(
    ("contents", "problem"),
    [("# café".encode("cp1252"), "save it as UTF-8"), ("port = 1\nhost: x", "line 2")],
)
def test_an_unreadable_file_is_refused_with_the_cause(config, contents, problem):
    path = config(contents)
    assert refusal(path=path).startswith(f"cannot read {path}")
    assert problem in refusal(path=path)


def test_a_missing_file_is_an_error(tmp_path):
    assert "No such file" in refusal(path=tmp_path / "absent.toml")
