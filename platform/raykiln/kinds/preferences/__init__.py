"""`preferences`: learning from comparisons of which some are false, with RCDB (Di, He and Gu, 2025)."""
