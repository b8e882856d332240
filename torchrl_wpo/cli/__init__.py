"""The command line: arguments in, and errors of a line or two out."""
