"""Writes a schema, or any part of one, as a rule of a Lark grammar."""

import json
import re
from typing import Any

from gpu_worker.guided.schema.keywords import Schema
from gpu_worker.guided.schema.translation import translate

_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_CONTROL_ESCAPE = re.compile(r"\\(u00|x)([01]|7[fF])|\\x\{0*1?[0-9a-fA-F]\}")
_ROOT = "root"


def json_rule(translated: Schema) -> str:
    options = _OPTIONS
    # With a \u escape, an extra key could respell a listed one and so evade its schema. Only
    # control characters need such escapes, so they stay only if the schema spells one.
    if not _CONTROL_ESCAPE.search(json.dumps(translated, ensure_ascii=False)):
        options = options | {"json_allowed_escapes": 'nrbtf\\"'}
    return "%json " + json.dumps(translated | {"x-guidance": options})


class EmbeddedSchema:
    """A translated schema whose references still hold when a part is taken out or wrapped."""

    def __init__(self, schema: Any) -> None:
        self.root = translate(schema, root_pointer=f"#/$defs/{_ROOT}")
        self._definitions: dict[str, Schema | bool] = self.root.pop("$defs") | {_ROOT: self.root}

    def target(self, reference: str) -> Schema | bool:
        return self._definitions[reference.rpartition("/")[2]]

    def rule(self, part: Schema) -> str:
        has_references = '"$ref"' in json.dumps(part)
        return json_rule(part | {"$defs": self._definitions} if has_references else part)
