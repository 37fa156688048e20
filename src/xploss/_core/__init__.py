"""What every loss shares: its fields, its inputs, their checks, and reduction."""
