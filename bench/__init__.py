"""drno against its rivals. See docs/speed.md."""
