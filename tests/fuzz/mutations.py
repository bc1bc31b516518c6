"""Ways to spoil a sound input. Each takes a `random.Random`, which Hypothesis supplies."""

import json

TOKENS = [
    *(bytes([byte]) for byte in b"\n\r\t ,;|\"'#%=:-.0/[]{}&*!?\\\0\xff"),
    *(b"\r\n", b'""', b'"\n"', b"\n\n", b"\nTotal,", b"\xef\xbb\xbf", b"\xff\xfe", b"\x1f\x8b", b"sep=;\n"),
    *(text.encode() for text in ("é", "²", "٣", "\x85", "\N{NO-BREAK SPACE}", "\N{LINE SEPARATOR}", "\\ud800")),
    *(b"nan", b"inf", b"null", b"true", b"-1", b"1e999", b"1,5", b"9" * 19, b"9" * 5000, b"0000-00-00", b"9999-12-31"),
    *(b"+23:59", b"!!int ", b"!!binary ", b"&a ", b"*a", b"<<: ", b"? ", b"[" * 40),
]
VALUES = [
    None,
    True,
    "",
    "x",
    "..",
    "\0",
    "\ud800",
    -1,
    0,
    1,
    0.5,
    2**31,
    2**63,
    -(2**70),
    1e300,
    [],
    {},
    [[1]],
    {"x": 1},
]


def spoil_bytes(content, rng):
    for _ in range(rng.randint(1, 4)):
        start = rng.randint(0, len(content))
        stop = rng.choice([start, start, start + 1, start + 1, start + rng.randint(0, 30), len(content)])
        other = rng.randint(0, len(content))
        new = rng.choice([b"", rng.choice(TOKENS), rng.choice(TOKENS), content[other : other + rng.randint(1, 40)]])
        content = content[:start] + new + content[stop:]
    return content


def spoil_value(tree, rng):
    """A copy of a JSON value, in which one part is another value or is gone."""
    holder = [json.loads(json.dumps(tree))]
    node, key = rng.choice(list(_places(holder)))
    if node is not holder and rng.random() < 0.15:
        del node[key]
    else:
        node[key] = rng.choice(VALUES)
    return holder[0]


def spoil(content, rng):
    """JSON, or a line of it, mostly stays JSON, so that the fault gets past the syntax."""
    lines = [content] if content.startswith((b"{\n", b"[")) else content.splitlines() or [b""]
    at = rng.randrange(len(lines))
    try:
        tree = json.loads(lines[at])
    except ValueError:
        return spoil_bytes(content, rng)
    lines[at] = json.dumps(spoil_value(tree, rng)).encode()
    return b"\n".join([*lines, b""]) if rng.random() < 0.7 else spoil_bytes(content, rng)


def _places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _places(node[key])
