"""`--where`: which targets may be recommended, by their own columns. A condition is parsed, and never run as code."""

import operator
import re
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from graphmill.features.cells import Cells
from graphmill.features.tables import Table
from graphmill.kernels.cpu.jit import Array
from graphmill.sources.durations import parse_time
from graphmill.support.errors import InputError, suggest

MAX_CONDITIONS, MAX_LENGTH = 32, 1000

_FORM = re.compile(r"([^=!<>]+)(==?|!=|<>|<=|>=|<|>)(.*)", re.DOTALL)
_PARTS = re.compile("[|;,]")
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


def matching(table: Table, conditions: Iterable[str], flag: str = "--where") -> Array:
    """A mask of the rows that meet all. A blank meets none."""
    mask = np.ones(table.count, bool)
    for count, condition in enumerate(conditions, 1):
        if count > MAX_CONDITIONS or len(condition) > MAX_LENGTH:
            raise InputError(f"{flag}: takes {MAX_CONDITIONS} conditions of {MAX_LENGTH:,} characters. Give fewer.")
        mask &= _meets(table, condition, f"{flag} {condition[:80]!r}")
    return mask


def _meets(table: Table, condition: str, what: str) -> Array:
    if not (parts := _FORM.fullmatch(condition)):
        raise InputError(f"{what}: is no condition. Write one such as category=books,films or stock>0.")
    name, sign, wanted = _bare(parts[1]), parts[2], parts[3]
    columns = {own: cells for own, cells in table.columns.items() if cells.kind in ("number", "date", "category")}
    if (name := _spelled_as(name, columns) or name) not in columns:
        remedy = suggest(name[:80], columns) if columns else "Import them with a table, or list them as candidates."
        raise InputError(f"{what}: the nodes {table.name!r} have no column {name[:80]!r} to filter by. {remedy}")
    cells = columns[name]
    values = (cells.as_written or cells.read)(np.arange(table.count))
    if cells.kind == "category":
        if sign in _ORDERS:
            raise InputError(f"{what}: {name!r} holds categories, which have no order. Use = or !=.")
        filled = np.isin(values, [at for at, level in enumerate(cells.levels()) if level.strip()])
        found = np.isin(values, _levels(cells.levels(), wanted, what if sign.startswith("=") else None))
    elif sign in _ORDERS:
        number = _number(cells, _bare(wanted), what)
        return np.asarray(_ORDERS[sign](np.where(_equal(values, number), number, values), number))
    else:
        filled, found = ~np.isnan(values), np.zeros(len(values), bool)
        for one in set(wanted.split(",")):
            found |= _equal(values, _number(cells, _bare(one), what))
    return np.asarray(found if sign.startswith("=") else filled & ~found)


def _equal(values: Array, number: float) -> Array:
    """A store may keep 9.99 as float32."""
    narrow = float(np.float32(number)) if abs(number) < 2**24 else number
    return np.asarray((np.abs(values - number) <= 1e-15 * abs(number)) | (values == narrow))


def _levels(levels: list[str], wanted: str, what: str | None) -> list[int]:
    """Those that are one of the listed values, or hold one, as `crime|drama` does. With `what`, each must be found."""
    holding = defaultdict[str, list[int]](list)
    for at, level in enumerate(levels):
        for part in {level, *_PARTS.split(level)}:
            holding[part.strip().casefold()].append(at)
    listed = [
        *map(_bare, [wanted] if _bare(wanted).casefold() in holding else wanted.split(","))
    ]  # It may hold a comma.
    if what and (lacking := [one for one in listed if one.casefold() not in holding]):
        raise InputError(f"{what}: no row has the value {lacking[0][:80]!r}. {suggest(lacking[0][:80], levels)}")
    return [at for one in listed for at in holding[one.casefold()]]


def _number(cells: Cells, text: str, what: str) -> float:
    if cells.kind == "date":
        return parse_time(text, f"{what}:", True)
    try:
        return _TRUTHS[text.lower()] if text.lower() in _TRUTHS else float(text)
    except ValueError:
        raise InputError(f"{what}: the column holds numbers, and {text[:80]!r} is none. Give one.") from None


def _spelled_as(text: str, names: Iterable[str]) -> str | None:
    """In another case too, if that leaves no doubt."""
    alike = [name for name in names if name.casefold() == text.casefold()]
    return text if text in alike else alike[0] if len(alike) == 1 else None


def _bare(text: str) -> str:
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] in "'\"" else text
