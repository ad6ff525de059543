"""The text of replies that are still being written, on its way from a driver to its readers."""
