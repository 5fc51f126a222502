"""`causal.ate`: treatment effects, with confounders in text or images (Schulte, Rügamer and Nagler, 2025)."""
