"""CSV and its kin. Arrow parses a block of lines at a time, and every field stays text until its use is known."""

import csv
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from graphmill.ingest.options import Options
from graphmill.ingest.tables import headings, wide
from graphmill.ingest.tables.dialect import (
    COLONS,
    FENCE,
    HASH_LINE,
    SPACE,
    UNIT_SEPARATOR,
    Dialect,
    HeaderTest,
    Row,
    sniff,
    split_rows,
)
from graphmill.ingest.tables.streams import MAX_LINE_BYTES, decode, read_lines
from graphmill.ingest.tables.table import Declared, RowBatch, TableReader
from graphmill.ingest.tables.totals import is_total, names_total
from graphmill.ingest.workspace import Workspace, log
from graphmill.support.errors import InputError
from graphmill.support.spreadsheets import MAY_BE_ESCAPED, has_bare_formula, unescape

MAX_COLUMNS = 100_000

_SAMPLE_BYTES = 256 << 10
_LONGEST_TOTAL = 1 << 20
_SAMPLE_LINES = 20  # At least, however long they are.


class TextTable(TableReader):
    def __init__(
        self, path: Path, role: str | None, options: Options, workspace: Workspace, is_header: HeaderTest | None = None
    ) -> None:
        """Without a `role`, the file is part of a layout: it has commas and no header, and every row counts."""
        self.path, self._bare, self._options = path, role is None, options
        self._ends_in_total: bool | None = None
        self._struck_out = False
        self._escaped: bool | None = None
        self._deciding = threading.Lock()
        head = b""
        for block in self._lines(_SAMPLE_BYTES):
            head += block
            if len(re.findall(rb"(?m)^[^#%\n]", head)) >= _SAMPLE_LINES or len(head) > MAX_LINE_BYTES // 8:
                break
        text = decode(head, path, 1)
        if role is None:
            dialect = Dialect(",", True, text.lstrip().partition("\n")[0].count(",") + 1 if text.strip() else 0)
        else:
            dialect = sniff(text, role, options, is_header or partial(headings.is_header, role, options))
        if dialect.width > MAX_COLUMNS:
            raise InputError(f"{path}: has {dialect.width:,} columns, and the limit is {MAX_COLUMNS:,}. Use .npy.")
        names, declared = dialect.header or [], Declared()
        if names and headings.is_typed(names):
            names, declared = headings.without_types(names)
        if 0 < len(names) < dialect.width:
            log.info(f"{path}: the header names the first {len(names)} of {dialect.width:,} columns")
        names = [*names, *(str(column + 1) for column in range(len(names), dialect.width))]
        super().__init__(path, names, workspace, named=dialect.header is not None)
        self.dialect, self.declared, self.count, self.delimiter = dialect, declared, dialect.count, dialect.delimiter
        self.decimal = "point" if self._bare else options.decimal
        if self.named and MAY_BE_ESCAPED.search("\n".join(names).encode()):
            self.names = self._restored(pa.array(names)).to_pylist()
        if dialect.titles:
            log.info(
                f"{self._at(dialect.skip_lines - dialect.units)}: is the header, and what stands above is passed over"
            )
        if dialect.units:
            log.info(f"{self._at(dialect.skip_lines)}: holds the columns' units, it seems, and is passed over")
        self.may_have_header = dialect.starts_with_words and is_header is None
        if self.may_have_header:
            log.info(f"{path}: has no header row, it seems. If its first row names the columns, add --header {role}")

    def _lines(self, size: int) -> Iterator[bytes]:
        return read_lines(self.path, self._options.encoding, size)

    def _at(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def _sample(self) -> RowBatch | None:
        batch = next(filter(len, self._batches(_joined(self._without_total(self._blocks(_SAMPLE_BYTES))))), None)
        return batch and RowBatch(self, batch.by_column(), batch.place)

    def _batches(self, blocks: Iterable[tuple[bytes, int]]) -> Iterator[RowBatch]:
        return (self._parse(range(len(self.names)), *block) for block in blocks)

    def _pieces(self, columns: Sequence[int]) -> Iterator[Callable[[], RowBatch]]:
        for block, line in self._without_total(self._blocks(self._workspace.piece_bytes)):
            yield partial(self._parse, columns, block, line)

    def _without_total(self, blocks: Iterator[tuple[bytes, int]]) -> Iterator[tuple[bytes, int]]:
        """A block's last row is held back if it is called like a total, until it is known whether others follow."""
        dialect = self.dialect
        held: tuple[bytes, int, list[str]] | None = None
        for block, line in blocks:
            end = len(block.rstrip(b' \t\n"' + dialect.character.encode()))
            if held and end:
                yield held[:2]
                held = None
            start = block.rfind(b"\n", 0, end) + 1
            text = block[start : start + _LONGEST_TOTAL].partition(b"\n")[0].decode(errors="replace")
            named = self.named and end and names_total(text.partition(dialect.character)[0])
            if named and not (dialect.quoted and block.count(b'"', start) % 2) and "\0" not in text:
                cells = next(split_rows([text], dialect.delimiter, dialect.quoted)).cells
                held, block = (block[start:], line + block.count(b"\n", 0, start), cells), block[:start]
            if block:
                yield block, line
        if held and self._ends_in_total is None:
            whole = self._batches(self._blocks(self._workspace.piece_bytes))
            self._ends_in_total = len(held[2]) == dialect.width and is_total(held[2], whole)
            if self._ends_in_total:
                log.info(f"{self._at(held[1])}: is a row of totals, and is passed over")
        if held and not self._ends_in_total:
            yield held[:2]

    def _blocks(self, size: int) -> Iterator[tuple[bytes, int]]:
        """Whole rows, and the number of their first line."""
        line, skip, held = 1, self.dialect.skip_lines, b""
        for block in self._lines(size) if self.names else ():
            if skip:
                *skipped, block = block.split(b"\n", skip)
                line, skip = line + len(skipped), skip - len(skipped)
            if self.delimiter == COLONS:
                block = block.replace(COLONS.encode(), UNIT_SEPARATOR.encode())
            block, held = held + block, b""
            if self.dialect.quoted and b'"' in block and block.count(b'"') % 2:
                cut = _open_row(block, self.dialect, self._options.hash_rows)
                if len(block) - cut > MAX_LINE_BYTES // 8:
                    raise self._open_quote(line + block.count(b"\n", 0, cut))
                block, held = block[:cut], block[cut:]
            if block:
                yield block, line
                line += block.count(b"\n")
        if held:
            raise self._open_quote(line)

    def _parse(self, columns: Sequence[int], block: bytes, line: int) -> RowBatch:
        batch = self._parse_as_written(columns, block, line)
        if b"'" in block and MAY_BE_ESCAPED.search(block):
            batch.columns.update({column: self._restored(cells) for column, cells in batch.columns.items()})
        return batch

    def _restored(self, cells: pa.Array) -> pa.Array:
        """Without the apostrophes that keep formulas text. Only a file that has such a cell is read again to decide."""
        if (restored := unescape(cells)) is cells:
            return cells
        with self._deciding:
            if self._escaped is None:
                every, blocks = range(len(self.names)), self._blocks(self._workspace.piece_bytes)
                pieces = (self._parse_as_written(every, *block).columns.values() for block in blocks)
                self._escaped = not any(has_bare_formula(pa.concat_arrays([*piece])) for piece in pieces)
                if self._escaped:
                    log.info(f"{self.path}: cells such as '=1, which a spreadsheet keeps as text, lose that apostrophe")
        return restored if self._escaped else cells

    def _parse_as_written(self, columns: Sequence[int], block: bytes, line: int) -> RowBatch:
        dialect = self.dialect
        block = _tidy(self._without_comments(block, line), dialect)
        if b"\0" in block or not block.isascii():
            decode(block, self.path, line)

        def place(row: int) -> str:
            rows = (found for found in self._rows(block) if found.cells != dialect.header)
            return self._at(line + next(islice(rows, row, None), Row(0, 0, [])).line)

        if dialect.width > wide.WIDE:
            cells = wide.parse(block, dialect.character.encode(), dialect.quoted, dialect.width, columns)
            fillers = pa.array([] if self._bare else ["", *(dialect.header or [])[:1]], pa.string())
            if cells and not pc.any(pc.is_in(cells[0], fillers)).as_py():
                return RowBatch(self, cells, place)
        keys = [str(column) for column in range(dialect.width)]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(block),
                pyarrow.csv.ReadOptions(column_names=keys, use_threads=False, block_size=len(block) + 16),
                pyarrow.csv.ParseOptions(
                    delimiter=dialect.character,
                    quote_char='"' if dialect.quoted else False,
                    newlines_in_values=dialect.quoted and b'"' in block,
                    invalid_row_handler=lambda row: "skip" if _is_filler(row.text, dialect) else "error",
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string()), check_utf8=False),
            )
        except pa.ArrowInvalid as error:
            raise self._explain(block, line, str(error)) from None
        if dialect.quoted and b'"' in block and len(table) != block.count(b"\n"):
            self._check_quotes(block, line)
        table = table if self._bare else self._without_fillers(table)
        return RowBatch(self, {column: table.column(column).combine_chunks() for column in columns}, place)

    def _without_comments(self, block: bytes, line: int) -> bytes:
        """Each leaves its line empty. Among numbers, `#3,1` could be a row with an id or one that was struck out."""
        dialect, meaning = self.dialect, self._options.hash_rows
        if b"`" in block and not dialect.verbatim:
            block = re.sub(f"(?m)^{FENCE}\n\\Z".encode(), b"\n", block)
        if dialect.verbatim or b"#" not in block or not (block.startswith(b"#") or b"\n#" in block):
            return block

        def kept(match: re.Match[bytes]) -> bytes:
            text = match[0].decode(errors="replace")
            if match[0] == match["quoted"] or (meaning == "ids" and not re.match(dialect.comment, text)):
                return b"" if text == dialect.header_line else match[0]
            if meaning is None and 0 in dialect.numeric and text != dialect.header_line and dialect.could_be_row(text):
                where, first = self._at(line + block.count(b"\n", 0, match.start())), dialect.cells(text)[0]
                if dialect.commented:
                    if not self._struck_out:
                        log.warning(f"{where}: is taken as a comment, as are all rows that start so (see --hash-rows)")
                    self._struck_out = True
                    return b""
                raise InputError(
                    f"{where}: starts with {first[:80]!r}, which may be an id or make the row a comment. Quote an id, "
                    "and put a space after the # of a comment; or add --hash-rows ids or --hash-rows comments."
                )
            return b""

        quoted = _quoted_field(dialect) + b'"' if dialect.quoted and b'"' in block else b"(?!)"
        return re.sub(b"(?m)" + _comment(dialect, meaning) + b"|(?P<quoted>" + quoted + b")", kept, block)

    def _without_fillers(self, table: pa.Table) -> pa.Table:
        """Leave out rows of empty fields, and the header where files that were joined repeat it."""
        for filler in filter(None, [[""] * self.dialect.width, self.dialect.header]):
            same = pc.equal(table.column(0), filler[0])
            if pc.any(same).as_py():
                for column, text in zip(table.columns[1:], filler[1:], strict=False):
                    same = pc.and_(same, pc.equal(column, text))
                table = table.filter(pc.invert(same))
        return table

    def _rows(self, block: bytes) -> Iterator[Row]:
        dialect = self.dialect
        for row in split_rows(block.decode().split("\n"), dialect.delimiter, dialect.quoted):
            if len(row.cells) == dialect.width or not (row.cells[0].startswith("#") or row.cells == dialect.header):
                yield row

    def _check_quotes(self, block: bytes, line: int) -> None:
        """Arrow lets a stray quotation mark swallow the rows up to the next one."""
        end = 0
        try:
            for row in split_rows(block.decode().split("\n"), self.dialect.delimiter, True, strict=True):
                end = row.end
        except csv.Error:
            raise self._open_quote(line + end) from None

    def _open_quote(self, line: int) -> InputError:
        return InputError(
            f"{self._at(line)}: a quotation mark opens a field and is not closed at its end. "
            'Quote the whole field, and write a mark inside it as "".'
        )

    def _explain(self, block: bytes, line: int, cause: str) -> InputError:
        dialect = self.dialect
        for row in self._rows(block):
            if len(row.cells) != dialect.width:
                if row.end > row.line + 1:
                    self._check_quotes(block, line)
                between = "spaces" if dialect.delimiter == SPACE else repr(dialect.delimiter)
                others = "the header has" if len(dialect.header or ()) == dialect.width else "other rows have"
                return InputError(
                    f"{self._at(line + row.line)}: has {len(row.cells)} field{'s' * (len(row.cells) > 1)}, and "
                    f"{others} {dialect.width}. Give every row the same "
                    f"number, with {between} between them (--delimiter sets another), and quote a field that holds it."
                )
        return InputError(f"{self.path}, from line {line}: cannot be read: {cause[:200]}. Check its quotation marks.")


def _joined(blocks: Iterator[tuple[bytes, int]]) -> Iterator[tuple[bytes, int]]:
    """A last row may come as a block of its own. A small file's sample must have it all the same."""
    for block, line in blocks:
        while len(block) < _SAMPLE_BYTES // 2 and (following := next(blocks, None)):
            block += following[0]
        yield block, line


def _is_filler(text: str, dialect: Dialect) -> bool:
    return text.startswith("#") or text == dialect.header_line or not text.strip(f' \t"{dialect.character}')


def _quoted_field(dialect: Dialect) -> bytes:
    """A pattern for a quoted field up to, but without, its closing mark."""
    return rb"(?<![^\n \t" + re.escape(dialect.character.encode()) + rb'])"[^"]*(?:""[^"]*)*'


def _comment(dialect: Dialect, meaning: str | None) -> bytes:
    """A pattern for the lines that may be comments. A header that was behind a # is one where it is repeated."""
    if dialect.verbatim:
        return b"(?!)"
    start = HASH_LINE if meaning == "comments" or (meaning is None and 0 in dialect.numeric) else dialect.comment
    header = dialect.header_line or ""
    return (f"^{start}.*" + f"|^{re.escape(header)}$" * header.startswith("#")).encode()


def _open_row(block: bytes, dialect: Dialect, meaning: str | None) -> int:
    """Where the row starts that is left in the middle of a quoted field; the end of the block if there is none."""
    start = 0
    opening = rb"(?<![^\n" + re.escape(dialect.character.encode()) + rb'])"[^"]*(?:""[^"]*)*'
    for match in re.finditer(rb"(?m)" + _comment(dialect, meaning) + b"|" + opening + rb'(?:"|(\Z))|(\n)', block):
        if match[1] is not None:
            return start
        if match[2]:
            start = match.end()
    return len(block)


def _tidy(block: bytes, dialect: Dialect) -> bytes:
    """Remove padding and a database's nulls, and keep every line in its place. Clean blocks cost little."""
    delimiter = dialect.character.encode()

    def outside_quotes(pattern: bytes, replacement: bytes) -> bytes:
        if not (dialect.quoted and b'"' in block):
            return re.sub(b"(?m)" + pattern, replacement, block)
        either = b"(?m)(?:" + pattern + b")|(" + _quoted_field(dialect) + b'")'
        return re.sub(either, lambda match: match[1] or replacement, block)

    if delimiter == b" " and b"\t" in block:
        block = outside_quotes(rb"\t", b" ")
    pads = [pad for pad in (b" ", b"\t") if (pad != delimiter or pad == b" ") and pad in block]
    for pad in pads * len(pads):
        pairs = {pad + b"\n": b"\n", b"\n" + pad: b"\n", pad + delimiter: delimiter, delimiter + pad: delimiter}
        if not block.startswith(pad) and not any(pair in block for pair in pairs):
            continue
        if not (dialect.quoted and b'"' in block):  # A single blank beside a delimiter, as most have, goes faster so.
            block = block.lstrip(pad)
            for pair, kept in pairs.items():
                block = block.replace(pair, kept)
            if not any(pair in block for pair in pairs):
                continue
        edge = re.escape(delimiter)
        after = b"" if delimiter == b" " else rb"|(?<=" + edge + b")" + pad + b"+"
        before = b"(?<!" + pad + b")" + pad + b"+(?=" + edge + b"|$)"  # Only from a run's start, or it is quadratic.
        block = outside_quotes(b"^" + pad + b"+|" + before + after, b"")
    if b"\\" in block and b"\\N" in block and not dialect.verbatim:
        inside = rb"[^\n" + re.escape(delimiter) + b"]"
        block = outside_quotes(rb"(?<!" + inside + rb")\\N(?!" + inside + b")", b'""' * dialect.quoted)
    return block
