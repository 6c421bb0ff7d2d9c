"""What several methods share: guiders, discriminators, the training loop and calibration."""
