"""Which values a JSON schema's grammar accepts, against the jsonschema package and pydantic."""

import enum
import itertools
import random
import re
import uuid
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from gpu_worker.guided.errors import GuideError
from gpu_worker.guided.schema.strings import WITHOUT_LOOK_AHEAD
from tests.outside.jsonschemabench import accepts, our_parser
from tests.support.schemas import record

DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{n}/schema#" for n in (4, 7))
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
NULLABLE = {"nullable": True}
# Keys are in the order in which the schemas below name them.
VALUES = [
    *(None, True, False, 0, 1, 2, 1.5, "", "a", "ab", "abc", "b", "a.", "é", '"', "\\", "-"),
    *([], [1], ["a"], [1, 1], [1, "a"], [1, "a", 2], {}, {"ab": 1}, {"c": "a"}),
    *({"a": it} for it in (1, "a", "b", None, {}, {"a": 1})),
    *({"b": it} for it in (1, "a")),
    *({"a": first, "b": second} for first in (1, "a", "b") for second in (1, "a")),
]
BOTH = {"properties": {"a": {}, "b": {}}}
SCHEMAS = {
    "unknown keywords": {"type": "string", "readonly": True, "self": {"type": "x"}, "maxlength": 1},
    "annotations": {"type": "string", "contentEncoding": "base64", "$vocabulary": {}, "x-a": 1},
    "not nullable": {"type": "integer", "nullable": False, "format": "int32"},
    "one of two that may be null": {
        "oneOf": [{"type": [it, "null"]} for it in ("string", "array")]
    },
    "a union or null": {"oneOf": [{"anyOf": [STRING, INTEGER]}, {"type": "null"}]},
    "one more than the required": {"required": ["a"], "minProperties": 2},
    "a format of a tool's own": {"type": "string", "format": "password", "maxLength": 2.0},
    "keywords of other types": {"type": "string", "uniqueItems": True, "contains": {}},
    "an unused definition": {"$defs": {"a": {"uniqueItems": True}}, "type": "null"},
    "properties named as keywords": {"properties": {"not": STRING, "$ref": STRING, "a": STRING}},
    "zod's optional": {"anyOf": [{"not": {}}, STRING]},
    "zod's never": {"properties": {"a": {"not": {"title": "x"}}}},
    "zod's record": {"propertyNames": STRING, "additionalProperties": INTEGER},
    "listed names": {"propertyNames": {"enum": ["a", "c"]}, "additionalProperties": STRING},
    "a pattern of names": {"properties": {"b": {}}, "propertyNames": {"pattern": "^a"}},
    "short names": {"propertyNames": {"maxLength": 1}},
    "no names": {"propertyNames": False},
    "constraints that always hold": {
        "uniqueItems": False,
        "not": False,
        "if": {"multipleOf": 2},
        "contains": STRING,
        "minContains": 0,
        "unevaluatedProperties": True,
    },
    "at most one unique item": {"uniqueItems": True, "maxItems": 1},
    "unevaluated": {"properties": {"a": {}}, "unevaluatedProperties": False},
    "unevaluated items": {"prefixItems": [INTEGER], "unevaluatedItems": STRING},
    "no quote": {"pattern": '^[^-"]*$'},
    "no backslash": {"pattern": r"^[^\\a]*$"},
    "not a type": {"not": {"type": ["null", "number"]}},
    "not these": {"not": {"enum": ["a", "abc", "a.", '"', None, True]}},
    "not both": BOTH | {"not": {"required": ["a", "b"]}},
    "neither": {"not": {"anyOf": [{"required": ["a"]}, {"not": {"type": "object"}}]}},
    "a condition": BOTH
    | {
        "if": {"properties": {"a": {"const": "a"}}},
        "then": {"required": ["b"]},
        "else": {"properties": {"b": STRING}},
    },
    "a dependency": BOTH | {"dependentRequired": {"a": ["b"]}},
    "an old dependency": BOTH
    | {"$schema": DRAFT_7, "dependencies": {"b": {"properties": {"a": STRING}}}},
    "an old bound": {"$schema": DRAFT_4, "minimum": 1, "allOf": [{}], "exclusiveMinimum": True},
    "an old tuple": {
        "$schema": DRAFT_7,
        "items": [INTEGER],
        "allOf": [{}],
        "additionalItems": STRING,
    },
    "patterns after a combination": {
        "additionalProperties": False,
        "allOf": [{}],
        "patternProperties": {"^a": INTEGER},
    },
    "a reference to any place": {
        "properties": {"a": {"anyOf": [INTEGER]}, "b": {"$ref": "#/properties/a/anyOf/0"}}
    },
    "an escaped reference": {"$ref": "#/c/a~1b%20c", "c": {"a/b c": STRING | {"self": 1}}},
    "a reference to the top": {"type": "object", "properties": {"a": {"$ref": "#"}}},
    "references by name": {
        "$id": "https://example.com/top.json",
        "anyOf": [{"$ref": "#text"}, {"$ref": "part.json"}],
        "$defs": {
            "a": {"$anchor": "text", "type": "string"},
            "b": {"$id": "part.json", "$ref": "#/$defs/a", "$defs": {"a": INTEGER}},
        },
    },
    "an old anchor": {
        "$schema": DRAFT_4,
        "items": {"$ref": "#n"},
        "definitions": {"a": {"id": "#n", "type": "integer"}},
    },
    "one of two references": {
        "oneOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}, {"const": 1}, {"const": 2}],
        "$defs": {"a": record(a={"const": "a"}), "b": record(a={"enum": ["b", 1]}, b=INTEGER)},
    },
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_grammar_accepts_just_what_its_schema_does(name):
    parser, schema = our_parser(SCHEMAS[name]), SCHEMAS[name]
    valid = list(filter(jsonschema.validators.validator_for(schema)(schema).is_valid, VALUES))
    assert [value for value in VALUES if accepts(parser, value)] == valid != []


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"type": "string", "enum": None, "maxLength": None, "format": None}, STRING),
        (
            {"properties": {"a": {"type": "object", "required": True}}},
            {"properties": {"a": {"type": "object"}}, "required": ["a"]},
        ),
        (
            {"items": {"$id": "item", "$ref": "#/$defs/a"}, "$defs": {"a": STRING}},
            {"items": STRING},
        ),
        (record(a=STRING | NULLABLE), record(a={"type": ["string", "null"]})),
        ({"type": ["string", "null"]} | NULLABLE, {"type": ["string", "null"]}),
        ({"oneOf": [STRING | NULLABLE, INTEGER | NULLABLE]}, {"type": ["string", "integer"]}),
    ],
    ids=[
        *("nulls", "required in the property", "an id as a label"),
        *("nullable", "nullable twice over", "nullable branches"),
    ],
)
def test_what_tools_write_loosely_is_read_as_they_mean_it(written, meant):
    parser, validator = our_parser(written), jsonschema.Draft202012Validator(meant)
    assert [it for it in VALUES if accepts(parser, it)] == list(filter(validator.is_valid, VALUES))


@pytest.mark.parametrize(
    ("schema", "problem"),
    [
        ({"uniqueItems": True}, "'uniqueItems' is not supported"),
        ({"minProperties": 2}, "'minProperties' of more than one"),
        (
            {"patternProperties": {"^a": {}}, "additionalProperties": False, "minProperties": 2},
            "'minProperties' of more than one",
        ),
        ({"contains": STRING}, "'contains' is not supported"),
        ({"not": INTEGER}, "'not' with 'type'"),
        ({"if": {"minimum": 1}, "then": INTEGER}, "'if' with 'minimum'"),
        ({"propertyNames": {"format": "date"}}, "'propertyNames' with the format 'date'"),
        ({"allOf": [BOTH], "unevaluatedProperties": False}, "'unevaluatedProperties'"),
        ({"$dynamicRef": "#a"}, "dynamicRef"),
        ({"oneOf": [{"$ref": "#/$defs/a"}, {"const": 1.0}], "$defs": {"a": {"const": 1}}}, "oneOf"),
        ({"oneOf": [record([], a={"const": 1}), record([], a={"const": 2})]}, "oneOf"),
        ({"properties": ["a"]}, "'properties' must be an object"),
        ({"properties": {"a": "string"}}, "must be an object or a boolean, not 'string'"),
        (record([], **{f"p{i}": {"const": i} for i in range(2500)}), "2500 optional properties"),
    ],
)
def test_a_constraint_that_cannot_be_enforced_is_refused_by_name(schema, problem):
    with pytest.raises(GuideError, match=problem):
        our_parser(schema)


class Colour(enum.StrEnum):
    RED = "red"


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"


class Pair(pydantic.BaseModel):
    kind: Literal["pair"] = "pair"
    parts: list[Annotated["Leaf | Pair", pydantic.Field(discriminator="kind")]] = []


class Form(pydantic.BaseModel):
    tree: Annotated[Leaf | Pair, pydantic.Field(discriminator="kind")]
    by_colour: dict[Colour, int]
    by_id: dict[uuid.UUID, int]
    path: Path
    pattern: re.Pattern
    secret: pydantic.SecretStr


def test_what_pydantic_writes_is_enforced_as_pydantic_checks_it():
    parser = our_parser(Form.model_json_schema())
    good = {
        "tree": {"kind": "pair", "parts": [{"kind": "leaf"}]},
        "by_colour": {"red": 1},
        "by_id": {str(uuid.UUID(int=7)): 1},
        "path": "/a b",
        "pattern": r"^(?:[a-f0-9_-]{2,8}|\d+\.x)+$",
        "secret": "s",
    }
    assert accepts(parser, good) and Form.model_validate(good)
    for change in (
        {"tree": {}},
        {"tree": {"kind": "pair", "parts": [{"kind": "twig"}]}},
        {"by_colour": {"blue": 1}},
        {"by_id": {"7": 1}},
        {"pattern": "*"},
    ):
        assert not accepts(parser, good | change)
        with pytest.raises(pydantic.ValidationError):
            Form.model_validate(good | change)


@pytest.mark.parametrize("pattern", WITHOUT_LOOK_AHEAD)
def test_the_look_aheads_of_zod_and_pydantic_keep_their_meaning(pattern):
    parser = our_parser({"type": "string", "pattern": pattern})
    starts = ["".join(it) for n in range(5) for it in itertools.product("0.+'", repeat=n)]
    texts = [start + end for start in starts for end in ("", "@a.bc", "@a..bc")]
    expected = list(filter(re.compile(pattern).search, texts))
    assert [text for text in texts if accepts(parser, text)] == expected != []


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("uri-reference", ["", "../a%20b?c#d", "https://u@h:80/", "//h", "#a"], ["a b", ":a", "é"]),
        ("iri", ["https://é.fr/é", "urn:a:b"], ["/a", "http://a b"]),
        ("iri-reference", ["é/a"], ["\\\\a"]),
        ("uri-template", ["/a/{b}{?c,d*}"], ["/{a", "{}"]),
        ("json-pointer", ["", "/a~1b/0"], ["a", "/~2"]),
        ("relative-json-pointer", ["0#", "12/a"], ["/a", "01"]),
        ("idn-email", ["a@b.fr"], ["a"]),
        ("regex", ["", "^(?=a)[^b-k]{2,}?(x|(y))$"], ["(", "a**", "[z-a]", "a{3,2}", "[^]"]),
    ],
)
def test_the_formats_of_the_specification_are_enforced(name, good, bad):
    parser = our_parser({"type": "string", "format": name})
    assert [text for text in good + bad if accepts(parser, text)] == good


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_string_in_the_regex_format_compiles():
    parser, draw = our_parser({"type": "string", "format": "regex"}), random.Random(0)
    texts = {
        "".join(draw.choices(r"()[]{}^$*?|\-,ab12", k=draw.randint(1, 6))) for _ in range(3000)
    }
    assert len([re.compile(text) for text in texts if accepts(parser, text)]) > 200


def test_a_name_that_repeats_in_a_wide_object_cannot_make_up_its_minimum():
    wide = record([], **{f"p{i}": INTEGER for i in range(500)})
    assert accepts(our_parser(wide), {"p499": 1, "p3": 2})
    with pytest.raises(GuideError, match="'minProperties' of more than one"):
        our_parser({"allOf": [wide, {"minProperties": 2}]})


def test_an_extra_key_cannot_respell_a_listed_one():
    parser = our_parser({"properties": {"a": INTEGER}})
    assert parser.validate_tokens(list(text := b'{"a":1,"b":"x\\n"}')) == len(text)
    assert parser.validate_tokens(list(text := b'{"a":1,"\\u0061":"x"}')) < len(text)


@pytest.mark.parametrize("schema", [{"const": "\x01"}, {**STRING, "pattern": r"^\x01$"}])
def test_a_control_character_that_the_schema_spells_can_be_written(schema):
    assert accepts(our_parser(schema), "\x01")
