"""Who may use the server, and how much of it."""

from __future__ import annotations

import hashlib
import logging
import re
import tomllib
from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, StrictBool, ValidationError

from tensorwire_engine.compiler.limits import option
from tensorwire_engine.core.errors import Busy, Forbidden, InvalidArguments, Unauthorized, brief
from tensorwire_engine.core.memory import Model
from tensorwire_engine.runtime.engine import Engine
from tensorwire_engine.runtime.pool import Budget

from ..settings import Bytes, Count, MemoryBytes, Settings, clean_token
from ..threads import offload
from .local_users import Address, can_identify_users, check_same_user

_log = logging.getLogger("tensorwire")

IN_THE_TOKEN_FILE = "this token's {} in the server's token file"
_UNNAMED = ""  # the tenant of the `token` setting, and of every client when there are no tokens
_HOW_TO_WRITE_NAMES = 'A line like bob = "TOKEN" goes above the first table, and a name with a dot needs quotes'
_LARGEST_JSONS_IN_FLIGHT = 8
_QUOTES = "\"'\u2018\u2019\u201c\u201d"  # with the curly ones that word processors substitute


def _required(token: str) -> str:
    if not (cleaned := clean_token(token)):
        raise ValueError("is empty")
    return cleaned


def _listed(tokens: object) -> object:
    return tokens if isinstance(tokens, list) else [tokens]


class Grant(Model):
    """One table of the token file. A quota that it leaves out is the server's setting."""

    token: Annotated[list[Annotated[str, AfterValidator(_required)]], BeforeValidator(_listed)]
    memory_limit: MemoryBytes | None = None
    max_sessions: Count | None = None
    max_requests: Count | None = None
    max_parked_bytes: Bytes | None = None
    manage_models: StrictBool = False


class Tenant:
    """One name of the token file, with its quotas and its usage. As a context manager, counts a request in flight."""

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

    def holding(self, engine: Engine, size: int) -> AbstractContextManager[None]:
        """Counts tensors in host memory against the limits of the engine and of the token."""
        return engine.pool.reserved(size, self.budget(engine))

    def check_manages_models(self) -> None:
        if self.name != _UNNAMED and not self.grant.manage_models:
            raise Forbidden(f"to load and unload models, set {IN_THE_TOKEN_FILE.format('manage_models')} to true")

    def regrant(self, grant: Grant) -> None:
        self.grant = grant
        for budget in self._budgets.values():
            budget.limit = grant.memory_limit

    def hold_json(self, holder: Hashable, size: int) -> None:
        """Counts JSON in flight against the tenant. It takes the host's memory, which no engine's budget covers."""
        limit = _LARGEST_JSONS_IN_FLIGHT * self._settings.max_json_bytes
        if sum(self._json.values()) - self._json.get(holder, 0) + size > limit:
            raise Busy(f"this token may have {limit:,} bytes of JSON in flight, and has no room for more", limit=limit)
        self._json[holder] = size

    def release_json(self, holder: Hashable) -> None:
        self._json.pop(holder, None)


class Access:
    """Finds the tenant of each request, and follows edits of the token file. Only the event loop's thread uses it."""

    def __init__(self, settings: Settings) -> None:
        self.needs_token = bool(settings.token or settings.token_file)
        self._is_for_one_user = not (self.needs_token or settings.no_auth) and can_identify_users()
        self._settings = settings
        self._tenants = {_UNNAMED: Tenant(_UNNAMED, settings)}
        self._by_digest: dict[bytes, Tenant] = {}
        self._grants: dict[str, Grant] = {}
        """From the last version of the file that was valid."""
        self.is_file_broken = False
        content = settings.token_file.read_bytes() if settings.token_file else b""
        self._applied: bytes | str = content
        self._last_read: bytes | str = content
        """The file's content, or why it could not be read."""
        self._apply(content)

    @property
    def requests(self) -> int:
        return sum(tenant.requests for tenant in self._tenants.values())

    def is_revoked(self, tenant: Tenant) -> bool:
        return self.needs_token and tenant not in self._granted

    def check_local_user(self, client: Address | None, server: Address | None) -> None:
        """Takes the two ends of a request's connection."""
        if self._is_for_one_user:
            check_same_user(client, server)

    def tenant(self, headers: Mapping[str, str]) -> Tenant:
        if not self.needs_token:
            return self._tenants[_UNNAMED]
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthorized("this server needs a token, as the header `Authorization: Bearer TOKEN`")
        if tenant := self._by_digest.get(_digest(given.strip())):
            return tenant
        raise Unauthorized("this is not the server's token")

    async def reload(self) -> None:
        """Applies a changed token file once two reads agree, since an editor may be halfway through writing it.

        Comparing contents, and not times, also notices a Kubernetes Secret whose symbolic link was swapped.
        """
        if not (path := self._settings.token_file):
            return
        content: bytes | str
        try:
            content = await offload(path.read_bytes)
        except OSError as error:
            content = f"{path} cannot be read: {error.strerror}"
        is_steady, self._last_read = content == self._last_read, content
        if not is_steady or content == self._applied:
            return
        self._applied = content
        if isinstance(content, str):
            self._apply_broken("", content)
            return
        try:
            self._apply(content)
        except InvalidArguments as error:
            self._apply_broken(content.decode("utf-8-sig", "replace"), error.detail)
        else:
            _log.info("%s was reloaded", path)

    def _apply(self, content: bytes) -> None:
        try:
            grants = _parse(content)
            names = _names_by_digest({name: grant.token for name, grant in grants.items()}, self._settings.token)
        except ValueError as error:
            raise InvalidArguments(f"{self._settings.token_file} is not a valid token file: {error}") from None
        for name, grant in grants.items():
            self._tenants.setdefault(name, Tenant(name, self._settings)).regrant(grant)
        self._grants, self.is_file_broken = grants, False
        self._admit(names)

    def _apply_broken(self, text: str, problem: str) -> None:
        """A broken file revokes the tokens that it no longer lists, and changes nothing else."""
        kept = {
            name: [token for token in grant.token if _still_lists(text, name, token)]
            for name, grant in self._grants.items()
        }
        self.is_file_broken = True
        self._admit(_names_by_digest(kept, self._settings.token))
        revoked = sum(len(grant.token) - len(kept[name]) for name, grant in self._grants.items())
        _log.error(
            "%s. Old tokens that it still lists stay in force; %d that it does not are revoked", problem, revoked
        )

    def _admit(self, names: Mapping[bytes, str]) -> None:
        self._by_digest = {digest: self._tenants[name] for digest, name in names.items()}
        self._granted = set(self._by_digest.values())


def _digest(token: str) -> bytes:
    """Tokens are looked up by their hashes, so that the time of a look-up reveals nothing about any token."""
    return hashlib.sha256(token.encode()).digest()


def _still_lists(text: str, name: str, token: str) -> bool:
    """Whether text that may not be TOML has a line that gives `name` this token, however it is punctuated.

    Only the name, `token` and other list items may precede the token on its line. So a line that is commented out, in
    any language's way, or whose key has become `old_token`, does not count.
    """
    before = rf"""(?:{re.escape(name)}|token|"[^"\n]*" *,|'[^'\n]*' *,|[ \t=:.\[{{{_QUOTES}])*"""
    after = rf"(?:[{_QUOTES},\]]|[ \t]+#|\s*$)"
    return bool(re.search(rf"^{before}(?<![\w.-]){re.escape(token)}{after}", text, re.MULTILINE))


def _parse(content: bytes) -> dict[str, Grant]:
    """No message quotes a token's value, or an unknown key, which may be a token in the wrong place."""
    try:
        tables = tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        place = str(error).rpartition(" (")[2].rstrip(")")
        rule = 'It needs lines like alice = "TOKEN", each name once, with straight quotes and ordinary spaces'
        raise ValueError(f"it is not TOML {place}. {rule}") from None
    if _UNNAMED in tables:
        raise ValueError("a name is empty")
    return {name: _grant(name, table) for name, table in tables.items()}


def _grant(name: str, table: object) -> Grant:
    key = name.strip().lower().replace("-", "_").replace(" ", "_")
    if name == "token" or (key != "token" and key in Grant.model_fields):  # or "20GiB" would become somebody's token
        raise ValueError(f"{key} belongs in a table, under a line like [alice]")
    if key in Settings.model_fields and key.startswith(("max_", "min_", "session_")):
        raise ValueError(f"{key} is a setting of the whole server: use {option(key)}")
    try:
        return Grant.model_validate(table if isinstance(table, dict) else {"token": table})
    except ValidationError as error:
        problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")  # it explains the others
        if problem["type"] == "extra_forbidden":
            raise ValueError(
                f"{brief(name)} has a key other than {', '.join(Grant.model_fields)}. {_HOW_TO_WRITE_NAMES}"
            ) from None
        raise ValueError(
            f"{brief(name)}, {problem['loc'][0]}: {problem['msg'].removeprefix('Value error, ')}"
        ) from None


def _names_by_digest(tokens: Mapping[str, list[str]], unnamed_token: str | None) -> dict[bytes, str]:
    names = {_digest(unnamed_token): _UNNAMED} if unnamed_token else {}
    for name in tokens:
        for token in tokens[name]:
            if (other := names.setdefault(_digest(token), name)) != name:
                raise ValueError(f"{brief(name)} shares a token with {brief(other) if other else 'the token setting'}")
    return names
