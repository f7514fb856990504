"""`edgeward infer`."""

from pathlib import Path

import click

from edgeward.client import Client
from edgeward.commands.options import PATH
from edgeward.commands.tables import print_table
from edgeward.inference import Inference
from edgeward_system.commandline import json_option, print_json, say

_VALUES_SHOWN = 8


@click.command()
@click.argument("device")
@click.argument("name")
@click.argument("given", metavar="INPUT", type=PATH)
@click.option(
    "--output", type=click.Path(dir_okay=False, path_type=Path), metavar="F.npz", help="Save the raw tensors by name."
)
@json_option
def infer(device: str, name: str, given: Path, output: Path | None, as_json: bool) -> None:
    """Run one input, a picture or a .npy or .npz file, on the workload NAME of one device."""
    answer = Client().infer(device, name, given)
    if output:
        from edgeward_inference.tensor_files import write_tensors

        write_tensors(output, answer.outputs)
    if as_json:
        described = [{"name": one.name, "dtype": one.dtype, "shape": one.shape} for one in answer.tensors]
        keys = ("version", "variant", "latency_ms", "simulated", "results")
        print_json({**{key: getattr(answer, key) for key in keys}, "outputs": described})
        return
    mark = " (simulated)" if answer.simulated else ""
    say(f'{name}:{answer.version} as "{answer.variant}" on {device}, in {answer.latency_ms:.3g} ms{mark}')
    if answer.results:
        rows = [
            (one.label, f"{one.score:.3f}", one.box and " ".join(f"{edge:.0f}" for edge in one.box))
            for one in answer.results
        ]
        print_table(("label", "score", "box"), rows)
    elif answer.has_task:
        say("Nothing was found.")
    else:
        _show_tensors(answer)


def _show_tensors(answer: Inference) -> None:
    rows = []
    for name, array in answer.outputs.items():
        values = " ".join(
            f"{one:.5g}" if isinstance(one, float) else str(one) for one in array.flat[:_VALUES_SHOWN].tolist()
        )
        rows.append((name, array.dtype, list(array.shape), values + (" ..." if array.size > _VALUES_SHOWN else "")))
    print_table(("output", "type", "shape", "values"), rows)
