"""`image.steerable`: classifiers and segmenters whose answers turn with their input."""
