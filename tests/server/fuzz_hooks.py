"""For schemathesis. Its sample bodies have every field, and these would get nearly all refused."""

import schemathesis

STAND_INS = {"prompt": "Hi", "input": "Hi", "messages": [{"role": "user", "content": "Hi"}]}


@schemathesis.hook
def before_call(context, case, kwargs):
    if not isinstance(body := case.body, dict):
        return
    if not body.get("stream"):
        body.pop("stream_options", None)
    for name in [name for name, value in body.items() if value in ("", [], {})]:
        del body[name]
        if name in STAND_INS:
            body[name] = STAND_INS[name]
