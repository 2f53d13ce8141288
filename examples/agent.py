"""An agent on a running server. Each step reuses the tools and all earlier calls and results.

Run: pip install openai; python examples/agent.py [URL]
"""

import argparse
import inspect
import json

from openai import OpenAI

TASKS = ("What is the weather in Lisbon?", "When is the next train to Porto?")
WEATHER = {"Lisbon": "sunny, 24 degrees", "Porto": "rainy, 16 degrees"}
TRAINS = {"Lisbon": "9:05", "Porto": "10:40"}


def get_weather(city):
    """Get the weather in a city."""
    return f"The weather in {city} is {WEATHER.get(city, 'unknown')}."


def next_train(city):
    """Get the time of the next train to a city."""
    return f"The next train to {city} leaves at {TRAINS.get(city, 'an unknown time')}."


def tell_user(answer):
    """Tell the user the answer, once a tool has returned it."""
    return "Done."


def describe(function):
    names = list(inspect.signature(function).parameters)
    parameters = {
        "type": "object",
        "properties": {name: {"type": "string"} for name in names},
        "required": names,
        "additionalProperties": False,
    }
    about = {"name": function.__name__, "description": function.__doc__, "parameters": parameters}
    return {"type": "function", "function": about}


FUNCTIONS = {function.__name__: function for function in (get_weather, next_train, tell_user)}
TOOLS = [describe(function) for function in FUNCTIONS.values()]
# The `tool_choice` of each step. A small model would keep calling tools, so the last step forces
# it to answer. Give a larger model more steps.
STEPS = ("required", {"type": "function", "function": {"name": "tell_user"}})

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000")
client = OpenAI(base_url=f"{parser.parse_args().url}/v1", api_key="none")
model = client.models.list().data[0].id
messages = [{"role": "system", "content": "You are a travel assistant."}]

for task in TASKS:
    print(f"> {task}")
    messages.append({"role": "user", "content": task})
    for choice in STEPS:
        reply = client.chat.completions.create(
            model=model,
            messages=messages,
            tools=TOOLS,  # The same at every step, so that they always hit.
            tool_choice=choice,
            parallel_tool_calls=False,
            temperature=0,
            max_tokens=80,
        )
        message, usage = reply.choices[0].message, reply.usage
        (call,) = message.tool_calls
        name, arguments = call.function.name, call.function.arguments
        result = FUNCTIONS[name](**json.loads(arguments))
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": result}]
        print(f"{name}({arguments}) -> {result}")
        cached = usage.prompt_tokens_details.cached_tokens
        print(f"[{cached} of {usage.prompt_tokens} prompt tokens cached]\n")
        if name == "tell_user":
            break
