"""Serving a user's code from a child process, which a new one replaces whenever that code is saved."""
