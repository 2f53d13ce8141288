"""The results as a table and a chart, for a terminal."""

from typing import Any

from rich.bar import Bar
from rich.console import Console
from rich.table import Table
from rich.text import Text


def print_report(results: list[dict[str, Any]]) -> None:
    table = Table("Workload", "Server", title="First token and throughput", box=None)
    for name in ("p50 ms", "p90 ms", "p99 ms", "Out tok/s", "Hit rate"):
        table.add_column(name, justify="right")
    chart = Table("", "", "", "", title="Output tokens a second", box=None, show_header=False)
    table.columns[1].overflow = chart.columns[1].overflow = "fold"  # A server's name may be a URL.
    for row in results:
        names = row["workload"], Text(row["server"])
        latencies = (f"{ms:,.0f}" for ms in row["first_token_ms"].values())
        rate = row["output_tokens_per_s"]
        hit_rate = "?" if row["hit_rate"] is None else f"{row['hit_rate']:.1%}"
        table.add_row(*names, *latencies, f"{rate:.1f}", hit_rate)
        best = max(r["output_tokens_per_s"] for r in results if r["workload"] == row["workload"])
        chart.add_row(*names, Bar(best, 0, rate, width=30, color="cyan"), f"{rate:.1f}")
    Console().print(table, "", chart)
