import asyncio
import json
import random
import socket
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import grpc
import jsonschema
import numpy as np
import psutil
import pytest
from llguidance import LLMatcher
from transformers import AutoTokenizer

from gpu_worker.batch.attachments import AttachmentReader
from gpu_worker.guided import matchers
from gpu_worker.guided.cache import MAX_CACHED_GRAMMARS
from gpu_worker.guided.errors import GuideError
from gpu_worker.guided.grammars import MAX_COMPILES, TENANT_COMPILES, Grammars
from gpu_worker.guided.matchers import fill_masks
from gpu_worker.guided.trial import Trials
from octavo_api.errors import OctavoError
from octavo_api.runtime.fair_budget import FairBudget
from octavo_api.v1.request_pb2 import Choices, Guide, Preamble
from octavo_api.v1.worker_pb2 import AttachRequest
from tests.support.checkpoints import SMOL
from tests.support.schemas import (
    BAD_GUIDES,
    HUGE_ENUM,
    SCHEMAS,
    endless_schema,
    record,
    reference_chain,
)

# Wider than the tokenizer's 49,152, and not a whole number of words.
VOCAB_SIZE = 49_300
NUM_SPECIAL = 17
END = 2
SECONDS = 120


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="module")
def paths(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer.save_pretrained(folder)
    return list(folder.iterdir())


@pytest.fixture(scope="module")
def grammars(paths):
    grammars = Grammars(paths, VOCAB_SIZE)
    grammars.warm_up()
    return grammars


async def compiled(grammars, guide, seconds=SECONDS, tenant=""):
    with ExitStack() as lifetime:
        return await grammars.compile(guide, seconds, tenant, lifetime)


@pytest.fixture
def build(grammars):
    def build(schema=None, seconds=SECONDS, tenant="", **kind):
        guide = Guide(**kind or {"json_schema": json.dumps(schema)})
        return asyncio.run(compiled(grammars, guide, seconds, tenant))

    return build


@pytest.fixture
def trials():
    with patch.object(Trials, "run", autospec=True, side_effect=Trials.run) as run:
        yield run


def step(rows, new_ids, end_ids):
    masks = np.full((len(rows), -(-VOCAB_SIZE // 32)), -1, np.int32)
    errors = fill_masks(rows, new_ids, end_ids, masks)
    bits = np.unpackbits(masks.view(np.uint8), axis=1, bitorder="little")
    return [np.flatnonzero(row).tolist() for row in bits], errors


def allowed(matcher, new_ids=(), end_ids=(END,)):
    return step([matcher], [new_ids], [end_ids])[0][0]


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        ({"any_json": True}, ['{"a": [1, 2,null],"b":"c"}', "1.5"], ["[1,  2]", " 1", "1 ", "{"]),
        ({"json_schema": "true"}, ["[]"], ["x"]),
        ({"json_schema": '{"type": "null", "x-note": 1, "title": "t"}'}, ["null"], ["1"]),
        (
            {"json_schema": '{"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}'},
            ["1"],
            ["2"],
        ),
        ({"regex": r"a/\d+\n?"}, ["a/12", "a/1\n"], ["a/", "a/1x", "a/٣"]),
        ({"regex": ""}, [""], ["a"]),
        ({"choices": Choices(values=['"😀\\', "", "a|b\x7f"])}, ['"😀\\', "", "a|b\x7f"], ["a"]),
        ({"ebnf": 'root ::= word "s"\nword ::= [a-z]+'}, ["cats", "sss"], ["cat"]),
        ({"ebnf": r'root ::= "(" root ")" | "\u00e9" [\u0041-\u0043]'}, ["((éB))"], ["(éB"]),
        ({"ebnf": 'start: "<b>" start "</b>" | /<x>/ // <c>'}, ["<b><x></b>"], ["<b><x>"]),
    ],
)
def test_each_kind_takes_its_language(build, tokenizer, kind, good, bad):
    grammar = build(**kind)
    complete = [t for t in good + bad if END in allowed(grammar.start(tokenizer.encode(t)))]
    assert complete == good


def structural_tag(*structures, triggers=("<f",), **more):
    structures = [dict(zip(("begin", "schema", "end"), it, strict=True)) for it in structures]
    return json.dumps({"structures": structures, "triggers": triggers, **more})


NUMBER = ("<f=n>", {"$defs": {"n": {"type": "integer"}}, "$ref": "#/$defs/n"}, "</f>")
FLAGS = ("<f=flags>", {"type": "array", "items": {"type": "boolean"}}, "")
# These three are special tokens.
REPO, FILE, STARS = "<reponame>", "<filename>", "<gh_stars>"


@pytest.mark.parametrize(
    ("tag", "good", "bad"),
    [
        (
            structural_tag(NUMBER, FLAGS, type="structural_tag"),
            ["", "é <\n< f", "<f=n>12</f>", "a<<f=n>1</f><f=flags>[true] b <f=n>2</f> <"],
            ["<f", "a <fx", "<f=n>true</f>", "<f=n>1", "<f=n>1</f> <f=", "<f=flags>[1]", REPO],
        ),
        (
            structural_tag(NUMBER, ('"é\\/', None, "\n"), triggers=["<f=n>", '"é']),
            ["<f=x>", 'a "é\\/{"<f=n>": null}\n<f=n>1</f>'],
            ['"éa', "<f=n>a", '"é\\/1'],
        ),
        (
            structural_tag(NUMBER, (f"{REPO}a{STARS}", True, f"!{FILE}"), triggers=["<f=", REPO]),
            [f"{REPO}a{STARS}1!{FILE}", f"x <f=n>1</f>y{REPO}a{STARS}[]!{FILE}z"],
            [f"x{REPO}", f"{REPO}b{STARS}1!{FILE}", f"{REPO}a{STARS}1!", FILE, f"<f= {REPO}"],
        ),
        (
            structural_tag((f"{REPO}\n", {"const": 1}, "."), triggers=["<repo"]),
            [f"a{REPO}\n1."],
            [f"a{REPO}1", "<repository>"],
        ),
    ],
    ids=["one-trigger", "two-triggers", "special-tokens", "part-of-a-special-token"],
)
def test_a_structural_tag_holds_what_follows_a_trigger(build, tokenizer, tag, good, bad):
    grammar = build(structural_tag=tag)
    assert [t for t in good + bad if is_taken(grammar, tokenizer.encode(t))] == good


def is_taken(grammar, token_ids):
    """Whether each mask allows the next token, and the last one the end."""
    matcher, last = grammar.start([]), []
    for token_id in [*token_ids, END]:
        if token_id not in allowed(matcher, last):
            return False
        last = [token_id]
    return True


def test_a_special_trigger_also_fires_when_spelt_out(build, tokenizer):
    grammar = build(structural_tag=structural_tag((REPO, {"const": 1}, ""), triggers=[REPO]))
    spelt = tokenizer.encode("a <repo") + tokenizer.encode("name>")
    assert tokenizer.convert_ids_to_tokens(allowed(grammar.start(spelt))) == ["1"]


@pytest.mark.parametrize(("opening", "closing"), [(REPO, FILE), ("", "</think>")])
def test_triggers_do_not_fire_in_a_preamble(build, tokenizer, opening, closing):
    preamble = Preamble(opening=opening, closing=closing)
    grammar = build(structural_tag=structural_tag(NUMBER), preamble=preamble)
    thought = f"{opening}is <fine{closing}"
    assert is_taken(grammar, tokenizer.encode(f"{thought}\n\nSo <f=n>1</f>."))
    assert not is_taken(grammar, tokenizer.encode(f"{thought}\n\nSo <fine"))


@pytest.mark.parametrize(
    ("tag", "text"),
    [
        ("{", "the structural tag is not valid JSON"),
        ("[]", "must be an object"),
        ('{"type": "structural_tag", "format": {}}', "not 'format'"),
        (structural_tag(NUMBER, type="json"), "type must be"),
        (structural_tag(), "structures must be a list"),
        (structural_tag(NUMBER, triggers="<f"), "triggers must be a list"),
        (structural_tag(NUMBER, triggers=[""]), "cannot be empty"),
        (structural_tag(NUMBER, triggers=["<g"]), "no trigger starts the begin '<f=n>'"),
        (structural_tag(NUMBER, triggers=["<f", "<g"]), "begins with the trigger '<g'"),
        (structural_tag(NUMBER, triggers=["<f=", "f"]), "holds the trigger 'f'"),
        (structural_tag(("<f", {}, None)), "end must be Unicode text"),
        (structural_tag(("<f\ud800", {}, "")), "begin must be Unicode text"),
        (structural_tag(("<f", {"uniqueItems": True}, "")), "'uniqueItems' is not supported"),
        (structural_tag(("<f", {"$ref": "other.json"}, "")), "into the schema itself"),
        (structural_tag((f"a{REPO}", {}, ""), triggers=[f"a{REPO}"]), "must start with one"),
    ],
)
def test_a_bad_structural_tag_is_refused_with_its_cause(build, tag, text):
    with pytest.raises(GuideError, match=text):
        build(structural_tag=tag)


@pytest.mark.parametrize("others", [False, True])
def test_a_schema_of_2500_optional_properties_is_followed_to_the_end(build, tokenizer, others):
    kinds = [{"type": "string"}, {"type": "integer"}, {"enum": ["a", "b"]}]
    properties = {f"p.{i}": kinds[i % 3] | {"description": str(i)} for i in range(2500)}
    grammar = build(record(["p.7"], **properties) | {"additionalProperties": others})
    good = [{"p.7": 1}, {"p.7": 1, "p.0": "x y", "p.1001": "a", "p.2497": 5, "p.2499": ""}]
    bad = [{}, {"p.7": "1"}, {"p.7": 1, "p.1001": "c"}, {"p.7": 1, "p.2499": 1}]
    (good if others else bad).append({"p.7": 1, "px1": 1})
    assert [it for it in good + bad if is_taken(grammar, tokenizer.encode(json.dumps(it)))] == good


def test_random_walks_in_one_batch_end_in_valid_json(build, tokenizer):
    generator = random.Random(0)
    live = [(schema, build(schema).start([]), []) for schema in SCHEMAS.values()]
    for _ in range(200):
        new_ids = [output[-1:] for *_, output in live]
        rows, errors = step([matcher for _, matcher, _ in live], new_ids, [[END]] * len(live))
        assert not errors
        for (schema, _, output), row in zip(live, rows, strict=True):
            output.append(generator.choice(row))
            if output[-1] == END:
                jsonschema.validate(json.loads(tokenizer.decode(output[:-1])), schema)
        live = [walk for walk in live if walk[2][-1] != END]
    assert not live


def test_end_ids_are_allowed_just_where_the_output_is_complete(build, tokenizer):
    a, b = tokenizer.convert_tokens_to_ids(["a", "b"])
    grammar = build(regex="[ab]")
    cases = [
        ([], [END], [a, b]),
        ([], [b], [a]),
        ([a], [END], [END]),
        ([a], [0, 31, b, b, VOCAB_SIZE - 1], [0, 31, b, VOCAB_SIZE - 1]),
        ([a], [], []),
    ]
    new_ids, end_ids, expected = zip(*cases, strict=True)
    assert step([grammar.start([]) for _ in cases], new_ids, end_ids) == (list(expected), {})


@pytest.mark.parametrize(
    "kind", [{"regex": "(?s:.*)"}, {"regex": r"<\|im_start\|>"}, {"ebnf": "start: A\nA: ~/x/"}]
)
def test_padding_and_special_tokens_are_not_text(build, tokenizer, kind):
    row = allowed(build(**kind).start([]), end_ids=[])
    assert NUM_SPECIAL <= row[0] <= row[-1] < len(tokenizer)


def test_steps_after_the_end_are_quiet_and_spare_the_other_rows(build, tokenizer, capfd):
    a, b = tokenizer.convert_tokens_to_ids(["a", "b"])
    grammar = build(regex="a+")
    last_ids = [a, END, b, 0, -1, VOCAB_SIZE - 1, VOCAB_SIZE]
    rows = [grammar.start([a]) for _ in last_ids]
    expected = [allowed(grammar.start([a]))] + [[]] * 6
    for new_ids in ([[i] for i in last_ids], [[a]] * 7, [[]] * 7):
        masks, errors = step(rows, new_ids, [[END]] * 7)
        assert (masks, sorted(errors)) == (expected, [2, 3, 4, 5, 6])
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("output", [[-1], [1 << 30], [END, 90]])
def test_a_bad_start_fails_in_its_mask(build, output):
    masks, errors = step([build(regex="a+").start(output)], [[]], [[END]])
    assert (masks, list(errors)) == ([[]], [0])


@pytest.mark.parametrize(
    "kind", [{"any_json": True}, {"ebnf": 'start: (a "b")*\na[stop=","]: /[a-z]*/'}]
)
def test_start_agrees_with_a_replay_whatever_came_before(build, kind):
    generator, grammar, outputs = random.Random(0), build(**kind), [[]]
    for _ in range(150):
        output = generator.choice(outputs[-4:])
        output = output[: len(output) - generator.choice([0, 0, 0, 0, 1, 3])]
        replay = build(**kind).start(output)
        for _ in range(generator.choice([1, 1, 3])):
            # The lowest ids are single characters, which move a grammar on the most.
            if choices := allowed(replay, end_ids=[])[:90]:
                output = [*output, generator.choice(choices)]
                allowed(replay, output[-1:])
        assert allowed(grammar.start(output)) == allowed(replay) != []
        outputs.append(output)


def test_beams_take_only_their_newest_tokens(build, tokenizer):
    grammar = build(regex="[a-d]*")
    beams = [[i] * 50 for i in tokenizer.convert_tokens_to_ids(list("abcd"))]
    for beam in beams:
        grammar.start(beam)
    with patch.object(matchers, "_consume", wraps=matchers._consume) as consume:
        for _ in range(10):
            beams = [[*beam, beam[0]] for beam in beams]
            for beam in beams:
                grammar.start(beam)
        grammar.start(beams[-1][:-3] + beams[0][:1])
    assert [len(call.args[1]) for call in consume.call_args_list] == [1] * 41


@pytest.mark.parametrize(
    "kind", [{"ebnf": "start: s\ns: s s | /[a-z ]/"}, {"regex": "hello[a-z ]*[a-m][a-z ]{40}"}]
)
def test_a_slow_mask_fails_its_own_row(build, tokenizer, kind):
    rows = [build(**kind).start([]), build(regex="[a-z ]*").start([])]
    for token_id in tokenizer.encode("hello world " * 200):
        masks, errors = step(rows, [[token_id]] * 2, [[END]] * 2)
        if errors:
            break
    assert list(errors) == [0] and "too many" in errors[0].lower()
    assert not masks[0] and masks[1]
    # The failure was in a lexer that later requests would have shared.
    assert all(allowed(build(**kind).start([])) for _ in range(40))


@pytest.mark.parametrize(
    ("kind", "value", "text"),
    [
        *BAD_GUIDES,
        ("any_json", False, "empty"),
        ("choices", Choices(), "empty"),
        ("json_schema", "{", "not valid JSON"),
        ("json_schema", '{"minimum": NaN}', "NaN"),
        ("json_schema", "[]", "an object or a boolean"),
        ("json_schema", "false", "Unsatisfiable"),
        ("json_schema", '{"items": {"uniqueItems": true}}', "uniqueItems"),
        ("json_schema", '{"oneOf": [{}, {}]}', "oneOf"),
        ("json_schema", '{"x-guidance": {"lenient": true}, "oneOf": [{}, {}]}', "oneOf"),
        (
            "json_schema",
            json.dumps({"anyOf": [record(**{f"k{i}": {}}) for i in range(2500)]}),
            "too many choices",
        ),
        ("json_schema", '{"enum": [[9007199254740993]]}', "9007199254740993"),
        ("json_schema", '{"$ref": "#"}', "no token can follow"),
        ("regex", "a\\", "backslash"),
        ("regex", "(?=a)", "look-ahead"),
        ("regex", "(.{0,50}){0,50}x", "too many"),
        ("ebnf", 'top ::= "a"', "root"),
        ("ebnf", "root ::= absent", "absent"),
        ("ebnf", "start: absent", "absent"),
        ("ebnf", "start: <[0-49299]>", "cannot name tokens"),
        ("ebnf", "start: a\na[temperature=1]: /x/", "temperature"),
        ("ebnf", 'start: %json {"x-guidance": {"lenient": true}, "contains": {}}', "contains"),
    ],
)
def test_a_bad_guide_is_refused_with_its_cause(build, kind, value, text):
    with pytest.raises(GuideError, match=text):
        build(**{kind: value})


def test_outside_references_are_never_fetched(build, tmp_path):
    (path := tmp_path / "schema.json").write_text('{"type": "null"}')
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for target in (path.as_uri(), f"http://127.0.0.1:{listener.getsockname()[1]}/"):
            schema = json.dumps({"$ref": target})
            with pytest.raises(GuideError, match="into the schema itself"):
                build(json_schema=schema)
            with pytest.raises(GuideError, match="does not fetch"):
                build(ebnf=f"start: %json {schema}")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_deep_nesting_is_refused(build):
    assert allowed(build(json_schema='{"items":' * 99 + "{}" + "}" * 99).start([]))
    groups = "(" * 50_000 + '"a"' + ")" * 50_000
    for kind in (
        {"json_schema": '{"items":' * 100 + "{}" + "}" * 100},
        {"json_schema": "[" * 500_000},
        {"json_schema": json.dumps(reference_chain(10_000, lambda link: {"items": link}))},
        {"regex": groups},
        {"ebnf": f"root ::= {groups}"},
        {"ebnf": f"start: {groups}"},
    ):
        with pytest.raises(GuideError, match="nested") as refusal:
            build(**kind)
        assert len(str(refusal.value)) < 500


def test_the_memory_limit_is_real(build):
    with pytest.raises(GuideError, match="memory"):
        build(regex=r"\p{L}" * 200_000)
    assert allowed(build(regex="after memory").start([]))


def test_a_late_guide_is_refused_once_and_may_have_more_time(build, tokenizer, trials):
    for _ in range(3):
        with pytest.raises(GuideError, match="time limit"):
            build(HUGE_ENUM, seconds=0.002)
    assert trials.call_count == 1
    assert allowed(build(HUGE_ENUM).start(tokenizer.encode('"v7919"'))) == [END]


def test_requests_that_arrive_together_share_one_compilation(grammars, trials):
    async def together():
        guide = Guide(regex="together")
        return await asyncio.gather(*(compiled(grammars, guide) for _ in range(512)))

    with patch("gpu_worker.guided.trial.LLMatcher", wraps=LLMatcher) as parsers:
        built = asyncio.run(together())
    assert len(set(built)) == 512
    assert trials.call_count == 1 and parsers.call_count <= 64


def test_the_cache_drops_the_least_recently_used(build, trials):
    build(regex="dropped")
    for i in range(MAX_CACHED_GRAMMARS):
        build(regex="kept")
        build(regex=f"filler {i}")
    assert trials.call_count == MAX_CACHED_GRAMMARS + 2
    build(regex="dropped")
    assert trials.call_count == MAX_CACHED_GRAMMARS + 3


def test_a_tenant_with_many_guides_evicts_only_its_own(build, trials):
    build(regex="the neighbour's", tenant="neighbour")
    for i in range(MAX_CACHED_GRAMMARS + 1):
        build(regex=f"flood {i}", tenant="flood")
    trials.reset_mock()
    build(regex="the neighbour's", tenant="neighbour")
    assert not trials.called


def endless_guide(number):
    return Guide(json_schema=json.dumps(endless_schema(number)))


def running_trials():
    """A trial is a child of a helper, which is a child of this process."""
    helpers = [it for it in psutil.Process().children() if it.status() != psutil.STATUS_ZOMBIE]
    helpers = [it for it in helpers if "gpu_worker.guided.trial" in it.cmdline()]
    return [trial for helper in helpers for trial in helper.children()]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


def attach(reader, number, guide, tenant):
    request = AttachRequest(
        attachment_id=number, guide=guide, tenant=tenant, max_compile_seconds=3600
    )
    return asyncio.create_task(reader.read(request))


@pytest.fixture
def reader(grammars):
    spec = SimpleNamespace(vocab_size=VOCAB_SIZE, hidden_size=8)
    return AttachmentReader(spec, 64, grammars, None)


def test_endless_compiles_hold_up_no_one_else_and_stop_when_abandoned(reader, build, trials):
    build(regex="cached", tenant="neighbour")

    async def run():
        flood = [attach(reader, i, endless_guide(i), "first") for i in range(6)]
        await until(lambda: len(running_trials()) == TENANT_COMPILES)
        await asyncio.wait_for(attach(reader, 10, Guide(regex="new"), "neighbour"), 60)
        flood += [attach(reader, i, endless_guide(i), "second") for i in range(6, 10)]
        await until(lambda: len(running_trials()) == MAX_COMPILES)
        for number, tenant in ((11, "neighbour"), (12, "first")):
            await asyncio.wait_for(attach(reader, number, Guide(regex="cached"), tenant), 60)
        reader.release(0, range(13))
        errors = await asyncio.gather(*flood, return_exceptions=True)
        assert {error.code for error in errors} == {grpc.StatusCode.CANCELLED}
        await until(lambda: not running_trials())
        await asyncio.wait_for(attach(reader, 13, Guide(regex="after"), "first"), 60)
        reader.release(0, [13])

    trials.reset_mock()
    asyncio.run(run())
    # The endless guides that were still queued were never tried.
    assert trials.call_count == MAX_COMPILES + 2


def test_a_shared_compile_goes_on_for_the_request_that_remains(reader):
    async def run():
        gone, kept = (attach(reader, i, endless_guide(0), "") for i in (1, 2))
        await until(running_trials)
        (trial,) = running_trials()
        reader.release(0, [1])
        await asyncio.gather(gone, return_exceptions=True)
        await asyncio.sleep(0.2)
        assert running_trials() == [trial] and not kept.done()
        # A new lease voids the attachments of the old one.
        reader.release(1, [])
        await asyncio.gather(kept, return_exceptions=True)
        await until(lambda: not running_trials())

    asyncio.run(run())


def test_a_guide_whose_release_came_first_is_never_compiled(reader, trials):
    async def run():
        reader.release(0, [1])
        await attach(reader, 1, endless_guide(0), "")

    with pytest.raises(OctavoError, match="released"):
        asyncio.run(run())
    assert not trials.called


def test_large_grammars_in_use_are_limited_for_each_tenant(reader, grammars, monkeypatch):
    monkeypatch.setattr(grammars, "_memory", FairBudget(1 << 30, 1))
    first, second = (Guide(json_schema=json.dumps(HUGE_ENUM | {"title": it})) for it in "ab")

    async def run():
        await asyncio.gather(attach(reader, 1, first, "a"), attach(reader, 2, second, "b"))
        waiting = attach(reader, 3, second, "a")
        await asyncio.gather(
            attach(reader, 4, first, "a"), attach(reader, 5, Guide(regex="a"), "a")
        )
        reader.release(0, [1])
        await asyncio.sleep(0.2)
        assert not waiting.done()
        reader.release(0, [4])
        await asyncio.wait_for(waiting, 60)
        reader.release(0, [2, 3, 5])

    asyncio.run(run())


def test_a_helper_that_died_while_idle_is_replaced(build, grammars):
    build(regex="before")
    for helper in grammars._load()[1]._idle:
        helper.process.kill()
        psutil.Process(helper.process.pid).wait()
    assert allowed(build(regex="after").start([]))


def test_a_tokenizer_without_its_json_goes_through_transformers(build, tokenizer, tmp_path):
    tokenizer.backend_tokenizer.model.save(str(tmp_path))
    config = {"tokenizer_class": "GPT2Tokenizer"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    grammars = Grammars(list(tmp_path.iterdir()), VOCAB_SIZE)
    grammar = asyncio.run(compiled(grammars, Guide(regex="a.*")))
    assert allowed(grammar.start([])) == allowed(build(regex="a.*").start([]))


def test_an_unusable_tokenizer_is_named(tmp_path):
    (path := tmp_path / "tokenizer.json").write_text("{}")
    for paths, text in (([], "has no tokenizer"), ([path], "cannot use the model's tokenizer")):
        with pytest.raises(GuideError, match=text):
            asyncio.run(compiled(Grammars(paths, VOCAB_SIZE), Guide(any_json=True)))
