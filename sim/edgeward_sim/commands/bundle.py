"""`edgeward sim bundle`."""

from pathlib import Path
from typing import Any

import click

from edgeward.commands.options import PATH, build_options
from edgeward_system.commandline import json_option, print_json, say


@click.command()
@click.argument("model", type=PATH)
@click.argument("kinds", metavar="KIND...", nargs=-1, required=True)
@click.option("--output", "-o", required=True, type=click.Path(file_okay=False, path_type=Path), metavar="DIR")
@build_options
@json_option
def bundle(model: Path, kinds: tuple[str, ...], output: Path, name: str | None, as_json: bool, **options: Any) -> None:
    """Make a bundle of an ONNX model for simulated boards, with stand-in overlays and .xmodel files."""
    from edgeward_compiler.building import default_name
    from edgeward_sim.mixed_bundle import write_mixed_bundle

    recipe = write_mixed_bundle(model, output, kinds, name=name or default_name(model), **options)
    if as_json:
        print_json({"path": str(recipe)})
    else:
        say(f"Wrote {recipe}. Real devices take none of its stand-ins.")
