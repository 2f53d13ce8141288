"""The operations that a decoder is written in, and the devices that run them."""
