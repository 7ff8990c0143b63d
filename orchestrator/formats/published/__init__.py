"""Published weights, as docs/format.md describes them.

A version is a checkpoint of one model, whose files are stored whole or as patches.
"""
