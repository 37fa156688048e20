"""What every loss shares: its base classes, its fields and its public methods."""
