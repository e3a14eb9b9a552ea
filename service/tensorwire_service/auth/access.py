"""Who may use the server, and how much of it."""

from __future__ import annotations

import hashlib
import logging
import tomllib
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, ValidationError

from tensorwire_engine.compiler.limits import option
from tensorwire_engine.core.errors import Busy, InvalidArguments, Unauthorized, brief
from tensorwire_engine.core.memory import Model
from tensorwire_engine.runtime.engine import Engine
from tensorwire_engine.runtime.pool import Budget

from ..settings import Bytes, Count, Settings, clean_token
from ..threads import offload

_log = logging.getLogger("tensorwire")

IN_THE_TOKEN_FILE = "this token's {} in the server's token file"
_UNNAMED = ""
_NAMES = 'A line like bob = "TOKEN" goes above the first table, and a name with a dot needs quotes'
_LARGEST_JSONS_IN_FLIGHT = 8


def _required(token: str) -> str:
    if not (cleaned := clean_token(token)):
        raise ValueError("is empty")
    return cleaned


def _listed(tokens: object) -> object:
    return tokens if isinstance(tokens, list) else [tokens]


class Grant(Model):
    """One table of the token file. A quota that it leaves out is the server's setting."""

    token: Annotated[list[Annotated[str, AfterValidator(_required)]], BeforeValidator(_listed)]
    memory_limit: Bytes | None = None
    max_sessions: Count | None = None
    max_requests: Count | None = None
    max_parked_bytes: Bytes | None = None


class Tenant:
    """Whoever has one name's tokens. As a context manager, counts a request in flight."""

    def __init__(self, name: str, settings: Settings) -> None:
        self.name = name
        self.grant = Grant(token=[])
        self.requests = 0
        self._settings = settings
        self._budgets: dict[str, Budget] = {}
        self._json: dict[Hashable, int] = {}

    def __enter__(self) -> Tenant:
        limit = self.grant.max_requests or self._settings.max_requests
        if self.requests >= limit:
            setting = IN_THE_TOKEN_FILE.format("max_requests") if self.grant.max_requests else option("max_requests")
            raise Busy(f"this token has {limit:,} requests in flight already; {setting} raises that", limit=limit)
        self.requests += 1
        return self

    def __exit__(self, *_: object) -> None:
        self.requests -= 1

    def budget(self, engine: Engine) -> Budget:
        if engine.id not in self._budgets:
            self._budgets[engine.id] = Budget(self.grant.memory_limit, IN_THE_TOKEN_FILE.format("memory_limit"))
        return self._budgets[engine.id]

    def regrant(self, grant: Grant) -> None:
        self.grant = grant
        for budget in self._budgets.values():
            budget.limit = grant.memory_limit

    def hold_json(self, holder: Hashable, size: int) -> None:
        """JSON takes the host's memory, which no engine's budget counts."""
        limit = _LARGEST_JSONS_IN_FLIGHT * self._settings.max_json_bytes
        if sum(self._json.values()) - self._json.get(holder, 0) + size > limit:
            raise Busy(f"this token may have {limit:,} bytes of JSON in flight, and has no room for more", limit=limit)
        self._json[holder] = size

    def release_json(self, holder: Hashable) -> None:
        self._json.pop(holder, None)


class Access:
    """The tokens. Only the event loop touches them."""

    def __init__(self, settings: Settings) -> None:
        self.needs_token = bool(settings.token or settings.token_file)
        self._settings = settings
        self._tenants = {_UNNAMED: Tenant(_UNNAMED, settings)}
        self._by_digest: dict[bytes, Tenant] = {}
        text = settings.token_file.read_bytes() if settings.token_file else b""
        self._applied: bytes | str = text
        self._last_read: bytes | str = text
        self._apply(text)

    @property
    def requests(self) -> int:
        return sum(tenant.requests for tenant in self._tenants.values())

    def is_revoked(self, tenant: Tenant) -> bool:
        return self.needs_token and tenant not in self._granted

    def tenant(self, headers: Mapping[str, str]) -> Tenant:
        if not self.needs_token:
            return self._tenants[_UNNAMED]
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthorized("this server needs a token, as the header `Authorization: Bearer TOKEN`")
        if tenant := self._by_digest.get(_digest(given.strip())):
            return tenant
        raise Unauthorized("this is not the server's token")

    async def reload(self, path: Path) -> None:
        """Takes a change once it has read the same twice, since an editor may be halfway through writing it.

        It compares contents, so a Secret whose symbolic link was swapped needs no case of its own.
        """
        reading: bytes | str
        try:
            reading = await offload(path.read_bytes)
        except OSError as error:
            reading = f"{path} cannot be read: {error.strerror}"
        is_steady, self._last_read = reading == self._last_read, reading
        if is_steady and reading != self._applied:
            self._applied = reading
            try:
                if isinstance(reading, str):
                    raise InvalidArguments(reading)
                self._apply(reading)
            except InvalidArguments as error:
                _log.error("%s. The tokens from before stay in force", error.detail)
            else:
                _log.info("%s was reloaded", path)

    def _apply(self, text: bytes) -> None:
        try:
            grants = _parse(text)
            names = _names_by_digest(grants, self._settings.token)
        except ValueError as error:
            raise InvalidArguments(f"{self._settings.token_file} is no good token file: {error}") from None
        for name, grant in grants.items():
            self._tenants.setdefault(name, Tenant(name, self._settings)).regrant(grant)
        self._by_digest = {digest: self._tenants[name] for digest, name in names.items()}
        self._granted = set(self._by_digest.values())


def _digest(token: str) -> bytes:
    """Looked up in a token's place, so that the time taken tells nothing of any token."""
    return hashlib.sha256(token.encode()).digest()


def _parse(text: bytes) -> dict[str, Grant]:
    """No message quotes a value or an unknown key: either may be a token."""
    try:
        tables = tomllib.loads(text.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        place = str(error).rpartition(" (")[2].rstrip(")")
        raise ValueError(f'it is not TOML {place}. It needs lines like alice = "TOKEN", each name once') from None
    if _UNNAMED in tables:
        raise ValueError("a name is empty")
    return {name: _grant(name, table) for name, table in tables.items()}


def _grant(name: str, table: object) -> Grant:
    if name in Grant.model_fields:  # else a quota that lacks its table would become a token
        raise ValueError(f"{name} belongs in a table, under a line like [alice]")
    try:
        return Grant.model_validate(table if isinstance(table, dict) else {"token": table})
    except ValidationError as error:
        problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")  # it explains the others
        if problem["type"] == "extra_forbidden":
            raise ValueError(f"{brief(name)} has a key other than {', '.join(Grant.model_fields)}. {_NAMES}") from None
        raise ValueError(
            f"{brief(name)}, {problem['loc'][0]}: {problem['msg'].removeprefix('Value error, ')}"
        ) from None


def _names_by_digest(grants: Mapping[str, Grant], unnamed_token: str | None) -> dict[bytes, str]:
    names = {_digest(unnamed_token): _UNNAMED} if unnamed_token else {}
    for name, grant in grants.items():
        for token in grant.token:
            if (other := names.setdefault(_digest(token), name)) != name:
                raise ValueError(f"{brief(name)} shares a token with {brief(other) if other else 'the token setting'}")
    return names
