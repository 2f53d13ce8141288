"""The results as a table and a chart, for a terminal."""

from typing import Any

from rich.bar import Bar
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


def print_report(results: list[dict[str, Any]]) -> None:
    figures = ("p50 ms", "p90 ms", "p99 ms", "Out tok/s", "Hit rate")
    columns = (Column(name, justify="right") for name in figures)
    table = Table(
        "Workload",
        Column("Server", overflow="fold"),
        *columns,
        title="First token and throughput",
        box=None,
    )
    chart = Table(
        "",
        Column(overflow="fold"),
        "",
        "",
        title="Output tokens a second",
        box=None,
        show_header=False,
    )
    for row in results:
        names = row["workload"], Text(row["server"])
        rate, hit_rate = row["output_tokens_per_s"], row["hit_rate"]
        waits = (f"{wait:,.0f}" for wait in row["first_token_ms"].values())
        table.add_row(*names, *waits, f"{rate:.1f}", "?" if hit_rate is None else f"{hit_rate:.1%}")
        best = max(r["output_tokens_per_s"] for r in results if r["workload"] == row["workload"])
        chart.add_row(*names, Bar(best, 0, rate, width=30, color="cyan"), f"{rate:.1f}")
    Console().print(table, "", chart)
