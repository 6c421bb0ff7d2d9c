"""Controls and steers: what they are, how they are stored, and the protocol of the methods that make them."""
