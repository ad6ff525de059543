"""Which lane of a run goes next."""
