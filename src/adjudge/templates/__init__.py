"""The template front end: decisions written in a small subset of the Kedi language."""
