"""Child runs: making them, seeing that they are driven, and telling a family of an end."""
