"""Settings as people type them: each gives the value that was meant, or an error that names the cause."""

from pathlib import Path

import pytest
from pydantic import ValidationError

from tensorwire_engine.compiler.limits import Percentage
from tensorwire_service.settings import Settings

from .helpers import ok

MEANT = {
    "memory_limit": {
        **dict.fromkeys(["8GiB", "8Gi", "8 gib", " 8GiB\r", "8\u00a0GiB", "8192Mi", "8,589,934,592"], 8 * 2**30),
        **dict.fromkeys(["8GB", "8G", "8gb", "8e9", "8_000_000_000", "8000000000 bytes", "0.008TB"], 8 * 10**9),
        "1,024MB": 1024 * 10**6,
        "1.005GB": 1005 * 10**6,
        ".5Gi": 2**29,
        **dict.fromkeys(["80%", "80 %", "80.0%\r"], Percentage(80)),
        " ": None,
    },
    "max_ops": dict.fromkeys(["10000", "10,000", "10_000", "1e4", "10000.0", "10000\r"], 10_000),
    "max_work": {"1.5e15": 15 * 10**14, "9007199254740993": 2**53 + 1},
    "cache_capacity": {"0": 0, "1,024": 1024},
    "park_seconds": {"90": 90, "90s": 90, "1.5 min": 90, "1h30m": 5400, "1H 30m": 5400, "7 days": 604_800},
    "drain_seconds": {"0": 0, "0s": 0, "500ms": 0.5},
    "verbose": {"TRUE": True, "yes": True, "on\r": True, "False": False, "0": False, " off": False},
    "log_format": {"JSON": "json"},
    "state_dir": {"~/sessions": Path.home() / "sessions"},
    "allowed_hosts": dict.fromkeys(
        ["a,gpu", "A, gpu:8470,", "a gpu", "a;gpu.", '["a","gpu"]', "http://a:8470/, https://gpu"], ("a", "gpu")
    ),
}
REFUSED = {
    "memory_limit": {
        **dict.fromkeys(["0%", "0.8%", "101%", "80%%", "80,5%", "%", "80% of it"], "percentage"),
        "1,5GB": "decimal mark",
        "0,500GB": "decimal mark",
        "80": "a unit",
        **dict.fromkeys(["0.8", "1.500", "8GiB of RAM", "8 GiB 512MiB", "8Gbit", "-8GiB", "1 024MB", "GiB"], "8GiB"),
    },
    "session_memory_limit": {"80%": "percentage"},
    "max_ops": dict.fromkeys(["10.000", "1.5", "10k", "1,00", "2**14", "-1", "1e999999999"], "whole number"),
    "max_work": {"1.5": "whole number", "inf": "whole number"},
    "park_seconds": dict.fromkeys(["1h30", "1M", "1 month", "1:30", "1,5h", "-1h", "nan", "7d or so"], "duration"),
    "verbose": {"maybe": "boolean"},
    "allowed_hosts": {"*.example.com": "whole host names", "10.0.0.0/8": "whole host names"},
}


def cases(table):
    return [(name, text, outcome) for name, outcomes in table.items() for text, outcome in outcomes.items()]


@pytest.mark.parametrize(("name", "text", "value"), cases(MEANT))
def test_an_option_and_a_variable_give_what_was_meant(monkeypatch, name, text, value):
    assert getattr(Settings(**{name: text}), name) == value
    monkeypatch.setenv(f"TENSORWIRE_{name.upper()}", text)
    assert getattr(Settings(), name) == value


@pytest.mark.parametrize(("name", "text", "cause"), cases(REFUSED))
def test_what_is_unclear_is_refused(name, text, cause):
    with pytest.raises(ValidationError, match=f"(?s){name}.*{cause}"):
        Settings(**{name: text})


def test_a_percentage_is_of_the_device(client_of):
    client = client_of(memory_limit="25%")
    client.session()
    device = ok(client.get("/v1/engines"))["engines"][0]
    assert client.metric("tensorwire_memory_limit_bytes") == device["memory_bytes"] // 4
    assert ok(client.get("/v1/limits"))["memory_limit"] == "25%"
