"""The games, behind one interface that plays many episodes side by side."""
