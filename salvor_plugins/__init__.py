"""The plugins that ship with Salvor. Each arrives through an entry point, like anyone's.

Only the names in each plugin's `__all__` are public. Its other names and its modules are internal.
"""
