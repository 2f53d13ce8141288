"""Turning a conversation into a prompt, with the model's chat template."""
