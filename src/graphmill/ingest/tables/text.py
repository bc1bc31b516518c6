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
from graphmill.ingest.tables.dialect import COMMENT, SPACE, Dialect, Row, sniff, split_rows
from graphmill.ingest.tables.streams import MAX_LINE_BYTES, decode, read_lines
from graphmill.ingest.tables.table import Batch, Table
from graphmill.ingest.tables.totals import is_total, names_total
from graphmill.ingest.workspace import Workspace, log
from graphmill.support.errors import InputError
from graphmill.support.spreadsheets import MAY_BE_ESCAPED, has_bare_formula, unescape

MAX_COLUMNS = 100_000

_SAMPLE_BYTES = 256 << 10
_LONGEST_TOTAL = 1 << 20
_SAMPLE_LINES = 20  # At least, however long they are.


class TextTable(Table):
    def __init__(
        self,
        path: Path,
        role: str | None,
        options: Options,
        workspace: Workspace,
        sniffer: Callable[[str], Dialect] | None = None,
    ) -> None:
        """Without a `role`, the file is part of a layout: it has commas and no header, and every row counts.

        A `sniffer` judges the file's first lines in place of `sniff`.
        """
        self._bare = role is None
        self._ends_in_total: bool | None = None
        self._escaped: bool | None = None
        self._deciding = threading.Lock()
        self._encoding = options.encoding
        head = b""
        for block in read_lines(path, self._encoding, _SAMPLE_BYTES):
            head += block
            if len(re.findall(rb"(?m)^[^#%\n]", head)) >= _SAMPLE_LINES or len(head) > MAX_LINE_BYTES // 8:
                break
        header = True if role in options.header else False if role in options.no_header else None
        flags = options.src, options.dst, options.id, options.label, options.time, options.node_time, options.weight
        more = options.feature_columns, options.edge_label, options.edge_features, *options.expected
        wanted = [name for flag in (*flags, *more) if flag for name in (flag, *flag.split(","))]
        text = decode(head, path, 1)
        if re.match(r'\s*(\{\s*"|\[\s*[\[{])', text):
            raise InputError(f"{path}: is JSON, and the {role} must be a table. Save them as CSV or Parquet.")
        if self._bare:
            dialect = Dialect(",", True, text.lstrip().partition("\n")[0].count(",") + 1 if text.strip() else 0)
        else:
            dialect = sniffer(text) if sniffer else sniff(text, options.delimiter, header, wanted)
        self._dialect = dialect
        if dialect.width > MAX_COLUMNS:
            raise InputError(f"{path}: has {dialect.width:,} columns, and the limit is {MAX_COLUMNS:,}. Use .npy.")
        names = dialect.header or [str(column + 1) for column in range(dialect.width)]
        super().__init__(path, names, workspace, named=dialect.header is not None)
        if self.named and MAY_BE_ESCAPED.search("\n".join(names).encode()):
            self.names = self._restored(pa.array(names)).to_pylist()
        if dialect.titles:
            log.info(f"{path}: the header is line {dialect.skip_lines}, and what stands above it is passed over")
        self.may_have_header = role is not None and header is None and dialect.starts_with_words
        if self.may_have_header:
            log.info(f"{path}: has no header row, it seems. If its first row names the columns, add --header {role}")

    def _sample(self) -> Batch | None:
        return next(filter(len, self._batches(_joined(self._without_total(self._blocks(_SAMPLE_BYTES))))), None)

    def _batches(self, blocks: Iterable[tuple[bytes, int]]) -> Iterator[Batch]:
        return (self._parse(range(len(self.names)), *block) for block in blocks)

    def _pieces(self, columns: Sequence[int]) -> Iterator[Callable[[], Batch]]:
        for block, line in self._without_total(self._blocks(self._workspace.piece_bytes)):
            yield partial(self._parse, columns, block, line)

    def _without_total(self, blocks: Iterator[tuple[bytes, int]]) -> Iterator[tuple[bytes, int]]:
        """A block's last row is held back if it is called like a total, until it is known whether others follow."""
        dialect = self._dialect
        held: tuple[bytes, int, list[str]] | None = None
        for block, line in blocks:
            end = len(block.rstrip(b' \t\n"' + dialect.delimiter.encode()))
            if held and end:
                yield held[:2]
                held = None
            start = block.rfind(b"\n", 0, end) + 1
            text = block[start : start + _LONGEST_TOTAL].partition(b"\n")[0].decode(errors="replace")
            named = self.named and end and names_total(text.partition(dialect.delimiter)[0])
            if named and not (dialect.quoted and block.count(b'"', start) % 2) and "\0" not in text:
                cells = next(split_rows([text], dialect.delimiter, dialect.quoted)).cells
                held, block = (block[start:], line + block.count(b"\n", 0, start), cells), block[:start]
            if block:
                yield block, line
        if held and self._ends_in_total is None:
            whole = self._batches(self._blocks(self._workspace.piece_bytes))
            self._ends_in_total = len(held[2]) == dialect.width and is_total(held[2], whole)
            if self._ends_in_total:
                log.info(f"{self.path}, line {held[1]}: is a row of totals, and is passed over")
        if held and not self._ends_in_total:
            yield held[:2]

    def _blocks(self, size: int) -> Iterator[tuple[bytes, int]]:
        """Whole rows, and the number of their first line."""
        line, skip, held = 1, self._dialect.skip_lines, b""
        for block in read_lines(self.path, self._encoding, size) if self.names else ():
            if skip:
                *skipped, block = block.split(b"\n", skip)
                line, skip = line + len(skipped), skip - len(skipped)
            block, held = held + block, b""
            if self._dialect.quoted and b'"' in block and block.count(b'"') % 2:
                cut = _open_row(block, self._dialect)
                if len(block) - cut > MAX_LINE_BYTES // 8:
                    raise self._open_quote(line + block.count(b"\n", 0, cut))
                block, held = block[:cut], block[cut:]
            if block:
                yield block, line
                line += block.count(b"\n")
        if held:
            raise self._open_quote(line)

    def _parse(self, columns: Sequence[int], block: bytes, line: int) -> Batch:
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

    def _parse_as_written(self, columns: Sequence[int], block: bytes, line: int) -> Batch:
        dialect = self._dialect
        block = _tidy(block, dialect)
        keys = [str(column) for column in range(dialect.width)]
        if b"\0" in block or not block.isascii():
            decode(block, self.path, line)
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(block),
                pyarrow.csv.ReadOptions(column_names=keys, use_threads=False, block_size=len(block) + 16),
                pyarrow.csv.ParseOptions(
                    delimiter=dialect.delimiter,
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

        def place(row: int) -> str:
            rows = (found for found in self._rows(block) if found.cells != dialect.header)
            return f"{self.path}, line {line + next(islice(rows, row, None), Row(0, 0, [])).line}"

        return Batch(self, {column: table.column(column).combine_chunks() for column in columns}, place)

    def _without_fillers(self, table: pa.Table) -> pa.Table:
        """Leave out rows of empty fields, and the header where files that were joined repeat it."""
        for filler in filter(None, [[""] * self._dialect.width, self._dialect.header]):
            same = pc.equal(table.column(0), filler[0])
            if pc.any(same).as_py():
                for column, text in zip(table.columns[1:], filler[1:], strict=True):
                    same = pc.and_(same, pc.equal(column, text))
                table = table.filter(pc.invert(same))
        return table

    def _rows(self, block: bytes) -> Iterator[Row]:
        dialect = self._dialect
        for row in split_rows(block.decode().split("\n"), dialect.delimiter, dialect.quoted):
            if len(row.cells) == dialect.width or not row.cells[0].startswith("#"):
                yield row

    def _check_quotes(self, block: bytes, line: int) -> None:
        """Arrow lets a stray quotation mark swallow the rows up to the next one."""
        end = 0
        try:
            for row in split_rows(block.decode().split("\n"), self._dialect.delimiter, True, strict=True):
                end = row.end
        except csv.Error:
            raise self._open_quote(line + end) from None

    def _open_quote(self, line: int) -> InputError:
        return InputError(
            f"{self.path}, line {line}: a quotation mark opens a field and is not closed at its end. "
            'Quote the whole field, and write a mark inside it as "".'
        )

    def _explain(self, block: bytes, line: int, cause: str) -> InputError:
        dialect = self._dialect
        for row in self._rows(block):
            if len(row.cells) != dialect.width:
                if row.end > row.line + 1:
                    self._check_quotes(block, line)
                between = "spaces" if dialect.delimiter == SPACE else repr(dialect.delimiter)
                return InputError(
                    f"{self.path}, line {line + row.line}: has {len(row.cells)} field{'s' * (len(row.cells) > 1)}, and "
                    f"{'the header has' if self.named else 'other rows have'} {dialect.width}. Give every row the same "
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
    return text.startswith("#") or not text.strip(f' \t"{dialect.delimiter}')


def _quoted_field(dialect: Dialect) -> bytes:
    """A pattern for a quoted field up to, but without, its closing mark."""
    return rb"(?<![^\n \t" + re.escape(dialect.delimiter.encode()) + rb'])"[^"]*(?:""[^"]*)*'


def _comment(dialect: Dialect) -> bytes:
    if dialect.comment is not None:
        return dialect.comment.encode()
    return rb"^#(?:[ \t#].*)?$" if dialect.hash_ids else f"^{COMMENT}.*".encode()


def _open_row(block: bytes, dialect: Dialect) -> int:
    """Where the row starts that is left in the middle of a quoted field; the end of the block if there is none."""
    start = 0
    opening = rb"(?<![^\n" + re.escape(dialect.delimiter.encode()) + rb'])"[^"]*(?:""[^"]*)*'
    for match in re.finditer(rb"(?m)" + _comment(dialect) + b"|" + opening + rb'(?:"|(\Z))|(\n)', block):
        if match[1] is not None:
            return start
        if match[2]:
            start = match.end()
    return len(block)


def _tidy(block: bytes, dialect: Dialect) -> bytes:
    """Remove comments and the padding around fields, and keep every line in its place. Clean blocks cost little."""
    delimiter = dialect.delimiter.encode()

    def outside_quotes(pattern: bytes, replacement: bytes) -> bytes:
        if not (dialect.quoted and b'"' in block):
            return re.sub(b"(?m)" + pattern, replacement, block)
        either = b"(?m)(?:" + pattern + b")|(" + _quoted_field(dialect) + b'")'
        return re.sub(either, lambda match: match[1] or replacement, block)

    if b"#" in block and (block.startswith(b"#") or b"\n#" in block):
        block = outside_quotes(_comment(dialect), b"")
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
    return block
