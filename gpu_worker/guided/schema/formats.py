"""The string formats that the specification defines. Any other `format` is an annotation.

Each pattern matches only valid strings, and all of those in common use.
"""

import string

from gpu_worker.guided.schema.keywords import Schema

_BUILT_IN = {
    *("date-time", "date", "time", "duration", "email"),
    *("hostname", "ipv4", "ipv6", "uri", "uuid"),
}
_IN_ASCII = {"idn-email": "email", "idn-hostname": "hostname"}
_PERCENT = "%[0-9A-Fa-f]{2}"
_POINTER = "(/([^/~]|~[01])*)*"
_MAX_REGEX_GROUP_DEPTH = 3


def _uri(more_characters: str, may_be_relative: bool) -> str:
    """Follows RFC 3986, without IPv6 addresses as hosts."""

    def character(punctuation: str) -> str:
        return f"([A-Za-z0-9._~!$&'()*+,;={punctuation}{more_characters}-]|{_PERCENT})"

    segments = f"(/{character(':@')}*)*"
    authority = f"//({character(':')}*@)?{character('')}*(:[0-9]*)?{segments}"
    rooted = f"{authority}|/({character(':@')}+{segments})?"
    form = f"[A-Za-z][A-Za-z0-9+.-]*:({rooted}|{character(':@')}+{segments})?"
    if may_be_relative:
        form = f"({form}|{rooted}|{character('@')}+{segments})?"
    return rf"{form}(\?{character(':@/?')}*)?(#{character(':@/?')}*)?"


def _uri_template() -> str:
    name = r"[A-Za-z0-9_]+(\.[A-Za-z0-9_]+)*(:[1-9][0-9]{0,2}|\*)?"
    return rf"([!#$&(-;=?-\[\]_a-z~]|{_PERCENT}|\{{[+#./;?&]?{name}(,{name})*\}})*"


def _regex() -> str:
    """Matches the regular expressions that JavaScript and Python both accept, up to a depth."""
    escape = r"\\[dDwWsSfnrtv^$.|?*+()\[\]{}\\/]"
    alphabets = string.digits, string.ascii_lowercase, string.ascii_uppercase
    ranges = "|".join(f"{low}-[{low}-{it[-1]}]" for it in alphabets for low in it)
    members = rf"\[(\^([^\\\[\]-]|{escape}|\\-|{ranges})|[^\\\[\]^-]|{escape}|\\-|{ranges})"
    members += rf"([^\\\[\]-]|{escape}|\\-|{ranges})*-?\]"
    counts = "|".join(f"{low},[{low}-9]" for low in string.digits)
    counts += "|[0-9]{1,4},?|[0-9],[1-9][0-9]{1,3}|[0-9]{2},[1-9][0-9]{2,3}"
    repeat = rf"(([*+?]|\{{({counts})\}})\??)?"
    flat = rf"([^\\^$|?*+()\[\]{{}}]|{escape}|{members}){repeat}|[$^|]|\\[bB]"
    pattern = f"({flat})*"
    for _ in range(_MAX_REGEX_GROUP_DEPTH):
        pattern = rf"({flat}|\((\?:)?{pattern}\){repeat}|\(\?[=!]({flat})*\))*"
    return pattern


_PATTERNS = {
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "uri-reference": _uri("", may_be_relative=True),
    "iri": _uri("\u00a0-\ud7ff", may_be_relative=False),
    "iri-reference": _uri("\u00a0-\ud7ff", may_be_relative=True),
    "uri-template": _uri_template(),
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(0|[1-9][0-9]*)(#|{_POINTER})",
    "regex": _regex(),
}
_MONTH_AND_DAY = (
    "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
)
_LEAP = "(0[48]|[2468][048]|[13579][26])"
_DATE = f"([1-9][0-9]{{3}}-{_MONTH_AND_DAY}|([1-9][0-9]{_LEAP}|{_LEAP}00)-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,48}[A-Za-z0-9])?"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEXTETS = "[0-9a-fA-F]{1,4}(:[0-9a-fA-F]{1,4})"
_SPAN = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
# llguidance knows these formats only inside JSON strings.
_RAW_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": (
        f"P(([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_SPAN})?|{_SPAN}|[0-9]+W)"
    ),
    "email": rf"[A-Za-z0-9_'+-]+(\.[A-Za-z0-9_'+-]+)*@{_LABEL}(\.{_LABEL}){{1,4}}",
    "hostname": rf"{_LABEL}(\.{_LABEL}){{0,3}}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"{_HEXTETS}{{7}}|({_HEXTETS}{{0,3}})?::({_HEXTETS}{{0,2}})?",
    "uri": _uri("", may_be_relative=False),
    "uuid": _PATTERNS["uuid"],
}


def raw_format_pattern(name: str | None) -> str | None:
    """Returns a pattern for a format that `format_constraint` has left to llguidance."""
    return name and f"^({_RAW_PATTERNS[name]})$"


def format_constraint(name: object) -> Schema:
    """Returns the schema that enforces a format, which is empty for an annotation."""
    if (own := _IN_ASCII.get(str(name), str(name))) in _BUILT_IN:
        return {"format": own}
    return {"pattern": pattern} if (pattern := format_pattern(name)) else {}


def format_pattern(name: object) -> str | None:
    return f"^({pattern})$" if (pattern := _PATTERNS.get(str(name))) else None
