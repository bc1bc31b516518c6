"""Who may ask: anyone on this machine, or whoever has the token."""

import hmac
import ipaddress
import os
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from graphmill.serve.limits import Refused
from graphmill.support.errors import InputError

TOKEN_VARIABLE = "GRAPHMILL_TOKEN"
_MAKE_ONE = 'Make one with: python -c "import secrets; print(secrets.token_urlsafe())"'


def read_token(file: Path | None) -> str | None:
    """It is never a flag, since every user of a machine can list those."""
    if file is None:
        token, where = os.environ.get(TOKEN_VARIABLE, "").strip(), TOKEN_VARIABLE
        if not token:
            return None
    else:
        with file.open("rb") as opened:
            content = opened.read(4096)
        encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        token, where = content.decode(encoding, "replace").strip(), str(file)
    if not re.fullmatch(r"[!-~]{16,1024}", token):
        raise InputError(f"{where}: a token is one word of 16 to 1,024 ASCII characters. {_MAKE_ONE}")
    return token


@lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().removesuffix(".") == "localhost"


class Access:
    def __init__(self, host: str, token: str | None) -> None:
        if token is None and not is_loopback(host):
            raise InputError(
                f"--host {host}: other machines could reach it, so it needs a token, in --token-file or in "
                f"${TOKEN_VARIABLE}. {_MAKE_ONE}"
            )
        self._token, self.has_token = (token or "").encode(), token is not None

    def check(self, headers: Mapping[str, str], is_open: bool) -> None:
        """An open route tells nothing of the data, and needs no token."""
        if not self.has_token:
            # A web page can make its own name stand for this machine, and its requests then come with that name.
            host = re.sub(r":\d*$", "", headers.get("host", "localhost")).strip("[]")
            if not is_loopback(host):
                raise Refused("a server without a token answers only as localhost. Use that, or give it a token.", 403)
        elif not is_open:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if not (scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), self._token)):
                raise Refused("this server needs its token. Send the header `Authorization: Bearer TOKEN`.", 401)
