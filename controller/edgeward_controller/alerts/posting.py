"""One signed request, with the headers of the Standard Webhooks specification."""

import asyncio
import base64
import hmac
import secrets
import time

from edgeward_protocol import __version__

POST_S = 15.0

_PREFIX = "whsec_"


def new_secret() -> str:
    return _PREFIX + base64.b64encode(secrets.token_bytes(32)).decode()


def signature(secret: str, message_id: str, timestamp: int, body: bytes) -> str:
    key = base64.b64decode(secret.removeprefix(_PREFIX))
    return "v1," + base64.b64encode(hmac.digest(key, f"{message_id}.{timestamp}.".encode() + body, "sha256")).decode()


def post(url: str, secret: str, message_id: str, body: bytes) -> str:
    """Why it failed, in words that hold nothing of the URL; empty if it was taken."""
    import httpx

    timestamp = int(time.time())
    headers = {
        "content-type": "application/json",
        "user-agent": f"edgeward/{__version__}",
        "webhook-id": message_id,
        "webhook-timestamp": str(timestamp),
        "webhook-signature": signature(secret, message_id, timestamp, body),
    }

    async def status() -> int:
        # One deadline for it all, since a receiver may answer a byte at a time. The answer's body is never read.
        async with (
            asyncio.timeout(POST_S),
            httpx.AsyncClient(timeout=None, follow_redirects=False) as client,
            client.stream("POST", url, content=body, headers=headers) as response,
        ):
            return response.status_code

    try:
        code = asyncio.run(status())
    except TimeoutError:
        return f"no answer in {POST_S:g} s"
    except httpx.ConnectError as error:
        return f"cannot connect: {error}"
    except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
        return f"the request broke off ({type(error).__name__})"
    if 300 <= code < 400:
        return f"it answered with HTTP status {code}, and redirects are not followed"
    return "" if 200 <= code < 300 else f"it answered with HTTP status {code}"
