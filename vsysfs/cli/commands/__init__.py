"""The commands, by subject.

`vsysfs --help` loads all of these modules, so most commands import their slow parts only when they run.
"""
