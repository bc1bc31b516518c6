"""The readers advise the flags of `graphmill import`. A stream has keys of `data` in their place."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from graphmill.stream.config import DataConfig
from graphmill.support.errors import InputError

_VALUES = r"\d+|cp1252|[hrt]{3}|edges|nodes|triples|features|classes|numbers|point|comma|ids|comments"
_FLAG = re.compile(rf"(?<![^ (])--(no-)?([a-z-]+)(?: ({_VALUES})\b|=('[^']*'))?")

log = logging.getLogger("graphmill")


@contextmanager
def in_config_words() -> Iterator[None]:
    """For this thread's notices, and for the error that ends the block."""
    thread = threading.get_ident()

    def reword(record: logging.LogRecord) -> bool:
        if record.thread == thread:
            record.msg, record.args = _FLAG.sub(_as_key, record.getMessage()), None
        return True

    log.addFilter(reword)
    try:
        yield
    except InputError as error:
        raise type(error)(_FLAG.sub(_as_key, str(error))) from None
    finally:
        log.removeFilter(reword)


def _as_key(flag: re.Match[str]) -> str:
    key = flag[2].replace("-", "_")
    if key in ("edges", "triples"):
        return f"`data.kind: {key}`"
    if key not in DataConfig.__struct_fields__:
        return flag[0]
    value = ("false" if flag[1] else "true") if key == "header" else flag[3] or flag[4]
    return f"`data.{key}: {value}`" if value else f"`data.{key}`"
