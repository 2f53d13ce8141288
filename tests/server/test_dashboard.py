import os
import signal

import pytest
from playwright.sync_api import expect

from tests.insight.logs import POLICY, chat
from tests.server.harness import Server, cached, serving
from tests.support import HOSTILE


def test_it_asks_for_the_key_and_shows_that_tenants_traffic_as_text(babbler, page, tmp_path):
    with serving(babbler, "--api-key", "none", "other", "--cache-dir", str(tmp_path)) as server:
        replies = [server.chat(**chat(f"{n}{HOSTILE} {POLICY}", "Hi")) for n in (1, 1, 1, 2)]
        replies.append(server.chat("Salted words", cache_salt="pepper"))
        Server(server.launched, "other").chat("Foreign words")
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(f"{server.url}/dashboard")
        for key, shown in ("wrong", "That key is wrong."), ("none", "Hottest prefixes"):
            page.fill("#key", key)
            page.click("#show")
            expect(page.get_by_text(shown)).to_be_visible()

        rate = sum(map(cached, replies)) / sum(reply.usage.prompt_tokens for reply in replies)
        expect(page.locator("#rate")).to_have_text(f"{rate:.1%}")
        for name in ("saved", "wait-hits", "wait-misses"):
            expect(page.locator(f"#{name}")).to_contain_text("s")
        for name, text in ("misses", "diverged"), ("misses", "<script>"), ("stores", "disk"):
            expect(page.locator(f"#{name}")).to_contain_text(text)
        expect(page.locator("#prefixes")).to_contain_text("\\u{1b}[2J")
        assert (page.locator("main script, main img").count(), page.title()) == (0, "Reprise")
        assert "Salted" not in page.content()

        page.select_option("#window", "3600")
        page.fill("#salt", "pepper")
        expect(page.locator("#misses")).to_contain_text("first seen")
        expect(page.locator("#misses")).not_to_contain_text("diverged")
        assert "Foreign" not in page.content()
        page.click("#leave")
        expect(page.locator("#login")).to_be_visible()
        page.fill("#key", "other")
        page.click("#show")
        expect(page.locator("#stores")).to_contain_text("of the pool is this key's")
        assert all(url.startswith(server.url) for url in requests)
    expect(page.locator("#trouble")).to_contain_text("does not answer")


@pytest.mark.slow
def test_it_guides_fits_a_phone_and_notices_a_frozen_server(babbler, page):
    page.set_viewport_size({"width": 390, "height": 800})
    with serving(babbler) as server:
        page.goto(f"{server.url}/dashboard/")
        expect(page.locator("#example")).to_contain_text(f"curl {server.url}/v1/chat/completions")
        for sign in "😀😁😂":
            server.chat(**chat(f"{'日本語' * 9}{sign}{'の文章' * 9} {POLICY}", "Hi"))
        expect(page.locator("#advice")).to_contain_text("Move what varies")
        expect(page.locator("#misses")).to_contain_text("😂")
        assert "\ufffd" not in page.inner_text("main")
        assert page.evaluate("document.documentElement.scrollWidth") == 390

        page.locator("#misses code").last.select_text()
        selected = page.evaluate("getSelection().toString()")
        server.chat("Other words")
        expect(page.locator("#counts")).to_contain_text("4 requests")
        assert page.evaluate("getSelection().toString()") == selected != ""

        os.kill(server.launched.process.pid, signal.SIGSTOP)
        try:
            expect(page.locator("#trouble")).to_contain_text("does not answer", timeout=30_000)
        finally:
            os.kill(server.launched.process.pid, signal.SIGCONT)
        expect(page.locator("#trouble")).to_be_hidden(timeout=30_000)
