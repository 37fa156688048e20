"""What a call computes: its checks, axes, weights and reduction. No array is touched here."""
