"""Selectors over many devices, without flattening capabilities that they do not ask about."""

from functools import lru_cache

import msgspec

from edgeward_controller.alerts.conditions import Observed
from edgeward_protocol.capabilities import Capabilities
from edgeward_protocol.mqtt.reported import Identity
from edgeward_protocol.selectors import Facts, Selector, device_facts, parse_selector

_DEEP_KEYS = frozenset(Capabilities.__struct_fields__) - {"kind", "simulated"}


@lru_cache(maxsize=1024)
def _parsed(text: str) -> tuple[Selector, bool]:
    selector = parse_selector(text)
    return selector, any(term.key.partition(".")[0] in _DEEP_KEYS for term in selector.terms)


class Matcher:
    """For one evaluation."""

    def __init__(self) -> None:
        self._facts: dict[tuple[str, bool], Facts] = {}

    def matches(self, text: str, device: Observed) -> bool:
        if text == "all":
            return True
        selector, is_deep = _parsed(text)
        if (facts := self._facts.get((device.id, is_deep))) is None:
            facts = self._facts[device.id, is_deep] = _facts_of(device, is_deep)
        return selector.matches(facts)


def _facts_of(device: Observed, is_deep: bool) -> Facts:
    if is_deep:
        text = device.identity_text
        capabilities = msgspec.json.decode(text, type=Identity).capabilities if text else Capabilities()
        return device_facts(device.id, device.name, device.online, device.labels, capabilities)
    return {
        "kind": (device.outline.kind,),
        "simulated": (str(device.outline.simulated).lower(),),
        **{key: (value,) for key, value in device.labels.items()},
        "id": (device.id,),
        "name": (device.name,),
        "online": (str(device.online).lower(),),
    }
