"""The optimisers, their schedules, and the sharpness from which Blockwise LR takes its ratios."""
