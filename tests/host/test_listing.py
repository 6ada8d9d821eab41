"""Listings that lose a name, as sysfs's do. tests/guest/test_listings.py provokes the real thing."""

import contextlib
import itertools
import os

from vsysfs.host.tree import Tree

real_listdir = os.listdir


def test_the_scan_loses_no_device_to_a_neighbours_removal(h100, h100_inventory, inventory_of, monkeypatch):
    listed = set()

    def listdir(folder):
        names, inode = real_listdir(folder), os.stat(folder).st_ino
        if inode in listed:
            return names
        listed.add(inode)
        return ["removed", *names[1:]]

    monkeypatch.setattr(os, "listdir", listdir)
    assert inventory_of(h100) == h100_inventory
    assert (h100 / "sys/class/infiniband").stat().st_ino in listed


def test_a_folder_that_never_comes_to_rest_is_listed_all_the_same(tmp_path, monkeypatch):
    left, passing = itertools.cycle("ab"), itertools.count()
    with contextlib.closing(Tree.open(tmp_path)) as tree, monkeypatch.context() as patch:
        patch.setattr(os, "listdir", lambda _: [f"passing{next(passing)}", next(left)])
        assert [name for name in tree.names("") if not name.startswith("passing")] == ["a", "b"]
