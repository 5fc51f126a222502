"""Hugging Face's hub, tokenizers and model folders."""
