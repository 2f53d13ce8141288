"""An analysis, for a terminal. Users' text is never markup, and never holds a control character."""

from collections.abc import Iterator, Mapping, Sequence

from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from reprise.insight.analysis.findings import Finding
from reprise.insight.analysis.summary import Analysis
from reprise.insight.reports.wording import cache_name, counted, listed, size_name, visible
from reprise.text.diff import common_prefix_len

_BARS = "▁▂▃▄▅▆▇█"
_MAX_REASONS = 10


def report(analysis: Analysis) -> Iterator[RenderableType]:
    yield Text.assemble(
        (f"Hit rate {analysis.hit_rate:.1%}", "bold"),
        f": {analysis.hit_tokens:,} of {analysis.prompt_tokens:,} prompt tokens in ",
        counted(analysis.requests, "request"),
    )
    bars = "".join(_BARS[min(7, int(8 * period.hit_rate))] for period in analysis.periods)
    warm = f"{analysis.warm_rate:.1%} after a cold start of {analysis.cold_requests:,}"
    yield Text.assemble((bars, "green"), f"  {warm}")
    yield Text(f"With {cache_name(analysis.replay.cache)}.\n", "dim")

    for rank, finding in enumerate(analysis.findings, start=1):
        yield from _finding(rank, finding)
    if len(analysis.findings) > 1:
        yield Text(f"With every fix, the hit rate is {analysis.fixed_rate:.1%}.\n", "bold")
    elif not analysis.findings:
        yield Text("No findings: what missed was new.\n", "bold")

    sizes = {size_name(size.tokens, size.gigabytes): size.hit_rate for size in analysis.sizes}
    blocks = {str(size): rate for size, rate in analysis.block_sizes.items()}
    tables = Table.grid(padding=(0, 6))
    tables.add_row(_rates("Cache size (LRU)", sizes), _rates("Block size", blocks))
    yield tables
    if analysis.notes:
        yield Text("\n" + "\n".join(map(visible, analysis.notes)), "yellow")


def bad_lines(lines_by_reason: Mapping[str, Sequence[int]]) -> str:
    count = sum(map(len, lines_by_reason.values()))
    parts = [f"{count:,} bad line{'s are' if count > 1 else ' is'} left out:"]
    for reason, lines in list(lines_by_reason.items())[:_MAX_REASONS]:
        parts.append(f"  Line{'s' * (len(lines) > 1)} {listed(lines)}: {visible(reason[:300])}")
    if len(lines_by_reason) > _MAX_REASONS:
        parts.append("  --json lists the others.")
    return "\n".join(parts)


def _finding(rank: int, finding: Finding) -> Iterator[RenderableType]:
    yield Text.assemble(
        (f"{rank}. {visible(finding.name)}", "bold red"),
        f" loses {finding.lost_tokens:,} tokens in {counted(finding.requests, 'request')}",
    )
    rows = Table.grid(Column(style="dim", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    marks = finding.cause == "invisible-difference"
    same = common_prefix_len(*finding.excerpts)
    for line, excerpt in zip(finding.lines, finding.excerpts, strict=True):
        start, rest = (visible(part, marks=marks) for part in (excerpt[:same], excerpt[same:]))
        rows.add_row(f"line {line}", Text.assemble(start, (rest, "yellow")))
    for number, place in enumerate(finding.places if finding.places[1:] else (), start=1):
        shown = f"“{place.sample}” {place.where}: about {place.lost_tokens:,} tokens"
        rows.add_row(f"place {number}", Text(visible(shown)))
    rows.add_row("fix", Text(visible(finding.fix)))
    others = f", with {' and '.join(finding.also_fixed)} fixed too" if finding.also_fixed else ""
    rate = (f"{finding.hit_rate_if_fixed:.1%}", "bold green")
    rows.add_row("gives", Text.assemble("a hit rate of ", rate, visible(others)))
    yield Padding(rows, (0, 0, 1, 3), expand=False)


def _rates(title: str, rates: Mapping[str, float]) -> Table:
    columns = Column(title, justify="right"), Column("Hit rate", justify="right")
    table = Table(*columns, box=None, pad_edge=False)
    for name, rate in rates.items():
        table.add_row(name, f"{rate:.1%}")
    return table
