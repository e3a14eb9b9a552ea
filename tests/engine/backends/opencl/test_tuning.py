"""The table of tiles: what is chosen from it, and how a measured one is kept."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tensorwire_engine.backends.opencl import tables
from tensorwire_engine.backends.opencl.tiles import DEFAULT_TABLE, PLAIN_TILE, Shape, Timing, fastest

VERSION_1 = '{"version": 1, "timings": {"portable": {"64x64x2": [1, 2, 3, 4], "9x9x9": [1, 1, 1, 1]}, "other": {}}}'


@pytest.fixture
def path(monkeypatch, tmp_path):
    monkeypatch.setattr(tables.platformdirs, "user_cache_path", lambda name: tmp_path / name)
    return tables.store("../Some GPU (v2)", DEFAULT_TABLE)


def test_large_products_get_large_tiles_and_a_long_k_gets_parts():
    def cut(*shape, fewest_parts=1, may_persist=True):
        timings = {
            tile: timing for tile, timing in DEFAULT_TABLE["wgmma"].items() if may_persist or not tile.is_persistent
        }
        tile, parts = fastest(Shape(*shape), timings, 132, fewest_parts, depth=64)
        return tile.m * tile.n, parts

    assert cut(1, 8192, 8192, 8192) == (128 * 128, 1)
    assert cut(1, 8192, 8192, 8192, may_persist=False) == (128 * 256, 1)
    assert cut(1, 128, 768, 768) == (64 * 64, 1)
    assert cut(1, 64, 64, 200_704)[1] > 64
    assert cut(1, 2**14, 2**14, 2**17, fewest_parts=4)[1] == 4


def test_a_stored_table_comes_back_for_its_device_alone(path, tmp_path):
    assert path == tmp_path / "tensorwire" / "tiles" / "some-gpu-v2.json"
    assert os.listdir(path.parent) == [path.name]
    assert tables.table_of("../Some GPU (v2)", DEFAULT_TABLE) == DEFAULT_TABLE
    path.write_text(VERSION_1, "utf-8-sig")
    assert tables.table_of("Some GPU v2", DEFAULT_TABLE) == DEFAULT_TABLE | {
        "portable": {PLAIN_TILE: Timing(1, 2, 3, 4)}
    }
    assert tables.table_of("another", DEFAULT_TABLE) is DEFAULT_TABLE


def test_a_table_stored_at_version_1_still_opens(path):
    path.write_bytes((Path(__file__).with_name("golden") / "tiles-version-1.json").read_bytes())
    table = tables.table_of("Some GPU v2", DEFAULT_TABLE)
    opened = {loop: {tile.name: list(timing) for tile, timing in tiles.items()} for loop, tiles in table.items()}
    assert opened == json.loads(path.read_text())["timings"]


@pytest.mark.parametrize("text", ["", VERSION_1[:40], VERSION_1.replace("1,", "2,", 1), VERSION_1.replace("4]", "-4]")])
def test_a_damaged_table_is_reported_and_kept(path, caplog, text):
    path.write_text(text)
    with caplog.at_level(logging.WARNING, "tensorwire"):
        assert tables.table_of("Some GPU v2", DEFAULT_TABLE) is DEFAULT_TABLE
    assert str(path) in caplog.text
    assert path.read_text() == text


def command(*arguments, **variables):
    line = [sys.executable, "-m", "tensorwire", *arguments]
    return subprocess.run(line, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.opencl
@pytest.mark.skipif(sys.platform != "linux", reason="moves the cache by XDG_CACHE_HOME")
def test_tune_stores_what_it_measured(tmp_path):
    ran = command("tune", "--engine", "opencl", XDG_CACHE_HOME=str(tmp_path))
    (path,) = (tmp_path / "tensorwire" / "tiles").iterdir()
    assert f"Stored in {path}" in ran.stdout, ran.stderr
    measured = json.loads(path.read_text())["timings"]["portable"][PLAIN_TILE.name]
    assert measured[0] > 0
    assert measured != list(DEFAULT_TABLE["portable"][PLAIN_TILE])


@pytest.mark.slow
def test_the_cpu_can_be_measured_but_not_tuned():
    assert "only an OpenCL engine" in command("tune", "--engine", "cpu").stderr
    ran = command("bench", "--engine", "cpu", "--quick")
    assert [line.split()[-1] for line in ran.stdout.splitlines()[1:]] == ["ms", *["GB/s"] * 3, *["TFLOP/s"] * 2], (
        ran.stderr
    )
