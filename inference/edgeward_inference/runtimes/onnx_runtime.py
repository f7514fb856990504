"""ONNX Runtime on the CPU, on a GPU through MIGraphX, on an NPU through Vitis AI, or through a plug-in."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime as ort

from edgeward_bundles.folder import BundleFolder
from edgeward_bundles.manifest import Variant, has_batch
from edgeward_inference.runtimes import onnx_session
from edgeward_inference.runtimes.base import Runtime
from edgeward_inference.runtimes.onnx_plugins import plugin_device, usable_plugins
from edgeward_inference.runtimes.onnx_providers import (
    MIGRAPHX_CACHE,
    PLUGIN_PREFIX,
    PROVIDERS,
    ProfileEvent,
    cache_key,
    copy_host_cache,
    driver_identity,
    provider_options,
    provider_share,
    run_in_sizes,
)
from edgeward_inference.runtimes.onnx_session import OnnxSession, UnknownOption
from edgeward_inference.runtimes.windows_ml import catalog_device, catalog_providers
from edgeward_inference.tensors import Tensors
from edgeward_overlays.programming.kernel import find_kernel
from edgeward_protocol import capabilities
from edgeward_protocol.errors import EdgewardError
from edgeward_protocol.wire import decode

log = logging.getLogger(__name__)


class OnnxRuntime(Runtime):
    """The runtime `onnxruntime`."""

    @staticmethod
    def available() -> capabilities.Runtime:
        return capabilities.Runtime(
            name="onnxruntime",
            version=ort.__version__,
            providers=tuple(dict.fromkeys((*_providers(), *catalog_providers(), *usable_plugins()))),
            max_ir_version=onnx_session.max_ir_version(),
            max_opset=onnx_session.max_opset(),
        )

    def load(self, variant: Variant, release: BundleFolder, *, cache: Path, threads: int | None) -> None:
        if variant.model is None:
            raise EdgewardError(f'variant "{variant.name}" has no model for ONNX Runtime')
        device = _device_of(variant.provider)
        if device is None and variant.provider not in _providers():
            raise EdgewardError(
                f'ONNX Runtime {ort.__version__} has no provider "{variant.provider}" here, '
                f"only {', '.join(_providers())}"
            )
        self._provider: str = device.ep_name if device else PROVIDERS[variant.provider]
        drivers = driver_identity()
        if device and variant.provider in PROVIDERS:
            # Windows Update replaces the provider without the runtime.
            drivers.append(catalog_providers()[variant.provider].version)
        compiled = cache / cache_key(variant, ort.__version__, drivers)
        is_accelerated = variant.provider != "cpu"
        self.is_reentrant = not is_accelerated
        self._keeps_sizes, self._is_warm = is_accelerated and has_batch(variant), False
        self._sizes: set[int] = set()
        if is_accelerated:
            # MIGraphX crashes on a cache folder that does not exist.
            compiled.mkdir(exist_ok=True)
        if variant.provider == "vaiml":
            copy_host_cache(variant, release, compiled)
        open_session = partial(
            OnnxSession,
            release.file(variant.model),
            provider=self._provider,
            device=device,
            threads=threads,
            profile=compiled / "profile" if is_accelerated else None,
        )
        options = provider_options(variant, release, compiled, ort.__version__)
        try:
            self._session = open_session(options=options)
        except UnknownOption as refusal:
            # The version does not tell: AMD's build of 1.22 has the option, and Microsoft's source does not. Older
            # builds can save one program, under names that vary, and would load it for any input shape.
            if refusal.option != MIGRAPHX_CACHE:
                raise
            log.warning("this MIGraphX has no model cache, so it compiles at each start; that of ROCm 7 has one")
            del options[MIGRAPHX_CACHE]
            self._session = open_session(options=options)

    def run(self, inputs: Tensors) -> Tensors:
        if self._is_warm and self._sizes:
            return run_in_sizes(self._session.run, inputs, self._sizes)
        if self._keeps_sizes:
            self._sizes |= {len(array) for array in inputs.values()} - {0}
        return self._session.run(inputs)

    def placement(self) -> float | None:
        self._is_warm = True
        if self._provider == PROVIDERS["cpu"]:
            return None
        # Any other size would be compiled while cameras wait.
        self.max_batch = min(self._sizes - {1}, default=1)
        profile = self._session.end_profile()
        events = decode(profile.read_bytes(), list[ProfileEvent], "ONNX Runtime's profile")
        profile.unlink()
        return provider_share(events, self._provider)


def _device_of(provider: str) -> Any:
    """Register a plug-in or a provider of Windows ML, and return its device. A built-in provider needs none."""
    if provider.startswith(PLUGIN_PREFIX):
        return plugin_device(provider)
    return catalog_device(provider) if provider not in _providers() and provider in catalog_providers() else None


def _providers() -> tuple[str, ...]:
    """Return the built-in providers that work here. The board decides which of its two names Vitis AI has."""
    is_gen_2 = "amd,versal2" in find_kernel().read("sys/firmware/devicetree/base/compatible")
    absent, installed = "vitisai" if is_gen_2 else "vaiml", ort.get_available_providers()
    return tuple(name for name, provider in PROVIDERS.items() if provider in installed and name != absent)
