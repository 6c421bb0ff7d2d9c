"""What surrounds any method's training: choosing rows before it, and checking the control after it."""
