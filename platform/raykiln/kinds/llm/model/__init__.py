"""The decoder, its loss, and sampling from it."""
