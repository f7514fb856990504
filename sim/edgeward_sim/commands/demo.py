"""`edgeward demo`."""

from pathlib import Path

import click

from edgeward_system.commandline import json_option


@click.command()
@click.option("--headless", is_flag=True, help="Print the outcome and exit.")
@click.option("--model", type=click.Path(exists=True, path_type=Path), help="Your own .onnx file or bundle.toml.")
@click.option(
    "--task", type=click.Choice(["classify", "detect", "segment"]), help="Of your model, if its shapes do not tell."
)
@click.option("--labels", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="Its class names.")
@json_option
def demo(headless: bool, model: Path | None, task: str | None, labels: Path | None, as_json: bool) -> None:
    """Deploy a real model to a simulated fleet, and run it on photographs.

    The first run downloads ResNet-18 from Hugging Face. On a terminal it then opens `edgeward top`. The fleet stays
    up until you quit, for commands from a second terminal.
    """
    from edgeward_sim.demo.showing import run_demo

    run_demo(model, task, labels, headless=headless, as_json=as_json)
