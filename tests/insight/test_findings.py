"""Each planted cause is found, and its fix gives what was promised."""

import json
import random
import re

import pytest

from tests.insight import logs
from tests.insight.logs import POLICY, chat, prose, question


@pytest.mark.parametrize(
    ("make", "cause", "where"),
    [
        (logs.timestamp, "volatile-text", "messages[0].content"),
        (logs.request_id, "volatile-text", "messages[0].content"),
        (logs.question_first, "volatile-text", "prompt"),
        (logs.context_first_in_two_applications, "volatile-text", "prompt"),
        (logs.rubric_last, "volatile-text", "prompt"),
        (logs.dated_conversations, "volatile-text", "messages[0].content"),
        (logs.shuffled_items, "reordered", "messages[1].content"),
        (logs.shuffled_sources, "reordered", "messages[1].content"),
        (logs.shuffled_examples, "reordered", "messages[1].content"),
        (logs.shuffled_tools, "reordered", "tools"),
        (logs.shuffled_keys, "reordered", "messages[0].content"),
        (logs.shuffled_passages, "reordered", "messages[1].content"),
        (logs.sliding_window, "history-rewritten", "messages[1].content"),
        (logs.line_ends, "invisible-difference", "messages[0].content"),
        (logs.unicode_forms, "invisible-difference", "messages[0].content"),
        (logs.fresh_salts, "salt", "cache_salt"),
    ],
)
def test_a_planted_cause_is_found_and_its_fix_keeps_the_promise(analyze, make, cause, where):
    report, fixed = analyze(make()), analyze(make(fixed=True))
    (finding,) = report["findings"]
    assert (finding["cause"], finding["where"]) == (cause, where)
    assert finding["excerpts"][0] != finding["excerpts"][1]
    assert finding["hit_rate_if_fixed"] == pytest.approx(fixed["hit_rate"], abs=0.003)
    saved = (report["prompt_tokens"] - report["hit_tokens"]) - (
        fixed["prompt_tokens"] - fixed["hit_tokens"]
    )
    assert finding["lost_tokens"] == pytest.approx(saved, rel=0.02)
    assert fixed["findings"] == []


def test_the_size_that_is_advised_ends_the_evictions(analyze):
    (finding,) = analyze(logs.applications(), "--num-gpu-blocks-override", 30)["findings"]
    assert finding["cause"] == "evicted"
    flag = re.search(r"--kv-cache-memory-bytes [\d.]+[mg]", finding["fix"])[0]
    fixed = analyze(logs.applications(), *flag.split())
    assert (fixed["hit_rate"], fixed["findings"]) == (finding["hit_rate_if_fixed"], [])


@pytest.mark.parametrize(
    "make",
    [
        logs.new_questions,
        logs.conversations,
        logs.unrelated,
        logs.documents,
        logs.applications,
        logs.sorted_retrievals,
    ],
)
@pytest.mark.parametrize("flags", [(), ("--block-size", 128, "--whole-blocks")])
def test_a_well_built_log_has_no_finding(analyze, make, flags):
    assert analyze(make(), *flags)["findings"] == []


def test_findings_are_ranked_by_their_loss(analyze):
    findings = analyze(logs.shuffled_passages()[:8] + logs.timestamp())["findings"]
    assert [finding["cause"] for finding in findings] == ["volatile-text", "reordered"]
    assert findings[0]["lost_tokens"] > findings[1]["lost_tokens"]


def test_a_cause_that_another_hides_is_found_too(analyze):
    report = analyze([body | {"cache_salt": f"s{n}"} for n, body in enumerate(logs.timestamp())])
    assert {finding["cause"] for finding in report["findings"]} == {"salt", "volatile-text"}
    best = analyze(logs.timestamp(fixed=True))["hit_rate"]
    assert report["hit_rate_if_all_fixed"] == pytest.approx(best, abs=0.003)


def test_a_sample_finds_a_cause_and_the_whole_log_measures_it(analyze, monkeypatch):
    log = logs.unrelated() + logs.timestamp()
    (whole,) = analyze(log)["findings"]
    monkeypatch.setattr("reprise.insight.analysis.detection._SAMPLE", 12)
    (sampled,) = analyze(log)["findings"]
    for figure in "cause", "lost_tokens", "hit_rate_if_fixed", "requests":
        assert sampled[figure] == whole[figure]


def test_scores_and_order_are_two_findings(analyze):
    log, draw = logs.shuffled_passages() * 2, random.Random(0)
    for number, body in enumerate(log):
        *passages, asked = body["messages"][1]["content"].split("\n\n")
        scored = [f"(score {draw.random():.3f}) {passage}" for passage in passages]
        log[number] = chat("Answer.", "\n\n".join([*scored, asked]))
    report = analyze(log)
    assert sorted(f["cause"] for f in report["findings"]) == ["reordered", "volatile-text"]
    assert report["hit_rate_if_all_fixed"] == max(
        f["hit_rate_if_fixed"] for f in report["findings"]
    )


def test_a_value_that_varies_in_json_is_not_a_matter_of_order(analyze):
    log = [chat(json.dumps({"now": n, "instructions": POLICY}), question(n)) for n in range(9)]
    assert [finding["cause"] for finding in analyze(log)["findings"]] == ["volatile-text"]


def test_no_salt_is_given_away(run):
    assert "secret" not in "".join(run(logs.fresh_salts(), "--json"))


def test_a_billing_line_costs_nothing_but_a_date_is_reported(analyze):
    def log(line):
        return [
            {
                "system": f"{line(n)}\n{POLICY}",
                "messages": [{"role": "user", "content": question(n)}],
            }
            for n in range(10)
        ]

    assert analyze(log(lambda n: f"x-anthropic-billing-header: cch={n};"))["findings"] == []
    (finding,) = analyze(log(lambda n: f"Today is May {n + 1}."))["findings"]
    assert (finding["cause"], finding["where"]) == ("volatile-text", "system")


def test_sort_tools_fixes_shuffled_tools(analyze):
    (finding,) = analyze(logs.shuffled_tools())["findings"]
    assert (
        analyze(logs.shuffled_tools(), "--sort-tools")["hit_rate"] == finding["hit_rate_if_fixed"]
    )


def test_a_reply_that_comes_back_changed_is_found(analyze):
    records = []
    for user in range(6):
        reply = prose(f"reply {user}", 100)
        response = {"choices": [{"message": {"content": f"Well. {reply}"}}]}
        records.append({"request": chat(POLICY, question(user)), "response": response})
        records.append({"request": chat(POLICY, question(user), reply, "Go on.")})
    (finding,) = analyze(records)["findings"]
    assert (finding["cause"], finding["where"]) == ("history-rewritten", "messages[2].content")


def test_the_example_shows_two_causes(run, pytestconfig):
    report = json.loads(run(pytestconfig.rootpath / "examples/requests.jsonl", "--json").out)
    assert [finding["cause"] for finding in report["findings"]] == ["volatile-text", "reordered"]
    assert report["hit_rate"] < 0.3 < 0.8 < report["hit_rate_if_all_fixed"]


def test_a_line_ahead_of_the_tools_is_found(analyze):
    def request(folder):
        return chat(f"{POLICY}\nThe folder is /work/{folder}.", "Go on.", tools=logs.TOOLS)

    (finding,) = analyze([request("alpha"), request("omega")])["findings"]
    assert (finding["cause"], finding["where"]) == ("volatile-text", "messages[0].content")
    assert finding["lost_tokens"] > 300


def test_a_promise_is_reached_by_mending_the_places_that_are_listed(analyze):
    def log(moved=()):
        def request(n):
            # A later value varies less often, so each costs less than the one before it.
            values = {f"Gauge {chr(65 + k)} reads": f"v{n >> k // 4}{k}x" for k in range(12)}
            lines = {name: f"{name} {value}." for name, value in values.items()}
            kept = (f"{prose(name, 60)}\n{'' if name in moved else lines[name]}" for name in lines)
            return chat("\n".join(kept), "\n".join([question(n), *map(lines.get, moved)]))

        return [request(n) for n in range(16)]

    finding = max(analyze(log())["findings"], key=lambda own: not own["also_fixed"])
    costs = [place["lost_tokens"] for place in finding["places"]]
    assert (len(costs), costs) == (8, sorted(costs, reverse=True))
    listed = [re.search(r"Gauge \w reads", own["sample"])[0] for own in finding["places"]]
    assert analyze(log(listed))["hit_rate"] == pytest.approx(finding["hit_rate_if_fixed"], abs=0.01)


def test_requests_that_do_not_read_the_cache(analyze):
    def log(**fields):
        return [{"prompt": f"{POLICY} {question(n)}", **fields} for n in range(4)]

    scored = log(echo=True, logprobs=1)
    assert analyze(scored)["hit_tokens"] == analyze(log())["hit_tokens"] - 3
    for requests, flags, where in (
        (scored, ["--whole-blocks"], "echo"),
        (log(skip_reading_prefix_cache=True), [], "skip_reading_prefix_cache"),
    ):
        (finding,) = analyze(requests, *flags)["findings"]
        assert (finding["cause"], finding["where"]) == ("not-read", where)
        assert finding["hit_rate_if_fixed"] == analyze(log(), *flags)["hit_rate"]
