"""Describes the arguments, flags and routes of whichever Raywake is imported, from the outside."""

import inspect
import os
import re
import socket
import subprocess
from tempfile import TemporaryDirectory

import requests
import torch

import raywake
from raywake.data import BatchSampler, Loader
from raywake.optim import SGD, Adam, AdamW
from raywake.streaming import ShardWriter, StreamingDataset
from releases import COMMAND, command

UNKNOWN = "no_such_key"
_PLAIN = type(None), bool, int, float, str, tuple


def parameters(function):
    """By name: the kind, the position, and the default. One that is no plain value is "some"."""
    found = {}
    for position, item in enumerate(inspect.signature(function).parameters.values()):
        default = repr(item.default) if isinstance(item.default, _PLAIN) else "some"
        found[item.name] = {
            "kind": item.kind.name,
            "position": position,
            "default": None if item.default is item.empty else default,
        }
    return found


def instances():
    """For the attributes that only an instance has."""
    model = torch.nn.Linear(2, 1)
    optimizers = [kind(model.parameters(), lr=0.1) for kind in (SGD, Adam, AdamW)]
    with TemporaryDirectory() as folder:
        with ShardWriter(folder, {"id": "int"}) as writer:
            writer.write({"id": 0})
        data = writer, StreamingDataset(folder), Loader([0], 1), BatchSampler([0], 1)
    made = *optimizers, *data, raywake.EMA(model), raywake.Task(), raywake.Context()
    return {type(item).__name__: item for item in made}


def _entries(text, heading):
    """Under a heading of `--help`: each entry's first column, and its description on one line."""
    section = text.partition(f"\n{heading}:\n")[2].partition("\n\n")[0]
    entries = [re.split(r"\s{2,}", entry.strip()) for entry in re.split(r"\n(?=  \S)", section) if entry]
    return [(first, " ".join(rest)) for first, *rest in entries]


def commands(*words):
    """Each command's arguments in order, and its flags under each spelling."""
    text, flags = command(*words, "--help"), {}
    for first, description in _entries(text, "Options"):
        spellings = re.findall(r"(?:^| )(--?\w[\w-]*)", first)
        default = re.search(r"\[default: (.*?)[;\]]", description)
        for spelling in spellings:
            flags[spelling] = {
                "takes_value": not first.endswith(spellings[-1]),
                "required": "required]" in description,
                "default": default and default[1],
            }
    arguments = [
        {"required": "required]" in description, "many": "..." in first}
        for first, description in _entries(text, "Arguments")
    ]
    found = {" ".join(("raywake", *words)): {"arguments": arguments, "flags": flags}}
    for name, _ in _entries(text, "Commands"):
        found |= commands(*words, name)
    return found


def _fields(schema, components, path):
    """The path of each value in a JSON schema, with its type, and whether it is required."""
    if "$ref" in schema:
        schema = components[schema["$ref"].rpartition("/")[2]]
    for choice in schema.get("anyOf", ()):
        yield from _fields(choice, components, path)
    if "type" in schema:
        yield f"{path}: {schema['type']}", False
    for name, inner in schema.get("properties", {}).items():
        yield f"{path}.{name}", name in schema.get("required", ())
        yield from _fields(inner, components, f"{path}.{name}")
    for inner in (schema.get("items"), schema.get("additionalProperties")):
        if isinstance(inner, dict):
            yield from _fields(inner, components, f"{path}[]")


def _route(operation, components):
    def body(part, path):
        for media, content in part.get("content", {}).items():
            yield from _fields(content.get("schema", {}), components, f"{path} {media}")

    request = operation.get("requestBody", {})
    takes = {"body": request.get("required", False)} if request else {}
    takes |= dict(body(request, "body"))
    for item in operation.get("parameters", ()):
        takes[name := f"{item['in']} {item['name']}"] = item.get("required", False)
        takes |= dict(_fields(item["schema"], components, name))
    gives = [*operation["responses"]]
    for status, response in operation["responses"].items():
        gives += dict(body(response, status))
    return {"takes": takes, "gives": gives}


def routes():
    """From a real `raywake serve`, whose cluster is a port that is held here and takes no connection."""
    with socket.socket() as closed, TemporaryDirectory() as store:
        closed.bind(("127.0.0.1", 0))
        options = "--port", "0", "--store", store, "--address", f"http://127.0.0.1:{closed.getsockname()[1]}"
        env = os.environ | {"RAYWAKE_TOKEN": ""}
        with subprocess.Popen([*COMMAND, "serve", *options], env=env, stdout=subprocess.PIPE) as server:
            try:
                url = server.stdout.readline().decode().strip()
                page, api = (requests.get(url + path, timeout=60) for path in ("/", "/v1/openapi.json"))
            finally:
                server.kill()
    api = api.json()
    return {"GET /": {"takes": {}, "gives": [str(page.status_code)]}} | {
        f"{method.upper()} {path}": _route(operation, api["components"]["schemas"])
        for path, operations in api["paths"].items()
        for method, operation in operations.items()
    }
