"""From text files to windows of tokens."""
