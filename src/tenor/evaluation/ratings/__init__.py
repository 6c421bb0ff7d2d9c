"""Human rating: blind sheets out, filled sheets back."""
