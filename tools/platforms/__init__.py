"""Runs xploss on other platforms, from a Debian machine: `nox -s platforms`."""
