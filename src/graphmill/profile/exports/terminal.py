"""The summary that `graphmill profile` prints."""

from typing import Any

from graphmill.profile.diagnosis.findings import duration
from graphmill.profile.exports import wording

MAX_RANKS, MAX_FINDINGS, WIDEST_CELL = 16, 10, 60
_SUMMARY_COLUMNS = "name Name OpType TaskType StepId Count totalCount SumNs totalTimeNs MeanNs averageNs MaxNs maxNs"


def format_analysis(fields: dict[str, Any]) -> str:
    blocks = [wording.headline(fields)]
    if fields.get("summary"):
        blocks.append(_aligned(_summary_cells(fields["summary"])))
    if "per_rank" in fields:
        blocks += [_ranks(fields["per_rank"]), *_findings(fields)]
    if baseline := fields.get("baseline"):
        blocks.append("\n".join([f"Compared with {baseline['path']}:", *wording.comparison_notes(baseline)]))
        blocks += map(_aligned, wording.comparison_cells(baseline))
    blocks.append(f"Wrote to {fields['output']}: {', '.join(fields['files'])}")
    return "\n\n".join(blocks)


def _ranks(rows: list[dict[str, Any]]) -> str:
    if len(rows) <= MAX_RANKS:
        return _aligned(wording.rank_cells(rows))
    worst = sorted(rows, key=lambda row: -row["delay_us"])[: MAX_RANKS // 2]
    return f"The {len(worst)} ranks that delay others most:\n{_aligned(wording.rank_cells(worst))}"


def _findings(fields: dict[str, Any]) -> list[str]:
    def block(mark: str, finding: dict[str, Any]) -> str:
        lines = finding["summary"], f"{wording.saving(finding, fields)} {finding['advice']}"
        return f"{mark} " + f"\n{' ' * len(mark)} ".join(line.replace("\n", " ") for line in lines)

    findings = fields["findings"]
    blocks = [*filter(None, [wording.all_clear(fields)])]
    blocks += [block(f"{number}.", finding) for number, finding in enumerate(findings[:MAX_FINDINGS], 1)]
    if len(findings) > MAX_FINDINGS:
        blocks.append(f"The report has {len(findings) - MAX_FINDINGS:,} more.")
    return blocks + [block("Note:", finding) for finding in fields["observations"]]


def _summary_cells(rows: list[dict[str, Any]]) -> wording.Cells:
    def cell(name: str, value: Any) -> str:
        if name.endswith("Ns") and value is not None:
            return duration(value / 1e3)
        return f"{value:g}" if isinstance(value, float) else str(value)

    known = [name for name in _SUMMARY_COLUMNS.split() if name in rows[0]]
    names = known if len(known) > 3 else list(rows[0])  # A recipe from elsewhere shows all its columns.
    return [[name.removesuffix("Ns") for name in names], *([cell(name, row[name]) for name in names] for row in rows)]


def _aligned(cells: wording.Cells) -> str:
    rows = [[" ".join(cell.split())[:WIDEST_CELL] for cell in row] for row in cells]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
