"""The walker itself, on small trees that stand in for /sys and differ in known ways."""

import pytest

from tests.twin.report import compared
from vsysfs.base.errors import Failure
from vsysfs.twin.compare import compare

TREE = """
    mount -t tmpfs vsysfs /sys; cd /sys; mkdir -p devices/system class
    for name in same value mode hot_add resource0 rom trace_pipe; do echo 1 >class/$name; done
    ln -s same class/link; ln -s ../gone class/dangles; : >gone
"""


def with_tree(changes=""):
    return ["unshare", "--mount", "sh", "-ec", f'{TREE}{changes}\nexec "$@"', "sh"]


def test_it_finds_each_kind_of_difference_and_reads_no_file_that_has_an_effect(sandbox):
    changes = """
        for name in value hot_add resource0 rom trace_pipe; do echo 2 >class/$name; done
        chmod 600 class/mode; rm class/link gone; ln -s value class/link; mkdir -p added/below
    """
    report = compared(sandbox, with_tree(changes), with_tree())

    assert (report.hidden, report.made_up) == (["gone"], ["added"])
    assert {tuple(line.split(": ")[:2]) for line in report.faults} == {
        ("/sys/class", "order"),
        ("/sys/class/dangles", "leads somewhere"),
        ("/sys/class/link", "link"),
        ("/sys/class/mode", "mode"),
        ("/sys/class/value", "read"),
        ("/sys/class/value", "sendfile"),
    }


def test_it_passes_over_a_value_that_changes(sandbox):
    """The real side's value counts how often its walker has read, so it never stays the same."""
    ticking = "mount -t proc vsysfs devices/system; mount --bind devices/system/$$/io class/value"
    ticking = with_tree(f"{ticking}; umount -l devices/system")
    report = compared(sandbox, ticking, ticking)
    assert report.files_read == 4
    assert report.faults == []


def test_a_command_that_fails_is_named_with_its_last_words():
    with pytest.raises(Failure, match=r"could not walk /sys: no such job$"):
        compare(["sh", "-c", "echo no such job >&2", "sh"])
