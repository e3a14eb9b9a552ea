"""The server's settings. Each is also a `TENSORWIRE_*` variable and an option of `tensorwire serve`."""

from __future__ import annotations

import dataclasses
import ipaddress
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    GetPydanticSchema,
    ValidationInfo,
    WrapValidator,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from tensorwire_engine.compiler.limits import Limits, Percentage
from tensorwire_engine.core.errors import brief

from .logs import Format
from .quantities import parse_bytes, parse_count, parse_percentage, parse_seconds

_PORT = 8470
_SMALLEST_TENSOR_BYTES = 512  # the pool's smallest block


def clean_token(token: str | None) -> str | None:
    token = (token or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise ValueError("needs printable ASCII, since it travels in a header")
    return token or None


def _holds_a_tensor(size: int) -> int:
    if size < _SMALLEST_TENSOR_BYTES:
        raise ValueError(f"{size} bytes hold no tensor: give the size a unit, as in {size}GiB")
    return size


def _size_or_percentage(value: object, as_size: Callable[[object], int]) -> int | Percentage:
    if isinstance(value, str) and value.endswith("%"):
        return Percentage(parse_percentage(value))
    return value if isinstance(value, Percentage) else as_size(value)


def _host_names(names: object) -> object:
    """Each may come with a scheme and a port."""
    if not isinstance(names, str):
        return names
    return [host_of(entry.rpartition("://")[2].rstrip("/")) or entry for entry in _entries(names)]


def _host_name(name: str) -> str:
    if not re.fullmatch(r"\*|[\w.:-]+", name):
        raise ValueError(f"needs whole host names, or * alone for any name, got {brief(name)}")
    return name.lower()


def _entries(text: str) -> list[str]:
    """Takes entries with commas or spaces between them, or as a JSON list."""
    return re.findall(r"""[^\s,;"']+""", re.sub(r"""^\[(\s*(?:["'].*)?)\]$""", r"\1", text))


def _peer_url(peer: str) -> str:
    """`node-2` is `http://node-2:8470`. With a scheme, a missing port is that scheme's own."""
    with suppress(ValueError):
        parts = urlsplit(peer if "://" in peer else f"http://{peer}")
        port = f":{_PORT}" if "://" not in peer and parts.port is None else ""
        is_plain = not (parts.path.strip("/") or parts.query or parts.fragment or "@" in parts.netloc)
        has_host = re.fullmatch(r"[\w.:-]+", parts.hostname or "", re.ASCII)
        if is_plain and has_host and parts.scheme in ("http", "https") and parts.port != 0:
            return f"{parts.scheme}://{parts.netloc.lower().rstrip(':')}{port}"
    raise ValueError(f"needs servers, such as node-2:8470 or https://node-2:8470, got {brief(peer)}")


def _without_brackets(host: str) -> str:
    return host[1:-1] if host.startswith("[") and host.endswith("]") else host


def _lowercase(word: object) -> object:
    return word.lower() if isinstance(word, str) else word


def _limit(name: str, description: str) -> Any:
    """A setting whose default is that of the engine's `Limits`."""
    return Field(default=getattr(Limits, name), description=description)


Bytes = Annotated[int, Field(gt=0), BeforeValidator(parse_bytes)]
MemoryBytes = Annotated[Bytes, AfterValidator(_holds_a_tensor)]
DeviceMemory = Annotated[
    int | Percentage, GetPydanticSchema(lambda _, schema_of: schema_of(MemoryBytes)), WrapValidator(_size_or_percentage)
]
Count = Annotated[int, Field(gt=0), BeforeValidator(parse_count)]
CountOrZero = Annotated[int, Field(ge=0), BeforeValidator(parse_count)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(parse_seconds)]
SecondsOrZero = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(parse_seconds)]
HostNames = Annotated[tuple[Annotated[str, AfterValidator(_host_name)], ...], NoDecode, BeforeValidator(_host_names)]
PeerUrls = Annotated[
    tuple[Annotated[str, AfterValidator(_peer_url)], ...],
    NoDecode,
    BeforeValidator(lambda peers: _entries(peers) if isinstance(peers, str) else peers),
]
# No shell has expanded the ~ of --state-dir=~/sessions, or of a variable in a unit file.
UserPath = Annotated[Path, AfterValidator(lambda path: Path(os.path.expanduser(path)))]


class Settings(BaseSettings):
    """An argument overrides the environment, which overrides the default."""

    model_config = SettingsConfigDict(
        env_prefix="TENSORWIRE_", env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    host: Annotated[str, AfterValidator(_without_brackets)] = Field(
        default="127.0.0.1", description="The address to listen on; :: is all. Beyond loopback it needs a token."
    )
    port: int = Field(default=_PORT, ge=0, le=65535, description="The port to listen on; 0 takes a free one.")
    grpc_port: int | None = Field(
        default=None, ge=0, le=65535, description="A port on which to serve the models by gRPC too; 0 takes a free one."
    )
    token: Annotated[str | None, AfterValidator(clean_token)] = Field(
        default=None, repr=False, description="The bearer token that clients must send."
    )
    token_file: UserPath | None = Field(
        default=None, description="A TOML file of named tokens and quotas. Edits apply at once."
    )
    no_auth: bool = Field(default=False, description="Let in other users and machines without a token.")
    allowed_hosts: HostNames = Field(
        default=(), description="Without a token: the names by which clients reach the server, with commas, or *."
    )
    tls_cert: UserPath | None = Field(default=None, description="A PEM certificate chain, with which to serve HTTPS.")
    tls_key: UserPath | None = Field(default=None, description="Its PEM private key, unless that is in the same file.")
    peer: PeerUrls = Field(default=(), description="The servers whose sessions may form groups with this one's.")
    peer_ca_file: UserPath | None = Field(default=None, description="PEM certificates by which to trust HTTPS peers.")
    models: UserPath | None = Field(
        default=None, description="A folder of models: ONNX for KServe, and Hugging Face for the OpenAI API."
    )
    model_poll_seconds: SecondsOrZero = Field(
        default=2, description="How often that folder is checked for changes; 0 is never."
    )
    state_dir: UserPath | None = Field(
        default=None, description="Where sessions are saved. Default: a folder in the user's state directory."
    )
    no_state_dir: bool = Field(default=False, description="Save no session: each ends with its lease or the server.")
    park_seconds: Seconds = Field(default=7 * 24 * 3600, description="How long an unused session is kept on disk.")
    drain_seconds: SecondsOrZero = Field(default=30, description="How long accepted work may go on after SIGTERM.")
    stall_seconds: Seconds = Field(default=60, description="How long a request or its answer may stand still.")
    min_upload_rate: Bytes = Field(default=16 * 2**10, description="The bytes a second below which an upload stalls.")
    log_format: Annotated[Format, BeforeValidator(_lowercase)] = Field(
        default="text", description="How the log is written: text or json."
    )
    access_log: bool | None = Field(default=None, description="Log each request: true or false. Default: with json.")
    verbose: bool = Field(default=False, description="Log the implementation and the time of each primitive that runs.")
    cpu_threads: Count | None = Field(default=None, description="Threads of the cpu engine. Default: the usable cores.")
    no_cuda_graphs: bool = Field(default=False, description="On Hopper GPUs too, launch kernels through OpenCL alone.")
    memory_limit: DeviceMemory | None = Field(
        default=None, description="The memory to use on each device: 8GiB, or 80% of the device's. Default: 90%."
    )
    session_memory_limit: MemoryBytes | None = Field(default=None, description="The memory that one session may use.")
    max_parked_bytes: Bytes = Field(default=128 * 2**30, description="The disk that one token's sessions may fill.")
    max_tensor_bytes: Bytes = _limit("max_tensor_bytes", "The largest tensor, padding included.")
    max_body_bytes: Bytes = Field(default=64 * 2**30, description="The largest request body.")
    max_json_bytes: Bytes = Field(default=32 * 2**20, description="The largest JSON in a request or an answer.")
    max_grpc_bytes: Annotated[Bytes, Field(le=2**31)] = Field(default=2**28, description="The largest gRPC message.")
    max_json_depth: Count = Field(default=64, le=256, description="The deepest nesting of a request's JSON.")
    max_inputs: Count = Field(default=10_000, description="The most inputs in one request.")
    max_ops: Count = Field(default=10_000, description="The most ops in one request.")
    max_fetches: Count = Field(default=10_000, description="The most tensors that one request fetches.")
    max_work: Count = _limit("max_work", "The most work in one request on an OpenCL engine, in multiply-adds.")
    max_cpu_work: Count = _limit("max_cpu_work", "The same on the cpu engine.")
    max_post_ops: Annotated[Count, Field(le=Limits.max_post_ops)] = _limit(
        "max_post_ops", "The most post-ops on one op."
    )
    max_program_ops: Annotated[Count, Field(le=Limits.max_program_ops)] = _limit(
        "max_program_ops", "The most ops in a program, nested ones included."
    )
    max_program_depth: Annotated[Count, Field(le=Limits.max_program_depth)] = _limit(
        "max_program_depth", "The deepest nesting of programs."
    )
    max_recurrent_steps: Count = _limit("max_recurrent_steps", "The most steps times layers in one primitive.")
    max_builds: Count = _limit("max_builds", "The most builds running at once on an engine.")
    max_queued_builds: Count = _limit("max_queued_builds", "The most builds waiting for one session.")
    max_build_seconds: Seconds = _limit("max_build_seconds", "The longest that one build may take.")
    max_built_launches: Count = _limit("max_built_launches", "The most launches in an engine's large primitives.")
    max_sessions: Count = Field(default=1024, description="The most sessions open at once.")
    max_group_members: Count = Field(default=64, description="The most sessions in groups at once.")
    max_requests: Count = Field(default=1024, description="The most requests that one token has in flight.")
    max_tensors: Count = _limit("max_tensors", "The most tensors in one session.")
    max_primitives: Count = _limit("max_primitives", "The most primitives that a session pins.")
    max_streams: Count = _limit("max_streams", "The most streams in one session.")
    max_running_requests: Count = _limit("max_running_requests", "The most of a session's requests that run at once.")
    max_queued_requests: Count = _limit("max_queued_requests", "The most requests queued on a stream.")
    cache_capacity: CountOrZero = _limit("cache_capacity", "The primitives that each engine keeps.")

    @property
    def logs_requests(self) -> bool:
        return self.log_format == "json" if self.access_log is None else self.access_log

    @property
    def largest_grpc_message(self) -> int:
        """Of those that the server receives. gRPC counts in 31 bits."""
        return min(self.max_grpc_bytes, self.max_body_bytes, 2**31 - 1)

    @field_validator("*", mode="before")
    @classmethod
    def _strip(cls, value: object, info: ValidationInfo) -> object:
        """Drops spaces and the carriage return of a Windows file. A blank value, as from `"$UNSET"`, is the default."""
        if not isinstance(value, str):
            return value
        if value.strip() or info.field_name == "host":  # sockets read an empty host as every address
            return value.strip()
        return cls.model_fields[str(info.field_name)].default

    @model_validator(mode="after")
    def _check_exposure(self) -> Self:
        if not (self.token or self.token_file or self.no_auth or is_loopback(self.host)):
            raise ValueError(
                f"anyone who can reach {self.host!r} could use this server: set TENSORWIRE_TOKEN, or pass "
                "--token-file or --no-auth"
            )
        if self.grpc_port and self.grpc_port == self.port:
            raise ValueError(f"grpc_port needs a port of its own, but port is {self.port} too")
        if self.tls_key and not self.tls_cert:
            raise ValueError("tls_key needs tls_cert")
        return self


def engine_limits(settings: Settings) -> Limits:
    return Limits(**{field.name: getattr(settings, field.name) for field in dataclasses.fields(Limits)})


def host_of(authority: str) -> str:
    """The name in `GPU:8470`, `[::1]:8470` or `gpu.`, in the form in which names are compared."""
    name = authority[1:].partition("]")[0] if authority.startswith("[") else authority.partition(":")[0]
    return name.lower().rstrip(".")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
