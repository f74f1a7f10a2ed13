"""All that relies on another library's internals. Look here first when an upgrade breaks us."""
