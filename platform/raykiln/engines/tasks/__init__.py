"""The engine of kinds whose work is plain Python: `map`, `stage` and `fit`, and one loop that saves and stops."""
