"""Turns a checkpoint's model into a Hugging Face folder, without torch or a live model."""
