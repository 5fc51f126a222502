"""The kind `torch`: a model, data and a loss of the user's own, on the gradient loop."""
