"""`octavo batch`, `octavo chat` and `octavo bench --url`, as a user types them."""

import json
import signal
import subprocess

import pytest

from octavo.batch.rows import read_rows
from tests.support.http import metric
from tests.support.programs import (
    OCTAVO,
    Program,
    assert_clear_error,
    bound_socket,
    clean_environment,
    run_octavo,
)
from tests.support.scripted_chat import MAX_REQUESTS, SCRIPTS
from tests.support.serving import wait_for, wait_until_idle


def row(custom_id, **fields):
    body = {"model": "actor", "messages": [{"role": "user", "content": "Café"}], **fields}
    entry = {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}
    return json.dumps(entry, ensure_ascii=False)


def results(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def answer(result):
    return result["response"]["body"]["choices"][0]["message"]["content"]


@pytest.fixture
def files(tmp_path):
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


def test_a_batch_answers_good_rows_and_names_each_bad_one(stage, files):
    given, output = files
    good = [row(f"good-{index}") for index in range(2 * MAX_REQUESTS)]
    bad = ["{oops", row("good-0"), row("hot", temperature=-1), row("other", model="absent")]
    given.write_text("\n".join([*good, "", *bad]), "utf-8-sig", newline="\r\n")
    # The gateway takes fewer at a time than are sent.
    result = run_octavo("batch", given, "-o", output, "--url", f"{stage.strict_url}/v1")
    assert result.returncode == 2, result.stderr
    written = results(output)
    answers = {own["custom_id"]: answer(own) for own in written if not own["error"]}
    assert answers == {f"good-{index}": SCRIPTS["plain"] for index in range(len(good))}
    errors = {own["error"]["line"]: own["error"]["code"] for own in written if own["error"]}
    assert errors == {10: "invalid_row", 11: "invalid_row", 12: "http_400", 13: "http_404"}
    assert all(result.stderr.count(f"{given}, line {line}: ") == 1 for line in errors)
    assert "12/12" in result.stderr and "8 answered and 4 failed" in result.stderr


def test_a_batch_ignores_labels_and_refuses_fields_that_would_change_an_answer(stage, files):
    given, output = files

    def with_keys(custom_id, **keys):
        return json.dumps(json.loads(row(custom_id)) | keys)

    good = [row(name, store=True, best_of=1) for name in "ab"]
    good += [with_keys(name, metadata={"run": 1}, model="actor") for name in "cd"]
    bad = [row("e", temprature=0, guided_json={}), with_keys("f", max_tokens=1, methd="GET")]
    given.write_text("\n".join(good + bad))
    result = run_octavo("batch", given, "-o", output, "--url", stage.url)
    written = {own["custom_id"]: own for own in results(output)}
    assert [answer(written[name]) for name in "abcd"] == [SCRIPTS["plain"]] * 4
    in_body, beside_body = (written[name]["error"]["message"] for name in "ef")
    assert "did you mean temperature?" in in_body and "guided_json: would change" in in_body
    assert "must be inside body" in beside_body and "did you mean method?" in beside_body
    assert result.stderr.count("metadata, model, body.store, body.best_of\n") == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["INT", "KILL"])
def test_an_interrupted_batch_resumes(stage, files, number):
    given, output = files
    given.write_text("\n".join(row(f"r{index}", max_tokens=1) for index in range(6)))
    command = ("batch", given, "-o", output, "--url", stage.url, "--concurrency", 1)
    with stage.rig.hold(after_steps=2), Program(*OCTAVO, *command) as program:
        wait_for(lambda: output.exists() and output.read_text().count("\n") == 2, "two answers")
        program.process.send_signal(number)
        assert program.wait() != 0 and "Traceback" not in program.output
    wait_until_idle(stage.rig.address)
    earlier = output.read_text()
    output.write_text(earlier + earlier[:40])
    before = metric(stage.url, "octavo_first_token_seconds_count")
    result = run_octavo(*command)
    assert result.returncode == 0, result.stderr
    assert output.read_text().startswith(earlier)
    assert [own["custom_id"] for own in results(output)] == [f"r{index}" for index in range(6)]
    assert metric(stage.url, "octavo_first_token_seconds_count") == before + 4


def test_a_batch_overwrites_no_other_file(stage, files):
    given, output = files
    given.write_text(row("a"))
    output.write_text("My notes")
    result = run_octavo("batch", given, "-o", output, "--url", stage.url)
    assert_clear_error(result, "answer no row of the input as it now is: 1.")
    assert output.read_text() == "My notes"


def test_a_gateway_that_is_not_there(files):
    files[0].write_text(row("a"))
    with bound_socket() as holder:
        url = f"http://127.0.0.1:{holder.getsockname()[1]}"
        assert_clear_error(run_octavo("batch", files[0], "-o", files[1], "--url", url), url)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\r\n", "\r", " \n\t\n"], ids=repr)
def test_rows_read_alike_however_they_were_saved(files, encoding, newline):
    text = f"{row('a')}\n{row('b')}\n"
    files[0].write_text(text, "utf-8")
    files[1].write_bytes(text.replace("\n", newline).encode(encoding))
    clean, saved = ([(r.id, r.body, r.problem) for r in read_rows(path)] for path in files)
    assert saved == clean and not any(problem for _, _, problem in clean)


def test_a_chat_remembers_its_turns_until_it_starts_again(stage):
    before = metric(stage.url, "octavo_prompt_tokens_total")
    result = subprocess.run(
        [*OCTAVO, "chat", "--server", stage.rig.address, "--system", "S"],
        input="a\\\nb\n\nc\n/new\nd\n/quit\nunread\n",
        env=clean_environment(),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (result.returncode, result.stdout) == (0, f"{SCRIPTS['plain']}\n" * 3), result.stderr
    turns = ["[user]a\nb|", f"[user]a\nb|[assistant]{SCRIPTS['plain']}|[user]c|", "[user]d|"]
    lengths = [len(stage.tokenizer.encode(f"[system]S|{own}<|plain|>")) for own in turns]
    assert metric(stage.url, "octavo_prompt_tokens_total") - before == sum(lengths)


def test_bench_drives_a_url(stage):
    lengths = ("--input-tokens", 20, "--output-tokens", 4, "--requests", 5)
    result = run_octavo("bench", "--url", stage.url, *lengths, "--load", 0.5, "--json")
    assert result.returncode == 0, result.stderr
    reports = json.loads(result.stdout)
    assert [(r["num_prompt_tokens"], r["num_output_tokens"]) for r in reports] == [(100, 20)] * 2
    assert reports[0]["model"] == "actor" and reports[0]["rate"] > 0
