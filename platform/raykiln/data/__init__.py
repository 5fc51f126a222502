"""Readers that families share. For tables: reading, writing, splitting, preprocessing and scoring."""
