"""Puts a bundle's task together."""

from pathlib import Path

from msgspec import structs
from PIL import Image

from edgeward_bundles.task import Task
from edgeward_compiler.proofs.reference import Reference
from edgeward_compiler.recipes.labels import labels_in, read_labels
from edgeward_compiler.recipes.places import Origin
from edgeward_compiler.recipes.recipe import TaskKeys
from edgeward_compiler.tasks.settling import settle_task
from edgeward_inference.tasks.preparing import prepare
from edgeward_protocol.errors import BadInput


def make_task(keys: TaskKeys, reference: Reference, origin: Origin, labels_file: Path | None) -> Task:
    def output_shapes(task: Task) -> dict[str, tuple[int, ...]]:
        spec = reference.model.inputs[0]
        tensor, _ = prepare(Image.new("RGB", task.size), task, spec)
        return {name: output.shape for name, output in reference.session.run({spec.name: tensor}).items()}

    try:
        task, classes = settle_task(keys, reference.model.inputs, output_shapes)
    except BadInput as error:
        raise BadInput(f"{origin.path}: {error}") from None
    if labels_file is None and isinstance(keys.labels, str):
        labels_file = origin.find(keys.labels, "labels under [task]")
    if labels_file:
        labels = read_labels(labels_file)
    elif isinstance(keys.labels, tuple):
        labels = keys.labels
    else:
        own = labels_in(reference.model.metadata)
        return structs.replace(task, labels=own if classes in (None, len(own)) else ())
    if classes not in (None, len(labels)):
        raise BadInput(
            f"{labels_file or origin.path} has {len(labels)} labels, but {reference.path.name} has {classes} classes: "
            "give one label for each, in the model's order, with no heading"
        )
    return structs.replace(task, labels=labels)
