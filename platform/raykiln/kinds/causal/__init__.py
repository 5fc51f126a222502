"""Kinds that ask what an intervention would change."""
