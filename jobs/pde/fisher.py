"""Fisher's equation: a population that grows and spreads."""


def rate(u, d, diffusion, growth):
    return diffusion * d.xx(u) + growth * u * (1 - u)


def start(random, x):
    """One small colony."""
    return random.uniform(0.2, 0.8) / (1 + 400 * (x - 0.5) ** 2) ** 2
