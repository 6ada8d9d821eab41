"""Reads a policy file into frozen models, or says in one line what is wrong with it."""
