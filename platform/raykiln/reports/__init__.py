"""A finished run as one HTML file: what a kind may put into it, and how it is drawn."""
