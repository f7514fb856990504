"""Alerts, their rules and silences, and webhooks."""

import math

from edgeward.api import Api
from edgeward_protocol.api.alerts import (
    MAX_SILENCE_S,
    Alert,
    Named,
    Rule,
    RuleChange,
    Severity,
    Silence,
    SilenceRequest,
    Webhook,
    WebhookRequest,
)
from edgeward_protocol.errors import BadInput
from edgeward_protocol.names import check_word


class Alerts:
    def __init__(self, api: Api) -> None:
        self._api = api

    def __call__(self, selector: str = "all", *, pending: bool = False) -> list[Alert]:
        """Those that fire, the critical ones first. With `pending`, also those still in their hold time."""
        return self._api.get(list[Alert], "alerts", selector=selector, pending=pending)

    def rules(self) -> list[Rule]:
        return self._api.get(list[Rule], "alerts", "rules")

    def set_rule(self, change: RuleChange) -> Rule:
        check_word(change.name, "rule name")
        # JSON would carry them as null, which means no change.
        if not all(math.isfinite(level) for level in (change.threshold, change.clear) if level is not None):
            raise BadInput("--threshold and --clear must be finite numbers")
        return self._api.post(Rule, change, "alerts", "rules")

    def remove_rule(self, name: str) -> list[Rule]:
        """A default rule returns to its default. Gives the rules that remain."""
        return self._api.post(list[Rule], Named(check_word(name, "rule name")), "alerts", "rules", "removals")

    def silence(self, selector: str, *, seconds: float, rule: str | None = None, reason: str = "") -> Silence:
        rule = None if rule is None else check_word(rule, "rule name")
        if not 0 < seconds <= MAX_SILENCE_S:
            raise BadInput(f"--for is {seconds:g} s: a silence must last for some time, and at most 365 days")
        request = SilenceRequest(selector=selector, seconds=seconds, rule=rule, reason=reason)
        return self._api.post(Silence, request, "alerts", "silences")

    def silences(self) -> list[Silence]:
        return self._api.get(list[Silence], "alerts", "silences")

    def unsilence(self, silence_id: str) -> Silence:
        return self._api.post(Silence, Named(check_word(silence_id, "silence id")), "alerts", "silences", "removals")


class Webhooks:
    """For admins."""

    def __init__(self, api: Api) -> None:
        self._api = api

    def __call__(self) -> list[Webhook]:
        return self._api.get(list[Webhook], "webhooks")

    def add(self, name: str, url: str, *, severity: Severity = "warning", group_s: float = 30) -> Webhook:
        """The answer holds the secret that signs its requests, which is not shown again."""
        request = WebhookRequest(name=check_word(name, "webhook name"), url=url, severity=severity, group_s=group_s)
        return self._api.post(Webhook, request, "webhooks")

    def remove(self, name: str) -> Webhook:
        return self._api.post(Webhook, Named(check_word(name, "webhook name")), "webhooks", "removals")

    def test(self, name: str) -> Webhook:
        """Sends one request now, and raises if it is not taken."""
        return self._api.post(Webhook, Named(check_word(name, "webhook name")), "webhooks", "tests")
