"""Generation. `engine.py` holds the one step that every token goes through; `view.py` steers transformers' own loop."""
