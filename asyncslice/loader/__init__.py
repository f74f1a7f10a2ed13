"""The public loader: its options, its order and its passes."""
