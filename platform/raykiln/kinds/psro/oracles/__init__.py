"""Oracles, which find a response to a mixture."""
