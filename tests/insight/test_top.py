import json
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from reprise.errors import InvalidValue
from reprise.insight.live.counters import Window, read_scrape
from tests.server.harness import cached, serving


def metrics(hits, queries, started=1, name="vllm:prefix_cache", engine=0):
    return (
        f'{name}_hits_total{{engine="{engine}"}} {hits}\n'
        f'{name}_queries_total{{engine="{engine}"}} {queries}\n'
        f"process_start_time_seconds {started}\n"
    )


def recent(*texts, seconds=100):
    window = Window(seconds, read_scrape(texts[0]))
    for now, text in enumerate(texts[1:]):
        window.add(now, read_scrape(text))
    return window.recent["hits"], window.recent["queries"]


def test_the_window_has_only_recent_increases():
    assert recent(*(metrics(n * n, 100 * n) for n in range(6)), seconds=2) == (25 - 9, 200)


def test_a_reset_is_survived_even_where_the_counters_have_caught_up():
    assert recent(metrics(50, 100), metrics(60, 200), metrics(70, 80)) == (80, 180)
    assert recent(metrics(50, 100), metrics(70, 300, started=2)) == (70, 300)


def test_engines_add_up_and_an_old_name_is_not_counted_twice():
    old = metrics(5, 10, name="vllm:gpu_prefix_cache")
    assert recent(metrics(0, 0), old) == (5, 10)
    assert recent(metrics(0, 0), old + metrics(5, 10) + metrics(1, 2, engine=1)) == (6, 12)


@pytest.mark.parametrize("text", ["<html>Hello there, world</html>", "up 1\n"])
def test_another_kind_of_server_is_refused(text):
    with pytest.raises(InvalidValue, match="/metrics"):
        read_scrape(text)


def top(url, *flags):
    command = [sys.executable, "-m", "reprise", "top", url, "--interval", "0.05", *flags]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def test_it_waits_for_a_server_that_restarts():
    answers = [metrics(50, 100), None, metrics(30, 40, started=2)]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            text = answers.pop(0)
            self.send_response(200 if text else 503)
            self.end_headers()
            self.wfile.write((text or "\x1b[2J").encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        shown, _ = top(f"http://127.0.0.1:{server.server_port}", "--count", "2").communicate()
        server.shutdown()
    _, down, up = shown.splitlines()
    assert ("503" in down, "\x1b" in down) == (True, False)
    assert up.split()[1:4] == ["75.0%", "30", "40"]


def test_a_real_server_has_what_top_and_grafana_read(babbler, tmp_path, pytestconfig):
    with serving(babbler, "--cache-dir", str(tmp_path)) as server, top(server.url) as watching:
        watching.stdout.readline()
        hits = sum(cached(server.complete([7] * 50)) for _ in range(2))
        rows = (line.split() for line in watching.stdout)
        row = next(row for row in rows if row[3] == "100")
        watching.terminate()
        names = {sample.name for sample in server.samples()}
    assert row[1:3] == ["49.0%", str(hits)]
    board = json.loads((pytestconfig.rootpath / "examples/grafana.json").read_text())
    queries = " ".join(target["expr"] for panel in board["panels"] for target in panel["targets"])
    assert set(re.findall(r"(?:vllm|reprise):\w+", queries)) <= names
