"""The client's calls for tokens, and for the start and the end of a device's life."""

from edgeward.api import Api
from edgeward_protocol.api.access import Caller, Dismissal, IssuedToken, TokenRequest
from edgeward_protocol.api.devices import Device
from edgeward_protocol.names import check_word
from edgeward_protocol.tokens import Role


class AccessCalls:
    api: Api

    def whoami(self) -> Caller:
        return self.api.get(Caller, "whoami")

    def create_token(
        self, role: Role = "join", *, name: str | None = None, uses: int | None = None, expires_s: float | None = None
    ) -> IssuedToken:
        if name is not None:
            check_word(name, "token name")
        return self.api.post(IssuedToken, TokenRequest(role=role, name=name, uses=uses, expires_s=expires_s), "tokens")

    def revoke(
        self, selector: str, *, reason: str = "", dry_run: bool = False, count: int | None = None
    ) -> list[Device]:
        """Cannot be undone. With `count`, as from a dry run, it refuses if another number of devices match."""
        request = Dismissal(selector=selector, reason=reason, dry_run=dry_run, count=count)
        return self.api.post(list[Device], request, "devices", "revocations")
