"""Guides for tests. Each good schema is bounded, so that even a random model finishes it."""


def record(required=None, **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties) if required is None else required,
        "additionalProperties": False,
    }


def array(items, low, high):
    return {"type": "array", "items": items, "minItems": low, "maxItems": high}


WORD = {"type": "string", "maxLength": 8}
COUNT = {"type": "integer", "minimum": 0, "maximum": 999}
FLAG = {"type": "boolean"}

SCHEMAS = {
    "two fields": record(name=WORD, age=COUNT),
    "optional fields": record(["b"], a=FLAG, b=COUNT, c=WORD),
    "nested": record(a=record(b=record(c=array(FLAG, 1, 2)))),
    "awkward keys": record(**{'é "q"\\': FLAG, "": COUNT, "format": {"const": "😀\n"}}),
    "string length": {"type": "string", "minLength": 5, "maxLength": 12},
    "pattern": {"type": "string", "pattern": r"^[A-Z]{2}-\d{3}(/[a-f]{1,2})?$"},
    "date and address": record(
        day={"type": "string", "format": "date", "pattern": "^2"},
        host={"type": "string", "format": "ipv4"},
    ),
    "uuid": {"type": "string", "format": "uuid"},
    "negative range": {"type": "integer", "exclusiveMinimum": -250, "exclusiveMaximum": -17},
    "multiple": {"type": "integer", "minimum": 10, "maximum": 500, "multipleOf": 7},
    "fraction": {"type": "number", "minimum": -2, "maximum": 2, "multipleOf": 0.25},
    "mixed enum": {"enum": ["red", 1.5, None, True, [1, 2], {"k": "v"}]},
    "several types": array({"type": ["string", "null", "boolean"], "maxLength": 3}, 2, 4),
    "matrix": array(array(COUNT, 2, 2), 1, 3),
    "tuple": {"type": "array", "prefixItems": [WORD, COUNT, FLAG], "items": False, "minItems": 3},
    "draft 7 tuple": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "array",
        "items": [FLAG, COUNT],
        "additionalItems": False,
    },
    "map": {
        "type": "object",
        "patternProperties": {"^k[0-9]$": FLAG},
        "additionalProperties": False,
        "minProperties": 1,
        "maxProperties": 3,
    },
    "tagged union": {
        "oneOf": [record(kind={"const": "cat"}, lives=COUNT), record(kind={"const": "dog"})]
    },
    "intersection": {"allOf": [COUNT, {"anyOf": [{"maximum": 9}, {"minimum": 990}]}]},
    "references": {
        "$defs": {"point": record(x=COUNT, y=COUNT)},
        **record(start={"$ref": "#/$defs/point"}, end={"$ref": "#/$defs/point"}),
    },
}

# Each is an option, its value, and what the error must say.
BAD_GUIDES = [
    ("json_schema", '{"type": "banana"}', "banana"),
    ("json_schema", '{"$ref": "#/$defs/missing"}', "missing"),
    ("json_schema", '{"enum": []}', "Unsatisfiable"),
    ("regex", "(", "unclosed group"),
]
HUGE_ENUM = {"enum": [f"v{7919 * i}" for i in range(50_000)]}


def endless_schema(number):
    """llguidance compares every pair of patterns, which takes it minutes for this many."""
    return {"patternProperties": {f"^k{number}_{i}$": {} for i in range(5000)}}


def reference_chain(length, link):
    """Shallow as JSON, but as deep as `length` to a compiler. `link` wraps each reference."""
    links = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$defs": links | {f"d{length}": {"type": "object"}}, "$ref": "#/$defs/d0"}
