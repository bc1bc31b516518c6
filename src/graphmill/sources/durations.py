"""Lengths of time and moments as users write them. Inside, they are float64, and dates are microseconds since 1970."""

import re

import numpy as np

from graphmill.ingest.dates import as_floats, parse_moment
from graphmill.support.errors import InputError

SECOND = 1e6
DAY = 86_400 * SECOND
_UNITS = {"s": SECOND, "m": 60 * SECOND, "h": 3600 * SECOND, "d": DAY, "w": 7 * DAY, "y": 365 * DAY}
_WORDS = {"sec": "s", "second": "s", "min": "m", "minute": "m", "hr": "h", "hour": "h", "day": "d", "week": "w"}
_WORDS |= {"year": "y"}


def parse_duration(text: object, flag: str, dated: bool) -> float:
    """Where times are numbers, so is a length of time. With a unit, those numbers are taken as seconds."""
    match = re.fullmatch(r"\s*(\d{1,18}(?:\.\d+)?)\s*([a-zA-Z]*)\s*", str(text))
    word = match[2].lower() if match and match[2] != "M" else "?"  # A capital M may stand for months.
    unit = _UNITS.get(_WORDS.get(word.removesuffix("s"), word))
    if not match or (word and not unit) or (dated and not word and float(match[1])):
        raise InputError(f"{flag} {text}: is no length of time. Give a number and s, m, h, d, w or y, such as 30d.")
    return float(match[1]) * ((unit if dated else unit / SECOND) if unit else 1)


def budget_seconds(text: str) -> float:
    """A bare number is seconds."""
    seconds = parse_duration(f"{text}s" if str(text).replace(".", "").isdigit() else text, "--budget", True) / SECOND
    if seconds < 1:
        raise InputError(f"--budget {text}: is less than a second. Give more, such as 5m.")
    return seconds


def format_duration(length: float, dated: bool) -> str:
    if not dated:
        return f"{length:.10g}"
    unit = next((unit for unit in "dhm" if length >= _UNITS[unit] and not length % _UNITS[unit]), None)
    unit = unit or next((unit for unit in "dhm" if length >= _UNITS[unit]), "s")
    return f"{round(length / _UNITS[unit], 3):g}{unit}"


def parse_time(text: object, flag: str, dated: bool) -> float:
    moment = parse_moment(str(text).strip())
    if moment is None or isinstance(moment, np.datetime64) != dated or not np.isfinite(moment):
        wanted = "a date, such as 2024-12-31 or 2024-12-31T18:00" if dated else "a number"
        raise InputError(f"{flag} {str(text)[:80]}: is not a time like the store's. Give {wanted}.")
    return float(as_floats(moment))


def format_time(time: float, dated: bool) -> str:
    if not dated:
        return f"{time:.15g}"
    return str(np.datetime_as_string(np.datetime64(int(time), "us"), "s" if time % DAY else "D")).replace("T", " ")
