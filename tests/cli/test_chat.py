import re
import subprocess
import sys


def test_each_turn_shows_what_it_reused(small):
    command = [sys.executable, "-m", "reprise", "chat", small, "--temperature=0", "--max-tokens=20"]
    lines = "What is the capital of France?\n\nAnd of Spain?\n"
    shown = subprocess.check_output(command, input=lines, text=True)
    turns = re.findall(r"\[(\d+) of (\d+) prompt tokens cached, first token in \d+ ms\]", shown)
    (first_cached, first_prompt), (second_cached, _) = [map(int, turn) for turn in turns]
    assert "Paris" in shown
    assert first_cached == 0 < first_prompt < second_cached
