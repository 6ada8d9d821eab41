"""Scripts that call a library and print its answers, each in a process of its own, in a view or outside.

They need only the standard library. One exits with 127 if its library is not installed.
"""
