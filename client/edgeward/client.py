"""The SDK's entry point, which adds the workflows `deploy`, `apply` and `describe` to the API calls."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import structs

from edgeward.base_client import BaseClient
from edgeward.benches import suite_name
from edgeward.deployments.local_build import BuildOptions
from edgeward.deployments.task_inheritance import open_update
from edgeward.deployments.wait import Waiting
from edgeward.fleet_file.results import Applied
from edgeward_bundles.task import TaskChoice
from edgeward_protocol.api.deployments import (
    DeployRequest,
    Policy,
    PreviewRequest,
    Status,
)
from edgeward_protocol.errors import BadInput
from edgeward_protocol.names import check_word
from edgeward_protocol.quantities import parse_share

Location = str | os.PathLike[str]


class Client(BaseClient):
    """A connection to one controller. It is a context manager, and is safe to share between threads.

    Further calls are grouped in the attributes `agents`, `alerts`, `benches`, `bundles`, `consumers`, `ground_truth`,
    `leases`, `logs`, `records`, `scenes`, `sinks`, `sources`, `telemetry` and `webhooks`. A `selector` is `all`, a
    device name, or terms such as `site=berlin`.

    Every error is an `EdgewardError`. Any call may raise `BadInput` (with `NotFound` and `Conflict` below it),
    `Forbidden` if the token's role or scope does not allow it, or `Unreachable`, which is worth a retry.

    Args:
        url: The controller's address. With no arguments, the client finds the controller as the commands do.
        token: An API token from `edgeward token create --role`.
        home: A folder to read credentials from, in place of `EDGEWARD_HOME`.
        lease: The id of a lease that every call carries. Without `token` or `home`, it defaults to `EDGEWARD_LEASE`.
        proxy: The URL of an HTTP proxy, or `none`.
    """

    def deploy(
        self,
        source: Location,
        *,
        to: str,
        name: str | None = None,
        version: str | None = None,
        task: str | None = None,
        labels: Location | None = None,
        samples: Location | None = None,
        key: Location | None = None,
        policy: Policy | None = None,
        inherit: bool = True,
        require_bench: Location | None = None,
        variant: str | None = None,
        dry_run: bool = False,
        wait: bool | Waiting = False,
        inherit_task: bool = True,
        on_built: Callable[[Sequence[TaskChoice]], object] = lambda _: None,
    ) -> Status:
        """Build, sign and push a bundle, and roll it out to the selected devices.

        Args:
            source: A bundle.toml or its folder, an .onnx file, a built bundle, or a pushed `name:version`.
            to: A selector, such as `site=berlin`.
            name: The workload's name. The default is the bundle's or the file's.
            version: The default is the bundle's, or one derived from its content.
            task: `classify`, `detect` or `segment`, for a model that takes pictures.
            labels: A file of class names, one on each line.
            samples: A folder of pictures or tensors for the proof.
            key: The file of the bundle key to sign with.
            policy: The rollout's waves, gates and limits.
            inherit: Take what `policy` omits from the previous deployment.
            require_bench: Deploy only variants that passed this suite, given by name or path.
            variant: Devices take this variant or none, in place of their fastest. It overrides that of `policy`.
            dry_run: Report which device would get which variant and could carry its cameras, and change nothing.
            wait: True or a `Waiting`, to return only when the devices run the version.
            inherit_task: A bare model takes the task, labels and samples that it omits from the serving version.
            on_built: Called with how the model was read, before anything is pushed.

        Returns:
            The deployment's status: its final one if `wait` is set.

        Raises:
            BadInput: The model is ambiguous, or no longer fits what it inherits.
            DeploymentFailed: `wait` is set and too few devices run the new version.
        """
        policy = policy or Policy()
        suite = policy.require_bench if require_bench is None else require_bench
        policy = structs.replace(policy, require_bench=None if suite is None else suite_name(suite) if suite else "")
        policy = structs.replace(policy, variant=policy.variant if variant is None else check_word(variant, "variant"))
        # The cheap checks come before the slow build, and before anything is stored.
        selected = self.api.post(Status, PreviewRequest(selector=to, policy=policy), "deployments", "previews").devices
        total = len(selected)
        if isinstance(wait, Waiting) and parse_share(wait.min_ready, total) > total:
            raise BadInput(f'--min-ready is {wait.min_ready}, but selector "{to}" matches only {total}')
        options = BuildOptions(name, version, task, _path(labels), _path(samples))
        source = os.fspath(source)
        opened = open_update(self, source, options, selected) if inherit_task else self.bundles.open(source, options)
        with opened as release:
            on_built(release.choices)
            if dry_run:
                preview = PreviewRequest(selector=to, manifest=release.payload, policy=policy, inherit=inherit)
                return self.api.post(Status, preview, "deployments", "previews")
            if release.sources is not None:
                self.bundles.push_release(release, _path(key))
        request = DeployRequest(name=release.name, version=release.version, selector=to, policy=policy, inherit=inherit)
        return self._finish(self.api.post(Status, request, "deployments"), wait)

    def apply(
        self,
        file: Location,
        *,
        dry_run: bool = False,
        prune: bool = False,
        secrets: bool = True,
        key: Location | None = None,
        wait: bool | Waiting = False,
        review: Callable[[Applied], object] = lambda _: None,
        on_made: Callable[[Applied], object] = lambda _: None,
    ) -> Applied:
        """Change the fleet to match a fleet file.

        Args:
            dry_run: Compute the diff, and change nothing.
            prune: Also remove what the file does not list.
            secrets: If False, a dry run reads no variables and compares no passwords or webhooks.
            key: The file of the bundle key to sign with.
            wait: True or a `Waiting`, to wait for every deployment in the file.
            review: Called with the diff before any change. It may raise to cancel.
            on_made: Called with the result after the changes, before any wait.

        Raises:
            BadInput: The file is invalid. Nothing was changed.
            ApplyFailed: A change or the wait failed. Its `applied` says how far it got.
        """
        from edgeward.fleet_file.apply import ApplyOptions, apply

        return apply(self, Path(file), ApplyOptions(dry_run, prune, secrets, _path(key), wait), review, on_made)

    def describe(self) -> str:
        """Return the fleet as the text of a file for `apply`, with a variable in place of each secret."""
        from edgeward.fleet_file.apply import read_live_fleet
        from edgeward.fleet_file.export import describe

        return describe(read_live_fleet(self, webhooks=self.whoami().role == "admin"))


def _path(location: Location | None) -> Path | None:
    return None if location is None else Path(location)
