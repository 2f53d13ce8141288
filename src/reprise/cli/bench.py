"""`reprise bench`"""

import json
import random
import re
import signal
from collections import defaultdict
from contextlib import ExitStack
from itertools import product
from typing import Annotated, Literal, get_args

from cyclopts import Parameter

from reprise.bench.launch import launch
from reprise.bench.workloads import WORKLOADS, words
from reprise.errors import InvalidValue
from reprise.validation import require_integer

WorkloadName = Literal["system-prompt", "document-qa", "multi-turn", "no-reuse"]


def bench(
    *targets: str,
    workloads: Annotated[
        tuple[WorkloadName, ...], Parameter(consume_multiple=True, negative="", show_default="all")
    ] = get_args(WorkloadName),
    model: str | None = None,
    rounds: int = 1,
    prefix_tokens: int = 1000,
    output_tokens: int = 32,
    api_key: Annotated[str | None, Parameter(env_var="VLLM_API_KEY")] = None,
    as_json: Annotated[bool, Parameter(name="--json", negative="")] = False,
) -> None:
    """Time prefix workloads. The servers take turns, on the same new prompts.

    Args:
        targets: OpenAI-compatible servers, as URL or NAME=URL. Or a model, to run with caching on
            and off, and no drafts.
        workloads: Which workloads to run.
        model: The model to ask the servers for. By default, the first that each lists.
        rounds: How many times to run each.
        prefix_tokens: About how long a system prompt or a document is.
        output_tokens: How long each answer is.
        api_key: Sent to the servers as a bearer token.
        as_json: Print JSON instead of a table and a chart.
    """
    from tqdm import tqdm

    from reprise.bench.client import Client
    from reprise.bench.measure import Measurement
    from reprise.bench.report import print_report

    require_integer("rounds", rounds, 1)
    require_integer("prefix_tokens", prefix_tokens, 4, 10**7)
    require_integer("output_tokens", output_tokens, 1)
    measurements: defaultdict[tuple[str, str], Measurement] = defaultdict(Measurement)
    rng = random.Random()
    # SIGTERM unwinds like Ctrl-C, so that the servers started here are stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack:
        urls = _servers(targets, stack)
        clients = {name: Client(url, api_key, model) for name, url in urls.items()}
        for client in clients.values():
            client.ask([{"role": "user", "content": words(rng, 64)}], 4)  # A warm-up.
        for name, _ in tqdm(list(product(workloads, range(rounds))), leave=False, disable=None):
            workload = WORKLOADS[name](rng, prefix_tokens)
            for server, client in clients.items():
                measurements[name, server].run(client, workload, output_tokens)
    results = [
        {"workload": workload, "server": server, **measurement.summary()}
        for (workload, server), measurement in measurements.items()
    ]
    if as_json:
        print(json.dumps({"results": results}, indent=2))
    else:
        print_report(results)


def _servers(targets: tuple[str, ...], stack: ExitStack) -> dict[str, str]:
    """Each server's URL by its name. For a model, two servers are started."""
    from reprise.config import EngineConfig
    from reprise.engine.opening import download
    from reprise.models.hub import open_model

    found = [re.fullmatch(r"(?:([^=/]+)=)?(https?://.+)", target) for target in targets]
    if targets and all(found):
        return {match[1] or match[2]: match[2] for match in found if match}
    if len(targets) != 1:
        raise InvalidValue(
            "Give one model, or the URLs of running servers, such as http://127.0.0.1:8000."
        )
    download(source := open_model(targets[0]), EngineConfig(), copies=2)
    # With drafts, what the answers happen to repeat would count as well.
    command = str(source.path), "--no-speculation"
    return {
        "caching on": stack.enter_context(launch(*command)).url,
        "caching off": stack.enter_context(launch(*command, "--no-enable-prefix-caching")).url,
    }
