"""Repairing the JSON that Kineto writes by hand: it has put names and paths between quotes without escaping them,
and printed numbers as `inf`, `N/A` or nothing at all.

A string is taken to end at the first quote after which the object goes on. If that would swallow a key, the closing
quote may be what is missing, so the text is left for the parser to refuse.
"""

import re

_KEY = r'"[\w ()/.%#-]{1,100}"\s*:\s*'
_EVENT_KEY = r'"(?:ph|cat|name|pid|tid|ts|dur|args|id|s|bp)"\s*:'
_ESCAPE = r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})'
_VALID = rf'[^"\\]*(?:{_ESCAPE}[^"\\]*)*"'  # the rest of a string, after its opening quote
_OBJECT_ENDS = rf"\s*}}\s*(?:,\s*(?:{{|{_KEY})|[}}\]]|$)"
_BROKEN = rf'"(?!{_VALID}\s*(?:,\s*"{_VALID}\s*:|}}))'

# An event's name may hold a dictionary's text, and only an event's own key can follow it.
_FAULT = re.compile(
    rf'(?P<name_key>"name"\s*:\s*){_BROKEN}(?P<name>(?:(?!{_EVENT_KEY}).)*?)"(?=\s*,\s*{_EVENT_KEY}|{_OBJECT_ENDS})'
    rf'|(?P<key>{_KEY})(?:{_BROKEN}(?P<text>(?:(?!"\s*:).)*?)"(?=\s*,\s*{_KEY}|{_OBJECT_ENDS})'
    r"|(?:-?inf|-?nan(?:\(ind\))?|N/A)?(?=\s*[,}]))",
    re.DOTALL,
)


def repair(text: str) -> tuple[str, str]:
    """The text with every line where it was, and a notice of what was changed, if anything."""
    places: list[int] = []

    def repaired(found: re.Match[str]) -> str:
        places.append(found.start())
        key, value = (found["name_key"], found["name"]) if found["name_key"] else (found["key"], found["text"])
        return key + ("null" if value is None else '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"')

    result = _FAULT.sub(repaired, text)
    if not places:
        return text, ""
    line = text.count("\n", 0, places[0]) + 1
    which = (
        "1 value is not valid JSON," if len(places) == 1 else f"{len(places):,} values are not valid JSON, the first"
    )
    return result, f"{which} on line {line}"
