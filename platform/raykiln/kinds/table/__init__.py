"""Kinds that predict a column of a table."""
