"""`image.field`: a continuous function that is fitted to one image."""
