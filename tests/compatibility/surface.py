"""What programs can rely on, as sets of lines that a later release may only add to."""

import inspect

import click

import edgeward
from edgeward.commands.main import COMMANDS
from edgeward_agent.commands.main import COMMANDS as AGENT_COMMANDS
from edgeward_system.lazy_commands import LazyGroup


def command_lines():
    yield from _command("edgeward", LazyGroup(COMMANDS, help="", entry_point_group="edgeward.commands"))
    yield from _command("edgeward-agent", LazyGroup(AGENT_COMMANDS, help=""))


def _command(path, command):
    yield path
    for position, argument in enumerate(one for one in command.params if isinstance(one, click.Argument)):
        yield f"{path} argument {position} {argument.name}"
    for option in (one for one in command.params if isinstance(one, click.Option)):
        for flag in (*option.opts, *option.secondary_opts):
            yield f"{path} {flag}" + ("" if option.is_flag else " VALUE")
            yield from (f"{path} {flag} {choice}" for choice in getattr(option.type, "choices", ()))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from _command(f"{path} {name}", command.get_command(context, name))


def sdk_lines(client):
    yield from edgeward.__all__
    for path, part in {"client": client, **{f"client.{name}": getattr(client, name) for name in PARTS}}.items():
        for name, method in inspect.getmembers(part, inspect.ismethod):
            if name == "__init__" or not name.startswith("_"):
                yield f"{path}.{name}"
                for position, one in enumerate(inspect.signature(method).parameters.values()):
                    yield f"{path}.{name}({one.name}=)"
                    if one.kind is one.POSITIONAL_OR_KEYWORD:
                        yield f"{path}.{name}({one.name} at {position})"
                    if one.default is not one.empty:
                        yield f"{path}.{name}({one.name} may be left out)"


PARTS = ("bundles", "sources", "consumers")


def route_lines(document):
    """From the OpenAPI document: each route, with every key that it takes or gives."""
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {path}"
            yield from (f"{route} ?{one['name']}" for one in operation.get("parameters", ()))
            for content in operation.get("requestBody", {}).get("content", {}).values():
                yield from (f"{route} takes {key}" for key in _keys(document, content["schema"]))
            for status, response in operation["responses"].items():
                if status.startswith("2"):
                    yield f"{route} gives {status}"
                    for content in response.get("content", {}).values():
                        yield from (f"{route} gives {key}" for key in _keys(document, content.get("schema", {})))


def _keys(document, schema, path=""):
    if reference := schema.get("$ref"):
        schema = document["components"]["schemas"][reference.rpartition("/")[2]]
    for name, inner in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from _keys(document, inner, f"{path}.{name}")
    for inner in (schema.get("items"), schema.get("additionalProperties"), *schema.get("oneOf", ())):
        if isinstance(inner, dict):
            yield from _keys(document, inner, path)


def surface(client):
    return {*command_lines(), *sdk_lines(client), *route_lines(client.api.get(dict, "openapi.json"))}
