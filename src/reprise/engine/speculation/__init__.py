"""Drafting an answer's next tokens from text that is known, to check them all in one step.

A draft changes no answer: each token is still drawn from its own logits, and the rows after a
wrong guess are thrown away.
"""
