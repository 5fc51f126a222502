"""The kinds for images and volumes."""
