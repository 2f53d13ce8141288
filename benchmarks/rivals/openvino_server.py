"""Just enough HTTP around OpenVINO GenAI's batching pipeline for race.py to time it.

usage: openvino_server.py MODEL_FOLDER PORT [KV_PRECISION]

A reply is two chunks, one at the first token and one at the last, which costs OpenVINO
less than streaming would. Its KV cache is 8-bit unless KV_PRECISION says bf16 or f16.
"""

import itertools
import json
import queue
import sys
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openvino_genai as genai

folder, port, *precision = sys.argv[1:]
scheduling = genai.SchedulerConfig()
scheduling.enable_prefix_caching = True
scheduling.cache_size = 2
scheduling.max_num_seqs = 16
properties = {"KV_CACHE_PRECISION": precision[0]} if precision else {}
pipeline = genai.ContinuousBatchingPipeline(folder, scheduling, "CPU", properties)
tokenizer = pipeline.get_tokenizer()


@dataclass(eq=False)
class Job:
    prompt: str
    max_tokens: int
    prompt_tokens: int = 0
    tokens: list[int] = field(default_factory=list)
    started: threading.Event = field(default_factory=threading.Event)
    finished: threading.Event = field(default_factory=threading.Event)


arrivals: queue.Queue[Job] = queue.Queue()


def generate_forever() -> None:
    running: dict[Job, genai.GenerationHandle] = {}
    ids = itertools.count()
    while True:
        while not running or not arrivals.empty():
            job = arrivals.get()
            config = genai.GenerationConfig(
                max_new_tokens=job.max_tokens, ignore_eos=True, apply_chat_template=False
            )
            prompt = tokenizer.encode(job.prompt, add_special_tokens=False).input_ids
            job.prompt_tokens = prompt.shape[1]
            running[job] = pipeline.add_request(next(ids), prompt, config)
        pipeline.step()
        for job, handle in list(running.items()):
            while handle.can_read():
                for output in handle.read().values():
                    job.tokens += output.generated_ids
                job.started.set()
            if handle.get_status() != genai.GenerationStatus.RUNNING:
                del running[job]
                job.finished.set()


def chatml(messages: list[dict[str, str]]) -> str:
    """SmolLM2's chat template."""
    turns = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in messages)
    return turns + "<|im_start|>assistant\n"


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"data": [{"id": "openvino"}]}')

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        job = Job(body.get("prompt") or chatml(body["messages"]), body["max_tokens"])
        arrivals.put(job)
        self.send_response(200)
        self.end_headers()
        job.started.wait()
        self.send_chunk({"choices": [{"text": "", "finish_reason": "first token"}]})
        job.finished.wait()
        usage = {"prompt_tokens": job.prompt_tokens, "completion_tokens": len(job.tokens)}
        self.send_chunk({"choices": [{"text": tokenizer.decode(job.tokens)}], "usage": usage})

    def send_chunk(self, chunk: dict[str, object]) -> None:
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())


threading.Thread(target=generate_forever, daemon=True).start()
ThreadingHTTPServer.request_queue_size = 64
ThreadingHTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()
