"""One server with everything on, under mixed traffic, hang-ups and kill -9.

    python benchmarks/soak.py [MODEL] [--minutes 20] [-- FLAGS OF THE SERVER]

To have pictures read and weights quantized too:

    python benchmarks/soak.py HuggingFaceTB/SmolVLM-256M-Instruct -- --quantization int8 \\
        --kv-cache-dtype fp8 --mm-processor-kwargs '{"do_image_splitting": false}'

Each round is a burst of calls. Once the server is quiet, its counters must agree with its request
log, and each answer with that of a second server, which runs one sequence and caches nothing.
The server or Valkey is killed in mid-burst during the first third. The last process runs for
the rest, and its memory and open files must stay flat. It needs valkey-server or redis-server.
"""

import argparse
import http.client
import json
import random
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families
from random_adapter import write_adapter
from soak_traffic import ADAPTERS, COMPLETIONS, KEYS, Call, Traffic

from reprise import LLM
from reprise.bench.launch import launch
from reprise.config import parse_size

CLIENTS, BURST = 8, 40
COMMON = ("--max-model-len", "768", "--scheduling-policy", "priority", "--api-key", *KEYS)
REFERENCE = ("--no-enable-prefix-caching", "--no-speculation", "--max-num-seqs", "1")
SMALL_POOL = ("--num-gpu-blocks-override", "64", "--max-num-batched-tokens", "96")
VOLATILE = {"id", "item_id", "call_id", "previous_response_id", "created", "created_at"}
VOLATILE |= {"cached_tokens", "created_cache_tokens", "cache_write_tokens"}
ANTHROPIC_INPUTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
ADMIN_ROUTES = ("/v1/cache/pin", "/v1/cache/unpin", "/v1/cache/drop", "/reset_prefix_cache")
# Metrics that must be above zero, to show that the run has reached every feature.
EXERCISED = {
    "preemptions": ("vllm:num_preemptions_total",),
    "accepted drafts": ("vllm:spec_decode_num_accepted_tokens_total",),
    "aborts": ("vllm:request_success_total", "abort"),
    **{f"{t} hits": ("reprise:tier_hit_tokens_total", t) for t in ("memory", "disk", "valkey")},
    **{f"{t} evictions": ("reprise:tier_evicted_blocks_total", t) for t in ("memory", "disk")},
}


@dataclass
class Reply:
    status: int | None = None
    events: list = field(default_factory=list)  # A reply that is not streamed has one: its body.
    complete: bool = False

    @property
    def is_error(self):
        return bool(self.events[-1].get("error"))

    def by_choice(self):
        """Each choice's events, without ids, times and hit counts: what law 1 holds fixed."""
        choices = defaultdict(list)
        for event in self.events:
            choices[(event.get("choices") or [{}])[0].get("index")].append(without_volatile(event))
        return choices

    def matches(self, reference):
        """Whether it equals the reference server's reply, as far as it got."""
        own, expected = self.by_choice(), reference.by_choice()
        if len(own.keys() - {None}) > 1 and reference.is_error:
            # A branch that fails cuts the others wherever they are, so only the error is fixed.
            for index in (own.keys() | expected.keys()) - {None}:
                both = min(len(own[index]), len(expected[index]))
                own[index], expected[index] = own[index][:both], expected[index][:both]
        if not self.complete:
            expected = {index: expected[index][: len(events)] for index, events in own.items()}
        return self.status in (None, reference.status) and own == expected

    def cached_tokens(self):
        last = self.events[-1 - (self.events[-1].get("type") == "message_stop")]
        usage = last.get("response", last)["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        return details["cached_tokens"] if details else usage["cache_read_input_tokens"]


def without_volatile(value):
    if isinstance(value, dict):
        if value.keys() >= set(ANTHROPIC_INPUTS):
            value = value | dict.fromkeys(ANTHROPIC_INPUTS, sum(map(value.get, ANTHROPIC_INPUTS)))
        return {
            name: without_volatile(item) for name, item in value.items() if name not in VOLATILE
        }
    return list(map(without_volatile, value)) if isinstance(value, list) else value


@contextmanager
def request(url, call):
    headers = {"Authorization": f"Bearer {call.key}", "Content-Type": "application/json"}
    address = url.removeprefix("http://")
    with closing(http.client.HTTPConnection(address, timeout=call.timeout or 300)) as connection:
        connection.request("POST" if call.body else "GET", call.path, call.body, headers)
        with connection.getresponse() as response:
            yield response


def send(url, call):
    reply = Reply()
    with suppress(OSError, http.client.HTTPException), request(url, call) as response:
        reply.status = response.status
        if "event-stream" not in response.headers["content-type"]:
            return Reply(response.status, [json.loads(response.read())], complete=True)
        for line in response:
            if line.startswith(b"data: {") and line.endswith(b"\n"):
                reply.events.append(json.loads(line[6:]))
                if len(reply.events) == call.events:
                    return reply
        reply.complete = True
    return reply


@contextmanager
def valkey(port, size):
    program = shutil.which("valkey-server") or "redis-server"
    options = f"--bind 127.0.0.1 --port {port} --maxmemory {size} --maxmemory-policy allkeys-lru"
    command = [program, *options.split(), "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stdout if "Ready to accept" in line)
            yield
        finally:
            process.kill()


def adapter_flags(model, folder):
    """With one slot for the two, they must take turns."""
    llm = LLM(model, enable_lora=True, load_format="dummy", max_model_len=64)
    paths = [write_adapter(folder / name, llm, seed) for seed, name in enumerate(ADAPTERS)]
    return "--enable-lora", "--lora-modules", *(f"{path.name}={path}" for path in paths)


class ServerRun:
    """One process of the server, and its part of the request log."""

    def __init__(self, server, log):
        self.server, self._log = server, log
        log.seek(0, 2)
        self.logged, self.metrics, self.usage = Counter(), Counter(), []
        self.cached = Counter()  # By the name of the call, in the latest round.

    def wait_for_counters(self):
        """The counters that still disagree with the log after a minute. Hang-ups arrive late."""
        deadline = time.monotonic() + 60
        self.cached.clear()
        while (wrong := self._disagreements()) and time.monotonic() < deadline:
            time.sleep(0.05)
        process = psutil.Process(self.server.process.pid)
        self.usage.append((process.memory_info().rss / 1e6, process.num_fds()))
        return wrong

    def _disagreements(self):
        self.metrics = Counter()
        with request(self.server.url, Call(KEYS[0], "/metrics", None)) as response:
            for family in text_string_to_metric_families(response.read().decode()):
                for sample in family.samples:
                    for label in ((), *zip(sample.labels.values())):
                        self.metrics[sample.name, *label] += sample.value
        for line in map(json.loads, filter(bytes.strip, self._log)):
            self.logged.update(prompt=line["prompt_tokens"], cached=line["cached_tokens"])
            self.logged["generated"] += sum(map(len, line["output_token_ids"]))
            self.cached[line["body"].get("user")] += line["cached_tokens"]
        logged, hits = self.logged, ("prefix_cache_hits", "external_prefix_cache_hits")
        expected = {
            ("vllm:prompt_tokens_total",): logged["prompt"],
            ("vllm:prompt_tokens_cached_total",): logged["cached"],
            tuple(f"vllm:{name}_total" for name in hits): logged["cached"],
            ("vllm:generation_tokens_total",): logged["generated"],
            ("reprise:missed_tokens_total",): logged["prompt"] - logged["cached"],
            ("reprise:tier_damaged_total",): 0,
            ("vllm:num_requests_running", "vllm:num_requests_waiting"): 0,
            ("vllm:kv_cache_usage_perc",): 0,
        }
        return [
            f"{' + '.join(names)} is {total}, not {wanted}."
            for names, wanted in expected.items()
            if (total := sum(self.metrics[name,] for name in names)) != wanted
        ]


class Soak:
    def __init__(self, stack, model, flags, tier_bytes, seed):
        self.counts, self.faults = Counter(), []
        self._traffic, self._rng = Traffic(seed), random.Random(seed)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        flags = [*adapter_flags(model, folder), *flags]
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._store_settings = probe.getsockname()[1], 2 * tier_bytes + 2**21
        self._log = stack.enter_context(open(folder / "log", "ab+"))  # noqa: SIM115
        self._command = [model, *COMMON, *SMALL_POOL, "--request-log", self._log.name]
        self._command += ["--cache-dir", str(folder / "cache"), "--cache-dir-size", str(tier_bytes)]
        self._command += ["--cache-url", f"valkey://127.0.0.1:{self._store_settings[0]}", *flags]
        self._reference = stack.enter_context(launch(model, *COMMON, *REFERENCE, *flags)).url
        self._store, self._server = (stack.enter_context(ExitStack()) for _ in range(2))
        self._store.enter_context(valkey(*self._store_settings))
        self._start()

    def round(self, to_kill):
        calls = [self._traffic.call() for _ in range(BURST)]
        with ThreadPoolExecutor(CLIENTS) as clients:
            pending = [clients.submit(send, self.run.server.url, call) for call in calls]
            pending[self._rng.randrange(BURST // 2)].result()
            if to_kill == "server":
                self.run.server.process.kill()
            elif to_kill == "Valkey":
                self._store.close()
                self._store.enter_context(valkey(*self._store_settings))
        self.counts[f"kills of {to_kill}" if to_kill else "rounds without a kill"] += 1
        if to_kill != "server":
            self.faults += self.run.wait_for_counters()
            self._check_isolation()
        for call, reply in zip(calls, pending, strict=True):
            if fault := self._check(call, reply.result(), to_kill == "server"):
                self.faults.append(f"{fault}: {call}")
        if to_kill == "server":
            self._stop()
            self._start()

    def end(self):
        self.run.server.process.terminate()
        if status := self.run.server.process.wait(120):
            self.faults.append(f"SIGTERM ended the server with status {status}.")
        self._stop()

    def _check_isolation(self):
        """Hits that are known in advance: all within a key and salt, and none across them."""
        salt, hits = str(self._rng.random()), []
        for key, own in ((KEYS[0], salt), (KEYS[0], salt), (KEYS[1], salt), (KEYS[0], salt + "0")):
            body = {"prompt": list(range(100, 140)), "max_tokens": 1, "cache_salt": own}
            call = Call(key, COMPLETIONS, json.dumps(body).encode())
            hits.append(send(self.run.server.url, call).cached_tokens())
        if hits != [0, 39, 0, 0]:
            self.faults.append(f"The isolation check hit {hits} tokens.")

    def _start(self):
        self.run = ServerRun(self._server.enter_context(launch(*self._command)), self._log)

    def _stop(self):
        self._server.close()
        for name, key in EXERCISED.items():
            self.counts[name] += int(self.run.metrics[key])
        if "Traceback" in (stderr := "".join(self.run.server.log)):
            self.faults.insert(0, stderr)

    def _check(self, call, reply, killed):
        reply.complete &= not killed  # A stream may seem to end.
        disconnected = call.timeout or len(reply.events) == call.events
        if (reply.status or 0) >= 500 or not (reply.complete or killed or disconnected):
            return f"It failed with {reply}"
        if not call.name:
            answer = reply.events[0] if reply.complete else {}
            if (route := call.path.partition("?")[0]) in ADMIN_ROUTES:
                self.counts[f"calls of {route}"] += answer.get("success", "id" in answer)
            self._traffic.remember(call, answer)
            return None
        reference = send(self._reference, call.for_reference())
        if not reference.complete or not reply.matches(reference):
            return f"{reply} differs from the reference {reference}"
        self._traffic.remember(call, reference.events[0])
        if reply.complete:
            self._traffic.remember_response(call, reply.events[0], reference.events[0])
            self.counts["continued responses"] += bool(call.continues) and not reply.is_error
        kind = "refusals" if reference.is_error else "answers" if reply.complete else "cut answers"
        self.counts[kind] += 1
        if kind == "answers" and reply.cached_tokens() != self.run.cached[call.name]:
            return f"The log does not have its {reply.cached_tokens()} cached tokens"
        return None


def growth(usage):
    """Faults, if usage grows from the run's second quarter (caches have filled) to its last."""
    if (quarter := len(usage) // 4) < 2:
        yield "There were too few rounds to judge the memory."
        return
    names, allowances = ("MB of memory", "open files"), (0.02, 0.1)
    for name, allowed, values in zip(names, allowances, zip(*usage, strict=True), strict=True):
        early, late = map(statistics.median, (values[quarter : 2 * quarter], values[-quarter:]))
        print(f"{early:9.0f} {name}, and {late:.0f} at the end")
        if late > early * (1 + allowed):
            yield f"From {early:.0f} to {late:.0f} {name} is not flat."


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--rounds", type=int, help="instead of a time, and without judging memory")
    parser.add_argument("--tier-size", default="100M", help="the disk's; Valkey gets twice that")
    parser.add_argument("--seed", type=int, default=0)
    own = list(takewhile("--".__ne__, sys.argv[1:]))
    options, flags = parser.parse_args(own), sys.argv[len(own) + 2 :]
    tier_bytes = parse_size("--tier-size", options.tier_size)
    with ExitStack() as stack:
        soak = Soak(stack, options.model, flags, tier_bytes, options.seed)
        start, rounds, progress = time.monotonic(), 0, 0
        while progress < 1 and not soak.faults:
            soak.round((None, "server", "Valkey")[rounds % 3] if progress < 1 / 3 else None)
            rounds, minutes = rounds + 1, (time.monotonic() - start) / 60
            progress = rounds / options.rounds if options.rounds else minutes / options.minutes
        soak.end()
    for name, count in sorted(soak.counts.items()):
        print(f"{count:9} {name}")
    if not options.rounds and not soak.faults:
        soak.faults += [f"There were no {name}." for name, n in soak.counts.items() if not n]
        soak.faults += growth(soak.run.usage)
    sys.exit("\n\n".join(soak.faults[:3]) or 0)


if __name__ == "__main__":
    main()
