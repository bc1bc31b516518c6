"""Turtle and RDF's other syntaxes, streamed through Oxigraph, as a table of subject, predicate and object."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from graphmill.ingest.formats.rdf_limits import within_limits
from graphmill.ingest.formats.text import read_pieces
from graphmill.ingest.tables.table import RowBatch, TableReader
from graphmill.ingest.workspace import Workspace
from graphmill.support.errors import InputError

SYNTAXES = {"Turtle": "TURTLE", "TriG": "TRIG", "N3": "N3", "RDF/XML": "RDF_XML", "JSON-LD": "JSON_LD"}

_SAMPLE_ROWS, _ROW_BYTES = 1000, 256
_RANDOM_NAME = re.compile("[0-9a-f]{24,32}")  # what Oxigraph calls a blank node that the file does not name


class RdfTable(TableReader):
    """Names are IRIs in full. A literal is no entity, so its statement is left out, and counted in `literals`."""

    def __init__(self, path: Path, syntax: str, encoding: str | None, workspace: Workspace) -> None:
        super().__init__(path, ["subject", "predicate", "object"], workspace)
        self._syntax, self._encoding = syntax, encoding
        self.literals = 0

    def _sample(self) -> RowBatch | None:
        return next(self._batches(_SAMPLE_ROWS), None)

    def _pieces(self, columns: Sequence[int]) -> Iterator[Callable[[], RowBatch]]:
        for batch in self._batches(self._workspace.rows_per_piece(_ROW_BYTES)):
            yield partial(RowBatch, self, batch.columns, batch.place)

    def _batches(self, size: int) -> Iterator[RowBatch]:
        triples = self._triples()
        while rows := list(islice(triples, size)):
            columns = {at: pa.array(names, pa.string()) for at, names in enumerate(zip(*rows, strict=True))}
            yield RowBatch(self, columns, partial(self._place, rows))

    def _place(self, rows: list[tuple[str, str, str]], row: int) -> str:
        return f"{self.path}, the statement {' '.join(rows[row])[:300]!r}"

    def _triples(self) -> Iterator[tuple[str, str, str]]:
        try:
            import pyoxigraph as rdf
        except ModuleNotFoundError:
            raise InputError(
                f"{self.path}: is {self._syntax}, which needs a parser. Run `pip install 'graphmill[rdf]'`, "
                "or convert the file to N-Triples."
            ) from None
        unnamed: dict[str, str] = {}
        stem = self.path.name.partition(".")[0]

        def name(term: Any) -> str:
            """Unnamed nodes are numbered, so that each import gives the same store, and no two files share one."""
            if isinstance(term, rdf.NamedNode):
                return term.value
            if _RANDOM_NAME.fullmatch(term.value):
                return unnamed.setdefault(term.value, f"_:{stem}#{len(unnamed) + 1}")
            return f"_:{term.value}"

        self.literals, entities = 0, (rdf.NamedNode, rdf.BlankNode)
        pieces = read_pieces(self.path, self._encoding, 1 << 16)
        file = io.BufferedReader(_PieceFile(within_limits(self.path, self._syntax, pieces)))
        try:
            for subject, predicate, value, graph in rdf.parse(
                file, getattr(rdf.RdfFormat, SYNTAXES[self._syntax]), lenient=True
            ):
                if self._syntax == "N3" and isinstance(graph, rdf.BlankNode):  # A formula quotes, and asserts nothing.
                    continue
                if isinstance(value, entities):
                    yield name(subject), predicate.value, name(value)
                else:
                    self.literals += 1
        except SyntaxError as error:
            place = f", line {error.lineno}" if error.lineno else ""
            cause = re.sub(r"^Parser error (at|between) .*?: ", "", error.msg)[:300]
            raise InputError(f"{self.path}{place}: cannot be read as {self._syntax} ({cause}). Correct it.") from None


class _PieceFile(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._rest = filter(None, pieces), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._pieces, b""))
        size = min(len(rest), len(buffer))
        buffer[:size], self._rest = rest[:size], rest[size:]
        return size
