import os

from tensorwire_engine.core.disk_cache import DiskCache

BLOCK = 4096


def test_the_least_recently_used_files_go_when_it_is_full(tmp_path):
    cache = DiskCache(tmp_path, max_bytes=32 * BLOCK)
    (tmp_path / "left by a crash").write_bytes(bytes(40 * BLOCK))
    for index in range(100):
        cache.write(f"{index}", b"code %d" % index)
        os.utime(tmp_path / f"{index}", (index, index))
        assert cache.read("0") == b"code 0"
        assert len(list(tmp_path.iterdir())) <= 32
    assert (cache.read("1"), cache.read("99")) == (None, b"code 99")
    assert not (tmp_path / "left by a crash").exists()


def test_anything_but_what_was_written_is_a_miss(tmp_path):
    cache = DiskCache(tmp_path)
    cache.write("a", b"code")
    whole = (tmp_path / "a").read_bytes()
    (tmp_path / "b").write_bytes(whole)
    assert cache.read("b") is None
    for damaged in (b"", whole[:-1], whole[:-1] + b"!", whole + b"!"):
        (tmp_path / "a").write_bytes(damaged)
        assert cache.read("a") is None
    cache.write("a", b"code")
    assert cache.read("a") == b"code"


def test_a_write_that_fails_leaves_nothing_behind(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "file").touch()
    for cache in (DiskCache(tmp_path), DiskCache(tmp_path / "file/cache")):
        cache.write("a", b"code")
        assert cache.read("a") is None
    assert {path.name for path in tmp_path.iterdir()} == {"a", "file"}
