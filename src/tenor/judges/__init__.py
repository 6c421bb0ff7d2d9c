"""Classifiers that score a text for a label: loading, running and training them."""
