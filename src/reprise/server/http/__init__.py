"""What all routes share: authentication, limits, errors and sending replies."""
