"""Exports in other engines, beside the same steers in Tenor."""
