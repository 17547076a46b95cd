import os
import stat

import pytest
from run_helpers import ended, python

from neuroevo.base import cache

COMPILES = """
import os, jax
from neuroevo.base import cache

os.umask(0)
cache.turn_on()
jax.monitoring.register_event_listener(lambda event: event.endswith("cache_hits") and print("hit"))
print(jax.jit(lambda x: 2 * x + 1)(20))
"""


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("damage", [lambda x: x[:-1], lambda x: x[:-1] + b"?", lambda x: b""])
def test_a_damaged_entry_is_not_read_and_is_replaced(damage, tmp_path):
    store = cache.Cache(tmp_path)
    store.put("key", b"code")
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert store.get("key") is None
    store.put("key", b"code")
    assert store.get("key") == b"code"


def test_an_entry_that_others_can_write_is_not_read(tmp_path):
    store = cache.Cache(tmp_path)
    store.put("key", b"code")
    next(tmp_path.iterdir()).chmod(0o660)
    assert store.get("key") is None


def test_the_entries_that_were_used_longest_ago_make_room(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 4000)
    (tmp_path / "notes.txt").write_bytes(bytes(9000))
    store = cache.Cache(tmp_path)
    for i in range(10):
        store.put(str(i), bytes(1000))
        os.utime(store._file(str(i)), (i, i))
        assert store.get("0")
    assert [i for i in range(10) if store.get(str(i))] == [0, 8, 9] and (tmp_path / "notes.txt").exists()


def test_a_folder_that_others_can_write_is_closed_if_it_is_ours_and_else_not_used(tmp_path, monkeypatch):
    (folder := tmp_path / "neuroevo").mkdir()
    folder.chmod(0o775)
    monkeypatch.setenv("NEUROEVO_CACHE", str(folder))
    with pytest.warns(UserWarning, match="other users can write"):
        assert cache._private_folder() is None
    assert mode(folder) == 0o775
    monkeypatch.delenv("NEUROEVO_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert (cache._private_folder(), mode(folder)) == (folder, 0o700)


@pytest.mark.slow
def test_jax_keeps_its_programs_there_privately_and_replaces_a_damaged_one(tmp_path):
    def output():
        with python("-c", COMPILES, NEUROEVO_CACHE=str(tmp_path / "cache")) as child:
            return ended(child)[1].split()

    assert output() == ["41"]
    (entry,) = (tmp_path / "cache").glob("*-cache")
    assert (mode(entry.parent), mode(entry)) == (0o700, 0o600)
    entry.write_bytes(entry.read_bytes()[:100])
    assert (output(), output()) == (["41"], ["hit", "41"])
