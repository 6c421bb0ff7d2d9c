"""Steers in forms that run without Tenor. The folder is not called `export`, which would hide `tenor.export()`."""
