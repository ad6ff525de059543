"""The plugins that ship with Salvor. Each arrives through an entry point, like anyone's."""
