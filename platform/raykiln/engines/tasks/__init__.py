"""The engine of kinds whose work is plain Python: one parallel map, and one loop that saves and stops."""
