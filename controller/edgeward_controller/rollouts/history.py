"""What a device should run, from the deployments whose selectors match it. The newest wins."""

from collections.abc import Container, Iterable

from edgeward_protocol.api.deployments import Action


def lineage(steps: Iterable[tuple[Action, str | None]], unfit: Container[str]) -> list[str]:
    """The manifests that rollbacks would pass through, oldest first; the last is the one to run.

    `steps` are actions with their manifests, oldest first. A rollback passes over `unfit` manifests, and where
    nothing is left to return to it changes nothing.
    """
    line: list[str] = []
    for action, manifest in steps:
        if action is Action.REMOVE:
            line = []
        elif manifest is None:
            line = earlier(line, unfit) or line
        elif action is Action.DEPLOY:
            line = [*(other for other in line if other != manifest), manifest]
        elif manifest in line:
            line = line[: line.index(manifest) + 1]
        else:
            line = [*line[:-1], manifest]
    return line


def earlier(line: list[str], unfit: Container[str]) -> list[str]:
    """The lineage after one rollback; empty if there is nothing to return to."""
    rest = line[:-1]
    while rest and rest[-1] in unfit:
        rest.pop()
    return rest
