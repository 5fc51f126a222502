"""The command line: verbs and terminal output, with no logic."""
