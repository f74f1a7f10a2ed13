"""Where slices come from. Nothing above this package knows which source it has."""
