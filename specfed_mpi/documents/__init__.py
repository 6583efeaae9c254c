"""Reads, indexes and searches a worker's documents, on the worker's own host.

Errors and progress lines travel to another machine. They may hold file names, line numbers and
counts, but never a file's content, so no library's message about a file is passed on.
"""
