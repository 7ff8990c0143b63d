"""Our own format, as docs/format.md describes it."""
