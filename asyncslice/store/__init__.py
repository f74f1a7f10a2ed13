"""The store: its format, catalog, reader and writer."""
