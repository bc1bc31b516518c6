"""What the fuzzers found, each with its right answer."""

import argparse

import pytest

import graphmill as gm
from graphmill.cli.command import size
from graphmill.ingest.label_rules import NUMBER
from graphmill.ingest.options import Options
from graphmill.ingest.tables import open_table
from graphmill.ingest.workspace import Workspace
from tests.fuzz.parsers import CONFIG, PARSERS, saved


def first_rows(folder, text):
    sample = open_table(saved(folder, text.encode()), "edges", Options(), Workspace()).sample
    return [*zip(*(column.to_pylist() for column in sample.columns.values()), strict=True)]


@pytest.mark.parametrize("name", PARSERS)
def test_the_fuzzer_starts_from_sound_input(name, tmp_path):
    parse, samples = PARSERS[name]
    parse(samples[0], tmp_path)


@pytest.mark.parametrize("text", ["9" * 5000, "9" * 19 + "T", "0.1"])
def test_a_size_beyond_reason_is_refused(text):
    with pytest.raises(argparse.ArgumentTypeError, match="is not a size"):
        size(text)


@pytest.mark.parametrize("escape", ["\\ud800", "\\0"])
def test_an_escape_in_a_config_must_stand_for_a_character(tmp_path, escape):
    with pytest.raises(gm.InputError, match="line 1, out: has an escape"):
        PARSERS["stream_config"][0](CONFIG.replace("published", f'"{escape}"').encode(), tmp_path)


@pytest.mark.parametrize("name, text", [("lists_of_ids", "a\na\u0301\n"), ("queries", "a\u0301\tr\t?\n")])
def test_an_unknown_id_shows_accents_that_are_characters_of_their_own(tmp_path, name, text):
    with pytest.raises(gm.InputError, match=r"'a\\u0301' \(not in Unicode's usual form"):
        PARSERS[name][0](text.encode(), tmp_path)


def test_a_last_row_without_a_line_break_is_among_the_first_rows(tmp_path):
    assert first_rows(tmp_path, "src,dst\na,b\nc,d") == [("a", "b"), ("c", "d")]


def test_files_that_were_joined_may_each_have_a_byte_order_mark(tmp_path):
    assert first_rows(tmp_path, "\ufeffsrc,dst\na,b\n\ufeffsrc,dst\nc,d\n") == [("a", "b"), ("c", "d")]


@pytest.mark.parametrize("mark", ["é", '"'])
def test_only_a_character_that_can_separate_is_taken_as_announced(tmp_path, mark):
    assert first_rows(tmp_path, f"sep={mark}\nsrc,dst\n1,2\n2,3\n") == [("1", "2"), ("2", "3")]


@pytest.mark.parametrize("last", ["c,d", '"c", d'])
def test_long_runs_of_blanks_and_digits_are_read_in_one_pass(tmp_path, last):
    """In quadratic time, these would take hours."""
    gap = " " * 300_000
    assert first_rows(tmp_path, f"src,dst\n{gap}a{gap}b{gap},{gap}b\n{last}\n")[0] == (f"a{gap}b", "b")
    assert not NUMBER.fullmatch("9" * 1_000_000 + "x")
