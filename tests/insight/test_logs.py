"""Logs as people have them."""

import gzip
import json
import subprocess
import sys

import pytest

from reprise.errors import InvalidValue
from tests.insight import logs
from tests.insight.logs import as_lines

BODIES = logs.timestamp()[:6]
CLEAN = as_lines(BODIES)


def counts(report):
    return [(row["prompt_tokens"], row["hit_tokens"]) for row in report["per_request"]]


def anthropic(body):
    system, user = body["messages"]
    blocks = [{"type": "text", "text": user["content"]}]
    return {"system": system["content"], "messages": [user | {"content": blocks}], "max_tokens": 9}


def responses(body):
    system, user = body["messages"]
    return {"instructions": system["content"], "input": user["content"]}


def share_gpt(body):
    speakers = {"system": "system", "user": "human", "assistant": "gpt"}
    turns = [{"from": speakers[m["role"]], "value": m["content"]} for m in body["messages"]]
    return {"conversations": turns}


@pytest.mark.parametrize(
    "content",
    [
        ("\ufeff" + CLEAN.replace("\n", "\r\n\r\n")).encode(),
        CLEAN.rstrip().encode(),
        gzip.compress(CLEAN.encode()),
        json.dumps(BODIES).encode(),
        json.dumps(BODIES, indent=2).encode(),
        [{"custom_id": "a", "url": "/v1/chat/completions", "body": body} for body in BODIES],
        [{"requests": [{"custom_id": "a", "params": anthropic(body)} for body in BODIES]}],
    ],
    ids=["bom", "unended", "gzip", "array", "indented", "batch", "anthropic-batch"],
)
def test_every_form_gives_the_same_counts(analyze, content):
    report = analyze(content)
    assert (counts(report), report["bad_lines"]) == (counts(analyze(BODIES)), [])


@pytest.mark.parametrize(
    ("convert", "where"),
    [(anthropic, "system"), (responses, "instructions"), (share_gpt, "conversations[0].value")],
)
def test_places_are_named_in_the_logs_own_words(analyze, convert, where):
    report = analyze(list(map(convert, BODIES)))
    assert counts(report) == counts(analyze(BODIES))
    assert [finding["where"] for finding in report["findings"]] == [where]


@pytest.mark.parametrize("wrap", [dict, json.dumps])
def test_a_nested_body_is_found_with_the_field_that_is_suggested(analyze, capsys, wrap):
    records = [{"level": "info", "http": {"request.body": wrap(body)}} for body in BODIES]
    with pytest.raises(InvalidValue, match="no request"):
        analyze(records)
    assert "Try --field http.request.body." in capsys.readouterr().err
    assert counts(analyze(records, "--field", "http.request.body")) == counts(analyze(BODIES))


def test_share_gpt_has_a_request_for_each_answer_and_reuses_it(analyze):
    report = analyze([share_gpt(logs.chat("Hi.", *(logs.prose(n, 50) for n in range(6))))])
    first, second, _ = report["per_request"]
    assert second["hit_tokens"] > first["prompt_tokens"] + 50
    assert report["notes"] == []


def test_a_log_without_replies_says_so(analyze):
    assert "their reuse is not counted" in analyze(BODIES)["notes"][0]


def test_bad_lines_are_numbered_and_cost_no_other(run, analyze):
    bad = [
        b'{"messages": [{"role": "user", "content": "cut o',
        b"not json",
        b"17",
        b'{"messages": []}',
        b'{"messages": [{"content": "no role"}]}',
        b'{"messages": [{"role": "user", "content": [{"type": "text"}]}]}',
        b'{"prompt": "caf\xe9"}',
        b'{"prompt": [-1]}',
        b'{"prompt": ""}',
        b'{"url": "/v1/embeddings", "body": {"input": "text"}}',
        b'{"conversations": [1]}',
        b'{"level": "info"}',
        b'{"prompt": "a", "metadata": %s}' % (b"[" * 600 + b"]" * 600),
    ]
    good = CLEAN.encode().splitlines()
    content = b"\n".join([good[0], *bad, *good[1:]])
    report = analyze(content)
    assert [fault["line"] for fault in report["bad_lines"]] == list(range(2, 2 + len(bad)))
    assert counts(report) == counts(analyze(BODIES))
    assert f"{len(bad)} bad lines" in run(content).err


def test_a_bad_member_of_a_line_costs_no_other(analyze):
    members = [json.dumps(body) for body in BODIES]
    report = analyze(
        f"[{members[0]}, {members[1].replace(': [', ': ')}, {', '.join(members[1:])}]".encode()
    )
    assert counts(report) == counts(analyze(BODIES))
    assert [fault["line"] for fault in report["bad_lines"]] == [2]
    assert [row["line"] for row in report["per_request"]] == [1, 3, 4, 5, 6, 7]

    report = analyze([{"requests": [{"params": body} for body in [{"messages": []}, *BODIES]]}])
    assert (counts(report), len(report["bad_lines"])) == (counts(analyze(BODIES)), 1)


def test_a_cut_archive_gives_all_that_it_still_has(analyze):
    report = analyze(gzip.compress(CLEAN.encode())[:-20])
    assert counts(report) == counts(analyze(BODIES[:5]))
    assert [fault["line"] for fault in report["bad_lines"]] == [6]


def test_a_wrapped_body_goes_before_a_field_of_the_wrapper(analyze):
    records = [{"input": "http", "time": "9999-12-31T23:59:59-12:00", "body": b} for b in BODIES]
    report = analyze(records)
    assert (counts(report), report["over_time"][0]["time"]) == (counts(analyze(BODIES)), None)


def test_a_logged_call_is_reused(analyze):
    function = {"name": "balance", "arguments": json.dumps({"id": logs.prose(0, 50)})}
    calls = [{"id": "1", "type": "function", "function": function}]
    reply = {"role": "assistant", "content": None, "tool_calls": calls}
    first = logs.chat("Hi.", "Look it up.", tools=logs.TOOLS)
    result = {"role": "tool", "tool_call_id": "1", "content": "7"}
    second = first | {"messages": [*first["messages"], reply, result]}
    report = analyze([{"request": first, "response": {"choices": [{"message": reply}]}}, second])
    (asked, _), (_, hit) = counts(report)
    assert hit > asked + 50


def test_standard_input_and_the_exit_status(weightless):
    def status(floor):
        command = ["analyze", "-", "--model", weightless, "--json", "--fail-under", floor]
        piped = {"input": gzip.compress(as_lines(logs.new_questions()).encode())}
        done = subprocess.run(
            [sys.executable, "-m", "reprise", *command], capture_output=True, **piped
        )
        assert json.loads(done.stdout)["requests"] == logs.REQUESTS
        return done.returncode

    assert (status("0.8"), status("0.99")) == (0, 1)
