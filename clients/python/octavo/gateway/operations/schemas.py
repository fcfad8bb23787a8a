"""The base of the objects in request bodies. The scheduler checks the ranges of their values."""

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, Field

_MAX_ITEMS = 4096

T = TypeVar("T")

Json = dict[str, Any]
Int32 = Annotated[int, Field(ge=-(1 << 31), lt=1 << 31)]
Items = Annotated[list[T], Field(fail_fast=True, max_length=_MAX_ITEMS)]
# One string stands for a list of one.
Strings = Annotated[Items[str], BeforeValidator(lambda it: [it] if isinstance(it, str) else it)]
# This marks a union of bodies whose member is chosen by the field `type`. An object without one
# gets the first member, if that has a default type.
BY_TYPE = Field(discriminator="type")
ToolName = Annotated[str, Field(min_length=1, max_length=256)]


class Body(BaseModel):
    """An object in a request. Make one with `validation.validate`."""

    # This is the object's key in ANSWER_CHANGING_FIELDS.
    kind: ClassVar[str] = "other"
    # Whether a client may send the object as a string of JSON.
    may_be_text: ClassVar[bool] = False


def _text_as_parts(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise ValueError("must be a string or a list")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


# This marks a list of parts, for which a string stands for one part of the type text.
OR_TEXT = BeforeValidator(_text_as_parts)
