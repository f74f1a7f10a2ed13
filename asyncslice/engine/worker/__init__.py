"""What runs inside a worker. It imports neither torch nor asyncio."""
