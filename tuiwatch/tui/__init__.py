"""The live monitor: keys in, rows out, on Textual."""
